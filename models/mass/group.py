"""A group of galaxies at known positions (Brewer et al. 2011, sections 2.3 and 5)."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_lensing.data.members import convert_to_ellipticities, read_members
from pymc_lensing.models.component import POSITIVE, UNBOUNDED, Parameter, declare_prior_scale
from pymc_lensing.models.distributions import (
    SoftIntervalTransform,
    declare_largest_log_uniform,
    declare_log_uniform,
)
from pymc_lensing.models.mass.base import Mass, ProfileTable
from pymc_lensing.models.mass.ellipsoids import NIE, SIE, Ellipsoid
from pymc_lensing.ops.deflection import ISOTHERMAL
from pymc_lensing.tensors import Tensor

_MIN_RADIUS, _MAX_RADIUS = 0.005, 1.2  # Einstein radii, in field radii


class Group(Mass):
    """Isothermal members, of which the first is the primary and has the largest Einstein radius.

    Parameters
    ----------
    name : str
    members : path, table or rows
        x and y in arcsec, and optionally axis_ratio and angle, as `read_members` takes them.
    family : type
        The primary's profile. With NIE every member has a core; otherwise the rest are SIEs.
    position_sd : float or tensor, optional
        Of the prior about each given position, in arcsec. By default 1% of the region's radius.
    shape_sd : float or tensor
        Of the prior about each given e1 and e2.
    **given : float or tensor (members,)
        einstein_radius, e1, e2, x, y or core, in place of a default prior. Other keywords, such
        as slope, go to the primary.
    """

    def __init__(
        self,
        name: str,
        members: Any,
        family: type[Ellipsoid] = SIE,
        *,
        position_sd: Parameter = None,
        shape_sd: Parameter = 0.04,
        **given: Parameter,
    ) -> None:
        super().__init__(name)
        if not (isinstance(family, type) and issubclass(family, Ellipsoid)):
            raise TypeError(f"family must be SIE, NIE, PowerLaw or NFW, not {family!r}")
        self.members = read_members(members)
        for note in self.members.attrs["notes"]:
            warnings.warn(note, stacklevel=2)
        self.galaxies, size = convert_to_ellipticities(self.members), len(self.members)

        def declare_column(
            key: str, default: Any, limits: Any = UNBOUNDED, closed: bool = False
        ) -> Tensor:
            value = self.declare(key, given.pop(key, None), default, limits, closed)
            if value.type.shape not in [(), (size,), (None,)]:
                raise ValueError(f"{name}::{key} must be one value, or one for each of {size}")
            return value + np.zeros(size)

        def build_default(column: int, sd: Any) -> Any:
            centres = self.galaxies[:, column]
            return lambda name: pm.Normal(
                name, declare_prior_scale(f"{name}_given", centres), sd(), shape=size
            )

        def get_position_sd() -> Tensor:
            if position_sd is None:
                return 0.01 * self.prior_scales.radius
            return self.declare("position_sd", position_sd, None, POSITIVE)

        def get_shape_sd() -> Tensor:
            unknown = np.where(np.arange(size), 0.1, 0.2)
            known = self.declare("shape_sd", shape_sd, None, POSITIVE)
            return pt.switch(self.members["axis_ratio"].notna().to_numpy(), known, unknown)

        radius = declare_column("einstein_radius", self._declare_radii, POSITIVE)
        columns = [
            radius,
            declare_column("e1", build_default(2, get_shape_sd)),
            declare_column("e2", build_default(3, get_shape_sd)),
        ]
        columns += [
            declare_column("x", build_default(0, get_position_sd)),
            declare_column("y", build_default(1, get_position_sd)),
        ]
        primary_values, core = [column[0] for column in columns], pt.zeros(size)
        if family is NIE:
            declare_cores = lambda name: declare_log_uniform(name, 1e-3, 0.5, radius, shape=size)
            core = declare_column("core", declare_cores, POSITIVE, closed=True)
            given["core"] = core[0]
        self.primary = family(name, *primary_values, **given)
        self._other_rows = pt.stack([*columns, core], axis=1)[1:]

    def _declare_radii(self, name: str) -> Tensor:
        """Independent log-uniform radii, given that the first is the largest."""
        size, low, high = (
            len(self.members),
            *(k * self.prior_scales.radius for k in (_MIN_RADIUS, _MAX_RADIUS)),
        )
        primary = declare_largest_log_uniform(f"{self.name}::primary_radius", size, low, high)
        radii = [primary[None]]
        if size > 1:
            options = {"shape": size - 1, "default_transform": SoftIntervalTransform()}
            radii.append(declare_log_uniform(f"{self.name}::other_radii", low, primary, **options))
        return pm.Deterministic(name, pt.concatenate(radii))

    def __repr__(self) -> str:
        family = type(self.primary).__name__
        return f"Group({self.name!r}, {len(self.members)} members, family={family})"

    @property
    def parts(self) -> Sequence[Mass]:
        return [self.primary, self]

    def build_table(self) -> ProfileTable:
        return ProfileTable(np.full(len(self.members) - 1, ISOTHERMAL), self._other_rows)
