"""A simulated group like CSWA 31 (Brewer et al. 2011, section 5), and its model.

Only the outline follows the paper. The members and sources are drawn at random.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.members import convert_to_ellipticities
from pymc_lensing.models.lensed_image import LensedImage
from pymc_lensing.models.light.blobs import BlobSource
from pymc_lensing.models.light.sersic import Sersic, SersicSum
from pymc_lensing.models.mass.base import Mass
from pymc_lensing.models.mass.group import Group
from pymc_lensing.simulation import simulate
from pymc_lensing.tensors import evaluate_fixed

_PIXEL, _SEEING, _PEAK_SNR = 0.42, 0.7, 25


@dataclass(frozen=True)
class GroupMock:
    bands: dict[str, Imaging]
    members: pd.DataFrame  # as measured from their light, so a little off
    lens: Mass
    einstein_radii: Any
    magnification: dict[str, float]
    redshifts: tuple[float, float] = (0.683, 1.5)  # the source's is a guess


def _draw_positions(
    rng: np.random.Generator, count: int, low: float, high: float, min_separation: float
) -> Any:
    """Complex positions between two radii, no two closer than `min_separation`."""
    while True:
        z = np.sqrt(rng.uniform(low**2, high**2, count)) * np.exp(2j * np.pi * rng.random(count))
        if (abs(z - z[:, None]) + min_separation * np.eye(count)).min() >= min_separation:
            return z


def simulate_cswa31(random_seed: Any = None) -> GroupMock:
    """Simulate a group like CSWA 31: eleven SIEs that lens five sources, with no lens light.

    Parameters
    ----------
    random_seed : int or numpy.random.Generator, optional
        It determines the members, the sources and the noise.

    Returns
    -------
    GroupMock
        `bands` maps "g", "r" and "i" to an Imaging of 64 x 64 pixels of 0.42 arcsec. `members` is
        the table for `Group`, with measurement errors. The true values are `lens`,
        `einstein_radii` (11,) in arcsec, `magnification` by band, and `redshifts`.
    """
    rng = np.random.default_rng(random_seed)
    z = np.append(0, _draw_positions(rng, 10, 3, 10.5, 2)) + rng.normal(0, 0.2)
    shapes = {"axis_ratio": rng.uniform(0.6, 0.95, 11), "angle": rng.uniform(0, 180, 11)}
    members = pd.DataFrame({"x": z.real, "y": z.imag, **shapes})
    radii = np.append(rng.uniform(5.7, 6.3), np.exp(rng.uniform(np.log(0.12), np.log(0.7), 10)))
    x, y, e1, e2 = (
        convert_to_ellipticities(members) + rng.normal(0, [0.08, 0.08, 0.03, 0.03], (11, 4))
    ).T
    lens = Group("lens", members, einstein_radius=radii, x=x, y=y, e1=e1, e2=e2)
    circle = complex(x[0], y[0]) + 6 * np.exp(2j * np.pi * np.arange(60) / 60)
    deflections = [1, 1j] @ evaluate_fixed(pt.stack(lens.deflection(circle.real, circle.imag)))
    centres = (circle - deflections).mean() + _draw_positions(rng, 5, 0, 2.4, 1.3)
    forms = rng.uniform([0.25, 0.6, 0.5, 0], [0.45, 1.3, 0.95, 180], (5, 4))
    peaks = rng.uniform(0.5, 1, 5) * np.exp(rng.normal(0, 0.45, (3, 5)))
    bands, magnification = {}, {}
    for name, band_peaks in zip("gri", peaks, strict=True):
        source = SersicSum(
            [
                Sersic("source", peak, size, index, x=at.real, y=at.imag, axis_ratio=q, angle=angle)
                for peak, at, (size, index, q, angle) in zip(
                    band_peaks, centres, forms, strict=True
                )
            ]
        )
        wide = simulate(
            lens,
            source,
            shape=(96, 96),
            pixel_scale=_PIXEL,
            noise=1e-9,
            psf_fwhm=_SEEING,
            oversample=5,
        )
        unlensed = source(*np.mgrid[-9:9:0.02, -9:9:0.02]).sum() * 0.02**2
        magnification[name] = float(wide.image.sum() * _PIXEL**2 / unlensed)
        clean, noise = wide.image[16:-16, 16:-16], wide.image.max() / _PEAK_SNR
        bands[name] = Imaging(rng.normal(clean, noise), noise, wide.psf, _PIXEL)
    return GroupMock(bands, members, lens, radii, magnification)


def cswa31_model(bands: Mapping[str, Imaging], members: Any, max_blobs: int = 8) -> pm.Model:
    """Build the model of Brewer et al. (2011): a Group of SIEs and a BlobSource.

    Parameters
    ----------
    bands : dict of str to Imaging
        Exactly aligned, since no offset between them is fitted, and with no lens light.
    members : path, table or array
        As for `read_members`.
    max_blobs : int
        The largest number of blobs in the source.

    Returns
    -------
    pymc.Model
        Its components are named "lens", "source" and "image".
    """
    with pm.Model() as model:
        source = BlobSource("source", max_blobs)
        LensedImage("image", Group("lens", members), source, bands, offset=0)
    return model
