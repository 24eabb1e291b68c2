"""Simulations of well-known lenses."""
