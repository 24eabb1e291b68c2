"""Brewer et al.'s prior for an unknown number of blobs, of light or of mass."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_lensing.data.ellipticity import convert_ratio
from pymc_lensing.data.validation import validate_integer
from pymc_lensing.models.component import (
    POSITIVE,
    UNBOUNDED,
    Component,
    Parameter,
    build_ellipticity,
)
from pymc_lensing.models.distributions import declare_log_uniform
from pymc_lensing.tensors import Tensor, draw_standard_normals

MAX_BLOBS = 50


class BlobPrior(Component):
    """`max_blobs` exchangeable slots, of which the first `count` are in use.

    `count` is a placeholder. The model sums it out, and samplers give it a value.
    """

    # The keywords: of each blob with its additive strength first, then the hyperparameters.
    blob_keys: ClassVar[tuple[str, ...]]
    scatter_keys: ClassVar[tuple[str, ...]]
    mean_keys: ClassVar[tuple[str, ...]]
    tables: list[Tensor]  # a row for each slot

    def __init__(
        self, name: str, max_blobs: int, count: Any, priors: Mapping[str, Parameter]
    ) -> None:
        super().__init__(name)
        self.max_blobs = validate_integer("max_blobs", max_blobs, 0, MAX_BLOBS)
        if unknown := priors.keys() - {*self.blob_keys, *self.scatter_keys, *self.mean_keys}:
            raise TypeError(f"{type(self).__name__} has no parameter {unknown.pop()}")
        self._given, counts = priors, np.arange(max_blobs + 1)
        if isinstance(count, Variable) and not count.ndim:
            log_count = pm.logp(count, counts)
        else:
            given = np.ones(len(counts)) if count is None else count
            if not isinstance(given, Variable) and np.shape(given) != counts.shape:
                raise ValueError(f"count needs {len(counts)} probabilities, for 0 to {max_blobs}")
            log_count = pt.log(self.declare("count", given, None, POSITIVE, closed=True))
        self.log_count_prior = pt.special.log_softmax(log_count, axis=0)
        self.count = pt.dscalar(f"{self.full_name}::count")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, max_blobs={self.max_blobs})"

    @property
    def hyperparameters(self) -> list[Tensor]:
        return [self.parameters[k] for k in self.mean_keys if k in self.parameters] + self.scatters

    @property
    def scatters(self) -> list[Tensor]:
        """The hyperparameters that set how alike the blobs are."""
        return [self.parameters[key] for key in self.scatter_keys if key in self.parameters]

    def draw_count(self) -> Tensor:
        uniform = pt.erfc(draw_standard_normals(1)[0] / 2**0.5) / 2
        return (pt.exp(self.log_count_prior).cumsum()[:-1] < uniform).sum().astype("float64")

    def _declare_once(
        self, key: str, default: Callable[[str], Tensor], limits: Any = POSITIVE
    ) -> Tensor:
        if key not in self.parameters:
            self.declare(key, self._given.get(key), default, limits, closed=limits is not POSITIVE)
        return self.parameters[key]

    def _declare_scale(self, key: str, low: float, high: float, unit: Tensor = 1.0) -> Tensor:
        return self._declare_once(key, lambda name: declare_log_uniform(name, low, high, unit))

    def _declare_strength(self, key: str, mean: Callable[[str], Tensor]) -> Tensor:
        def declare_default(name: str) -> Tensor:
            median, sd = mean(name), self._declare_scale(f"log_{key}_sd", 0.03, 2)
            return pm.LogNormal(name, pt.log(median), sd, shape=self.max_blobs)

        return self._declare_once(key, declare_default)

    def _declare_size(self, key: str, limits: Any = POSITIVE) -> Tensor:
        def declare_default(name: str) -> Tensor:
            mean = self._declare_scale(f"mean_{key}", 1e-3, 1, 2 * self.prior_scales.radius)
            return pm.Exponential(name, scale=mean, shape=self.max_blobs)

        return self._declare_once(key, declare_default, limits)

    def _declare_position(self, axis: str) -> Tensor:
        def declare_default(name: str) -> Tensor:
            middle, radius = getattr(self.prior_scales, axis), self.prior_scales.radius
            centre = self._declare_once(
                f"centre_{axis}",
                lambda name: pm.Uniform(name, middle - radius, middle + radius),
                UNBOUNDED,
            )
            spread = self._declare_scale("spread", 1e-3, 1, 2 * radius)
            return pm.Normal(name, centre, spread, shape=self.max_blobs)

        return self._declare_once(axis, declare_default, UNBOUNDED)

    def _declare_shape(self) -> tuple[Tensor, Tensor]:
        size = self.max_blobs
        if {"axis_ratio", "angle"} & self._given.keys():
            q = self._declare_once(
                "axis_ratio", lambda name: pm.Uniform(name, 0.1, 1, shape=size), (0.01, 1)
            )
            angle = self._declare_once(
                "angle", lambda name: pm.Uniform(name, 0, 180, shape=size), UNBOUNDED
            )
            return build_ellipticity(q, angle)
        # Two normals give a uniform axis ratio and angle, with no wrap and no twin modes.
        u, v = (pm.Normal(f"{self.name}::shape{i}", shape=size) for i in (1, 2))
        length = pt.sqrt(u**2 + v**2 + 1e-20)
        q = pm.Deterministic(f"{self.name}::axis_ratio", 0.1 + 0.9 * pt.exp(-(length**2) / 2))
        pm.Deterministic(f"{self.name}::angle", pt.rad2deg(pt.arctan2(v, u)) / 2 % 180)
        return convert_ratio(q) * u / length, convert_ratio(q) * v / length

    def _stack_columns(self, *columns: Tensor) -> Tensor:
        """A row for each slot. Call it once every parameter is declared."""
        for key in self.parameters.keys() & set(self.blob_keys) - {"spectrum"}:
            if self.parameters[key].type.shape not in [(), (self.max_blobs,), (None,)]:
                raise ValueError(
                    f"{self.name}::{key} must be one value, or one for each of "
                    f"{self.max_blobs} blobs"
                )
        if unused := self._given.keys() - self.parameters.keys():
            raise ValueError(f"{self.name}::{unused.pop()} was given, but nothing depends on it")
        return pt.stack([column + np.zeros(self.max_blobs) for column in columns], axis=1)
