"""Elliptical mass profiles. R is sqrt(q x'^2 + y'^2 / q), and kappa the convergence."""

from typing import ClassVar

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_lensing.models.component import POSITIVE, Parameter
from pymc_lensing.models.distributions import TruncatedNormal, declare_log_uniform
from pymc_lensing.models.mass.base import Mass, ProfileTable
from pymc_lensing.ops import deflection as kernels
from pymc_lensing.tensors import Tensor


class Ellipsoid(Mass):
    """Families share these priors, so that their evidences differ only through the profile."""

    kind: ClassVar[int]

    def __init__(
        self,
        name: str,
        einstein_radius: Parameter = None,
        e1: Parameter = None,
        e2: Parameter = None,
        x: Parameter = None,
        y: Parameter = None,
        *,
        axis_ratio: Parameter = None,
        angle: Parameter = None,
    ) -> None:
        super().__init__(name)
        self.einstein_radius = self.declare_scalar(
            "einstein_radius",
            einstein_radius,
            lambda name: pm.LogNormal(name, pt.log(self.prior_scales.radius / 2), 0.8),
            POSITIVE,
        )
        self.e1, self.e2 = self.declare_ellipticity(
            e1, e2, axis_ratio, angle, kernels.MIN_AXIS_RATIO
        )
        self.x, self.y = self.declare_centre(x, y)
        self._profile_parameter: Tensor = np.float64(0)

    def build_table(self) -> ProfileTable:
        row = [self.einstein_radius, self.e1, self.e2, self.x, self.y, self._profile_parameter]
        return ProfileTable(np.array([self.kind]), pt.stack(row)[None])


class SIE(Ellipsoid):
    """Singular isothermal ellipsoid: kappa = einstein_radius / 2R.

    Parameters
    ----------
    name : str
    einstein_radius : float or tensor, optional
        The R inside which the mean convergence is 1, in arcsec. R is sqrt(q x'^2 + y'^2 / q).
    e1, e2 : float or tensor, optional
        (1 - q) / (1 + q) times the cosine and the sine of twice the angle.
    x, y : float or tensor, optional
        The centre, in arcsec.
    axis_ratio, angle : float or tensor, optional
        In place of e1 and e2: q, and the major axis in degrees counter-clockwise from +x.
    """

    kind = kernels.ISOTHERMAL


class NIE(Ellipsoid):
    """Cored isothermal ellipsoid: kappa = einstein_radius / 2 sqrt(R^2 + core^2).

    Parameters
    ----------
    name, *args, **kwargs
        As for an `SIE`.
    core : float or tensor, optional
        In arcsec.
    """

    kind = kernels.ISOTHERMAL

    def __init__(self, name: str, *args: Parameter, core: Parameter = None, **kwargs: Parameter):
        super().__init__(name, *args, **kwargs)
        self.core = self._profile_parameter = self.declare_scalar(
            "core",
            core,
            lambda name: declare_log_uniform(name, 1e-3, 0.5, self.einstein_radius),
            POSITIVE,
            closed=True,
        )


class PowerLaw(Ellipsoid):
    """Elliptical power law: kappa = (3 - slope) / 2 (einstein_radius / R)^(slope - 1).

    Parameters
    ----------
    name, *args, **kwargs
        As for an `SIE`.
    slope : float or tensor, optional
        Of the 3-D density, from 1 to 3. 2 is isothermal.
    """

    kind = kernels.POWER_LAW

    def __init__(self, name: str, *args: Parameter, slope: Parameter = None, **kwargs: Parameter):
        super().__init__(name, *args, **kwargs)
        self.slope = self._profile_parameter = self.declare_scalar(
            "slope", slope, lambda name: TruncatedNormal(name, 2, 0.3, lower=1, upper=3), (1, 3)
        )


class NFW(Ellipsoid):
    """Navarro, Frenk and White's profile, with the ellipticity in the projected mass.

    Parameters
    ----------
    name, *args, **kwargs
        As for an `SIE`.
    scale_radius : float or tensor, optional
        In arcsec.
    """

    kind = kernels.NFW

    def __init__(
        self, name: str, *args: Parameter, scale_radius: Parameter = None, **kwargs: Parameter
    ):
        super().__init__(name, *args, **kwargs)
        self.scale_radius = self._profile_parameter = self.declare_scalar(
            "scale_radius",
            scale_radius,
            lambda name: declare_log_uniform(name, 2, 30, self.einstein_radius),
            POSITIVE,
        )
