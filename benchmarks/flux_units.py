"""Whether ln Z depends on the flux unit. Usage: flux_units.py DIRECTORY...

Each directory holds image.fits, noise.fits and psf.fits of a lens with its light, at 0.05" a pixel.
The image and its noise are multiplied by each factor, and the Jacobian is removed from ln Z.
"""

import sys
from pathlib import Path

import numpy as np
import pymc as pm
from astropy.io import fits
from study import study

import pymc_lensing as pl

FACTORS = (1.0, 1 + 1e-6, 3.7)


def measure_fit(directory, factor):
    image, noise, psf = (
        fits.getdata(directory / f"{key}.fits").astype(float) for key in ("image", "noise", "psf")
    )
    data = pl.read_imaging(factor * image, factor * noise, psf, pixel_scale=0.05)
    with pm.Model():
        lens = pl.SIE("lens") + pl.Shear("shear")
        pl.LensedImage(
            "image", lens, pl.PixelSource("source"), pl.auto_mask(data), pl.MultiGaussian("light")
        )
        idata = pl.sample(cores=1, random_seed=0, second_prior=False, progressbar=False)
    pixel_count = int(idata["lensing/image0/band0"]["mask"].sum())
    log_evidence, error = pl.log_evidence(idata)
    return {
        "log_evidence": log_evidence + pixel_count * np.log(factor),
        "error": error,
        "pixel_count": pixel_count,
        "einstein_radius": pl.quantities(idata)["mean"]["einstein_radius"],
    }


if __name__ == "__main__":
    directories = {path.name: path for path in map(Path, sys.argv[1:])}
    cases = [(name, factor) for name in directories for factor in FACTORS]
    table = study("flux_units", cases, lambda name, factor: measure_fit(directories[name], factor))
    print(table.round(3).to_string())
