"""Optimisers and samplers for any PyMC model. Nothing here imports a lens model."""
