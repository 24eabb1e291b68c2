import os
from pathlib import Path

import matplotlib
import numpy as np
import pymc as pm
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from hypothesis import settings
from threadpoolctl import threadpool_limits

import pymc_lensing as pl

matplotlib.use("agg")
threadpool_limits(1)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

QUICK_FIT, SHORT_CHAINS = {"budget_scale": 1 / 12}, {"budget_scale": 0.002}
TRUTH = {"einstein_radius": 1.3, "e1": 0.08, "e2": -0.06, "x": 0.02, "y": -0.03}


def clumps(x, y):
    return 3e-3 * np.exp(-((x - 0.1) ** 2 + (y - 0.03) ** 2) / 0.02) + 2e-3 * np.exp(
        -((x + 0.05) ** 2 + (y + 0.14) ** 2) / 0.01
    )


def simulate_ring(lens=None, noise=8e-5, seed=0):
    """A small ring, in units that are nowhere near 1."""
    data = pl.simulate(
        lens or pl.SIE("lens", **TRUTH), clumps, shape=(34, 38), pixel_scale=0.12,
        noise=noise, psf_fwhm=0.25, random_seed=seed,
    )  # fmt: skip
    return data.annulus(0.6, 1.95)


def build_lens_model(data, family=pl.SIE, source=None, **parameters):
    with pm.Model() as model:
        light = source() if source else pl.PixelSource("source", nodes=100)
        pl.LensedImage("image", family("lens", **parameters), light, observed=data)
    return model


@pytest.fixture(scope="session")
def fitted():
    model = build_lens_model(simulate_ring())
    return model, pl.sample(model, random_seed=1, progressbar=False)


@pytest.fixture
def real_data():
    if "PYMC_LENSING_DATA" not in os.environ:
        pytest.skip("PYMC_LENSING_DATA is not set, so the real lenses are skipped")
    return Path(os.environ["PYMC_LENSING_DATA"])


def build_sky_header(scale, turn=0.0, mirrored=False, pixel=(19.5, 17.5)):
    c, s = np.cos(np.radians(turn)), np.sin(np.radians(turn))
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.crpix = ["RA---TAN", "DEC--TAN"], [177.0, 59.5], pixel
    wcs.wcs.cd = scale / 3600 * np.array([[-c, s], [s, c]]) * [-1 if mirrored else 1, 1]
    return wcs.to_header()


def write_extensions(path, **planes):
    """Write each array, or each (array, header cards), as an extension of that name."""
    pairs = {
        name: plane if isinstance(plane, tuple) else (plane, {}) for name, plane in planes.items()
    }
    hdus = [
        fits.ImageHDU(pixels, fits.Header(cards), name) for name, (pixels, cards) in pairs.items()
    ]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path)
    return path


def render_gaussian(size, centre, sigma):
    y, x = np.indices((size, size))
    return np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / (2 * sigma**2))
