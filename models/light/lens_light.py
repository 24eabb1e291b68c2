"""The lens galaxy's own light, and the sky."""

from collections.abc import Sequence

import numpy as np

from pymc_lensing import ops
from pymc_lensing.models.band import Band, InputGroup
from pymc_lensing.models.light.base import Emission, Light
from pymc_lensing.models.light.sersic import SersicSum, declare_tables
from pymc_lensing.tensors import Tensor, create_input

_FINE_FACTOR, _FINE_RADIUS = 6, 3.0  # times the rays along a pixel's side, within this many pixels


class LensLight(Light):
    """Light that is not lensed. A robust first fit lets the search see the arcs."""

    is_linear: bool  # the galaxy's departures from that fit are marginalised, as the sky's are

    def attach(self, bands: Sequence[Band]) -> None:
        """By default there is no parameter."""


class MultiGaussian(LensLight):
    """Concentric elliptical Gaussians and a flat sky, all integrated out.

    Each Gaussian may change in brightness, shift, twist or turn boxy, by an amount in proportion
    to the galaxy's light at that radius. None is narrow enough there to stand in for an arc.

    Parameters
    ----------
    name : str
    """

    is_linear = True

    def build_emission(self, band: Band, rays: Tensor) -> Emission:
        image = create_input(f"{band.full_name}::{self.name}", band.data.foreground[band.data.mask])
        return Emission(image, has_templates=True)


class SersicLight(LensLight):
    """Sersic profiles as lens light, with rays crowded into the pixels at the galaxy's centre."""

    is_linear = False

    def __init__(self, profiles: SersicSum) -> None:
        super().__init__(profiles.name)
        self.parts = [part.copy() for part in profiles.parts]  # each image declares its own priors

    def attach(self, bands: Sequence[Band]) -> None:
        self.tables = declare_tables(self.parts, bands, size=0.5, spread=None)

    def build_emission(self, band: Band, rays: Tensor) -> Emission:
        assert band.foreground
        # These inputs are the light's own, since sampling binds a narrower PSF to the band's.
        own = Band(f"{band.name}::{self.name}", band.arrays)
        points, centre = band.footprint.rays, band.foreground.galaxy.centre
        near = np.flatnonzero(
            np.hypot(*(points - centre[:, None])) < _FINE_RADIUS * band.data.pixel_scale
        )
        offsets = band.data.compute_subpixel_offsets(_FINE_FACTOR, 1 / band.footprint.oversample)
        arrays = {
            "near_indices": near,
            "fine_points": (points[:, near, None] + offsets[:, None]).reshape(2, -1),
            "other_light": band.foreground.other_light,
        }
        near_indices, fine_points, other_light = InputGroup(own.name, arrays).tensors.values()
        softening_radius = own.tensors["softening_radius"] / _FINE_FACTOR
        coarse, fine = (
            ops.sersic(band.shift_points(points), self.tables[band.index], softening_radius)
            for points in (own.tensors["points"], fine_points)
        )
        brightness = coarse[near_indices].set(fine.reshape((-1, _FINE_FACTOR**2)).mean(axis=1))
        return Emission(own.blur(brightness) + other_light, has_templates=True)
