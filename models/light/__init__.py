"""Light that is rendered: Sersic profiles, blobs and the lens galaxy."""
