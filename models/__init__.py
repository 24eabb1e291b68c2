"""Components of a lens model, and the likelihood that binds them to an image."""

if __name__ != "pymc_lensing.models":
    raise ImportError("import this package as pymc_lensing.models")
