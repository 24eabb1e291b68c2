"""The compiled Metropolis kernel that blobs and nested sampling share."""
