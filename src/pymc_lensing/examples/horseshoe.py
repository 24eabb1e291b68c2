"""A simulated ring like the Cosmic Horseshoe."""

from typing import Any

import numpy as np

from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.validation import Floats
from pymc_lensing.models.mass.ellipsoids import PowerLaw
from pymc_lensing.simulation import simulate

HORSESHOE_REDSHIFTS = (0.44, 2.379)


def simulate_horseshoe(random_seed: Any = None) -> Imaging:
    """Simulate a ground-based image of a ring like the Cosmic Horseshoe.

    The lens is the power law of Dye et al. (2008), Table 2: Einstein radius 5 arcsec, axis ratio
    0.78 and slope 1.96. The paper's angle is counted from +y. The source, three clumps on a disc,
    is invented.

    Parameters
    ----------
    random_seed : int or numpy.random.Generator, optional
        It affects only the noise.

    Returns
    -------
    Imaging
        56 x 56 pixels of 0.333 arcsec with no lens light, masked to radii of 3 to 7.5 arcsec.
    """
    lens = PowerLaw("lens", 5.0, x=-0.11, y=0.02, axis_ratio=0.78, angle=49.2 + 90, slope=1.96)

    def compute_source(x: Floats, y: Floats) -> Floats:
        clumps = [
            (0.22, -0.17, 0.12, 420),
            (0.42, -0.02, 0.09, 260),
            (0.15, 0.35, 0.13, 130),
            (0.25, -0.1, 0.35, 45),
        ]
        return np.sum(
            [
                peak * np.exp(-((x - a) ** 2 + (y - b) ** 2) / (2 * s**2))
                for a, b, s, peak in clumps
            ],
            axis=0,
        )

    return simulate(
        lens,
        compute_source,
        shape=(56, 56),
        pixel_scale=0.333,
        noise=3.0,
        psf_fwhm=1.0,
        random_seed=random_seed,
    ).annulus(3, 7.5)
