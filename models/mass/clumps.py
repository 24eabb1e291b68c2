"""An unknown number of clumps of mass (Brewer et al. 2011, section 2.3)."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_lensing.models.blob_prior import BlobPrior
from pymc_lensing.models.component import Parameter
from pymc_lensing.models.mass.base import Mass, ProfileTable
from pymc_lensing.ops.deflection import ABSENT, ISOTHERMAL
from pymc_lensing.tensors import Tensor


class BlobLens(BlobPrior, Mass):
    """From 0 to `max_blobs` cored isothermal clumps, under the same prior as a BlobSource.

    Parameters
    ----------
    name : str
    max_blobs : int
        The most clumps. `deflection` counts them all.
    count : array (max_blobs + 1,) or distribution, optional
        The prior on their number. By default uniform.
    **priors : float or tensor
        Of each clump, with shape (max_blobs,) or one value for all: einstein_radius, core, x and y
        in arcsec, axis_ratio, and angle in degrees. The hyperparameters are centre_x, centre_y,
        spread, mean_einstein_radius, log_einstein_radius_sd and mean_core.
    """

    blob_keys = ("einstein_radius", "core", "x", "y", "axis_ratio", "angle")
    scatter_keys = ("spread", "log_einstein_radius_sd")
    mean_keys = ("centre_x", "centre_y", "mean_einstein_radius", "mean_core")

    def __init__(
        self, name: str, max_blobs: int = 10, count: Any = None, **priors: Parameter
    ) -> None:
        super().__init__(name, max_blobs, count, priors)
        self.tables = [self._declare_table() if max_blobs else pt.zeros((0, 6))]
        self.max_blob_counts = {self.count: pt.constant(np.float64(max_blobs))} if max_blobs else {}

    def _declare_table(self) -> Tensor:
        radius = self._declare_strength(
            "einstein_radius",
            lambda _: self._declare_scale(
                "mean_einstein_radius", 1e-3, 1, self.prior_scales.radius
            ),
        )
        core = self._declare_size("core", (0, np.inf))
        return self._stack_columns(
            radius, *self._declare_shape(), *map(self._declare_position, "xy"), core
        )

    def build_table(self) -> ProfileTable:
        is_active = np.arange(self.max_blobs) + 0.5 < (self.count if self.max_blobs else 0)
        return ProfileTable(
            pt.switch(is_active, ISOTHERMAL, ABSENT).astype("int64"), self.tables[0]
        )
