"""Diffusive nested sampling."""
