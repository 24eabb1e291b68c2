"""Simulated images of a known lens and source."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from pymc_lensing.data.footprint import Footprint
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.psf import gaussian_psf
from pymc_lensing.data.validation import Floats
from pymc_lensing.models.mass.base import Mass
from pymc_lensing.tensors import evaluate_fixed


def simulate(
    lens: Mass,
    source: Callable[[Floats, Floats], Floats],
    *,
    shape: tuple[int, int] = (100, 100),
    pixel_scale: float,
    noise: ArrayLike,
    psf: ArrayLike | None = None,
    psf_fwhm: float | None = None,
    oversample: int = 6,
    random_seed: Any = None,
) -> Imaging:
    """Simulate an image: PSF * source(theta - deflection(theta)), plus Gaussian noise.

    Parameters
    ----------
    lens : Mass
        All its parameters must be numbers.
    source : callable
        Maps arrays of source-plane x and y, in arcsec, to surface brightness in the image's units
        per pixel. A Sersic whose parameters are all numbers is one.
    shape : (int, int)
        Rows and columns.
    pixel_scale : float
        In arcsec.
    noise : float or array (rows, columns)
        Each pixel's standard deviation.
    psf : 2-D array, optional
        On the image's pixels. Exactly one of `psf` and `psf_fwhm` is required.
    psf_fwhm : float, optional
        Of a Gaussian PSF, in arcsec.
    oversample : int
        Rays along each side of a pixel, from 1 to 16.
    random_seed : int or numpy.random.Generator, optional

    Returns
    -------
    Imaging
    """
    if (psf is None) == (psf_fwhm is None):
        raise ValueError("give one of psf and psf_fwhm")
    kernel = gaussian_psf(psf_fwhm or 0, pixel_scale) if psf is None else psf
    blank = Imaging(np.zeros(shape), noise, kernel, pixel_scale)
    footprint = Footprint(blank, oversample)
    rays = footprint.rays - evaluate_fixed(pt.stack(lens.deflection(*footprint.rays)))
    pixels = np.random.default_rng(random_seed).normal(
        footprint.blur(source(*rays)), footprint.sigma
    )
    return blank.with_image(footprint.unflatten(pixels))
