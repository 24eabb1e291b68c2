"""The Sersic profile, as a source or as the lens galaxy's light."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from pymc_lensing.data.validation import Floats, convert_quantity
from pymc_lensing.models.band import Band
from pymc_lensing.models.component import POSITIVE, Parameter, declare_prior_scale
from pymc_lensing.models.distributions import declare_log_uniform
from pymc_lensing.models.light.parametric import ParametricSource, compute_brightness
from pymc_lensing.tensors import Tensor, evaluate_fixed

# Ciotti and Bertin's series for b(n) fails below n = 0.36. This fits its exact value to 1e-7.
_LOG_B = np.polynomial.Polynomial.fit(
    _nodes := np.cos(np.linspace(0, np.pi, 200)),
    np.log(special.gammaincinv(2 * 10**_nodes, 0.5)),
    deg=14,
).coef


def _build_log_b(index: Tensor) -> Tensor:
    """The logarithm of b(n), which puts half of the light inside the effective radius."""
    x, total = pt.log10(index), 0.0
    for coefficient in _LOG_B[::-1]:
        total = total * x + coefficient
    return pt.switch(abs(x) <= 1 + 1e-12, total, np.nan)


class SersicSum(ParametricSource):
    """A sum of Sersic profiles, made with `+`."""

    def __init__(self, parts: Sequence[Sersic]) -> None:
        super().__init__("+".join(part.name for part in parts))
        self.parts, self.typical_row_count = parts, len(parts)

    def __repr__(self) -> str:
        return " + ".join(f"Sersic({part.name!r})" for part in self.parts)

    def __add__(self, other: SersicSum) -> SersicSum:
        if not isinstance(other, SersicSum):
            return NotImplemented
        return SersicSum([*self.parts, *other.parts])

    def __call__(self, x: Floats, y: Floats) -> Floats:
        """The brightness at any positions, when every parameter is a number."""
        with pm.Model(model=None) as model:
            [table] = declare_tables([part.copy() for part in self.parts], [])
        if model.free_RVs:
            raise ValueError(f"{model.free_RVs[0].name} has no value")
        x, y = np.broadcast_arrays(*convert_quantity("x and y", (x, y), "arcsec"))
        points = np.array([x.ravel(), y.ravel()], float)
        return compute_brightness(evaluate_fixed(table), points, 0.0).reshape(x.shape)

    def attach(self, bands: Sequence[Band]) -> None:
        self.tables = declare_tables(self.parts, bands)


class Sersic(SersicSum):
    """intensity exp(-b(index) ((R / effective_radius)^(1 / index) - 1)).

    R is sqrt(q x'^2 + y'^2 / q). Profiles add with `+`, as a source or as lens light.

    Parameters
    ----------
    name : str
    intensity : float or tensor (bands,), optional
        The pixel value at the effective radius.
    effective_radius : float or tensor, optional
        It holds half of the light, in arcsec.
    index : float or tensor, optional
        From 0.1 to 10.
    e1, e2, x, y, axis_ratio, angle : float or tensor, optional
        The shape and centre, as for an `SIE`.
    """

    def __init__(
        self,
        name: str,
        intensity: Parameter = None,
        effective_radius: Parameter = None,
        index: Parameter = None,
        e1: Parameter = None,
        e2: Parameter = None,
        x: Parameter = None,
        y: Parameter = None,
        *,
        axis_ratio: Parameter = None,
        angle: Parameter = None,
    ) -> None:
        ParametricSource.__init__(self, name)
        self.parts, self.typical_row_count = [self], 1
        self._given = intensity, effective_radius, index, (e1, e2, axis_ratio, angle), (x, y)

    def copy(self) -> Sersic:
        duplicate = Sersic(self.name)
        duplicate._given = self._given
        return duplicate

    def declare_rows(
        self, bands: Sequence[Band], size: float, spread: float | None
    ) -> list[Tensor]:
        """Declare the parameters, and return a row for each band, or one row if there is none."""
        intensity, radius, index, shape, centre = self._given
        units = np.array([band.arrays.brightness for band in bands] or [1.0])

        def declare_intensity(name: str, shape: tuple[int, ...]) -> Tensor:
            unit = declare_prior_scale(f"{name}_unit", units.reshape(shape))
            return pm.LogNormal(name, pt.log(unit), 2.5, shape=shape)

        intensities = self.declare_per_band("intensity", intensity, len(units), declare_intensity)
        radius = self.declare_scalar(
            "effective_radius",
            radius,
            lambda name: pm.LogNormal(name, pt.log(size * self.prior_scales.radius), 1.2),
            POSITIVE,
        )
        index = self.declare_scalar(
            "index", index, lambda name: declare_log_uniform(name, 0.2, 8), (0.1, 10), closed=True
        )
        ellipticity = self.declare_ellipticity(*shape, min_axis_ratio=0.02)
        centre = self.declare_centre(*centre, spread)
        if bands:
            self.bind(bands[0].data, bands[0].light_centre)
        log_b = _build_log_b(index)
        columns = [pt.log(radius) - index * log_b, 1 / index, *centre, *ellipticity]
        return [pt.stack([pt.log(value) + pt.exp(log_b), *columns]) for value in intensities]


def declare_tables(
    parts: Sequence[Sersic], bands: Sequence[Band], size: float = 0.1, spread: float | None = 0.25
) -> list[Tensor]:
    """Return each band's table. Default profiles have about `size`, and lie within `spread`, radii."""
    rows_by_part = [part.declare_rows(bands, size, spread) for part in parts]
    return [pt.stack(rows) for rows in zip(*rows_by_part, strict=True)]
