"""The posterior and evidence of a model with an unknown number of blobs."""
