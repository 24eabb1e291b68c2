"""Images, their noise and PSFs, and the pixels chosen for a fit."""
