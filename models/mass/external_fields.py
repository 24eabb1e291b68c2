"""Deflections by mass that lies outside the image."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_lensing.models.component import Parameter
from pymc_lensing.models.mass.base import Mass, ProfileTable
from pymc_lensing.ops import deflection as kernels


class Shear(Mass):
    """External shear about the origin: alpha = (gamma1 x + gamma2 y, gamma2 x - gamma1 y).

    Parameters
    ----------
    name : str
    gamma1, gamma2 : float or tensor, optional
    """

    def __init__(self, name: str, gamma1: Parameter = None, gamma2: Parameter = None) -> None:
        super().__init__(name)
        self.gamma1, self.gamma2 = (
            self.declare_scalar(key, value, lambda name: pm.Normal(name, 0, 0.07))
            for key, value in (("gamma1", gamma1), ("gamma2", gamma2))
        )

    def build_table(self) -> ProfileTable:
        row = [0.0, self.gamma1, self.gamma2, 0.0, 0.0, 0.0]
        return ProfileTable(np.array([kernels.SHEAR]), pt.stack(row)[None])
