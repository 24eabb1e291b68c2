"""Finding the lens, the mesh and the light with no starting guess."""
