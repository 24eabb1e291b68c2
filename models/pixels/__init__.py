"""The pixelised source: its mesh, its prior and its linear inversion."""
