"""Sequential Monte Carlo, and the reference density that it starts from."""
