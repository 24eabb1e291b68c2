"""Priors that PyMC lacks: Jeffreys' for a scale, and a truncated normal with compiled draws."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import TruncatedNormalRV
from pymc.logprob.transforms import Transform
from pytensor.link.numba.dispatch.basic import numba_njit
from pytensor.link.numba.dispatch.random import numba_core_rv_funcify
from scipy import special

from pymc_lensing.tensors import Tensor


class LogIntervalTransform(Transform):  # type: ignore[misc]
    """The log-odds of the logarithm's position between its bounds, which are inputs 1 and 2."""

    name = "loginterval"
    ndim_supp = 0

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return pt.log(pt.log(value / inputs[1]) / pt.log(inputs[2] / value))

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return inputs[1] * pt.exp(pt.sigmoid(value) * pt.log(inputs[2] / inputs[1]))

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        stretch = self.backward(value, *inputs) * pt.log(inputs[2] / inputs[1])
        return pt.log(stretch) - pt.softplus(value) - pt.softplus(-value)


class SoftIntervalTransform(Transform):  # type: ignore[misc]
    """Linear between the bounds, and logarithmic only within a thirtieth of their gap of each.

    Deflections are linear in masses, so their degeneracies stay straight.
    """

    name = "softinterval"
    ndim_supp = 0
    _LENGTH = 30.0

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        along = self._LENGTH * (value - inputs[1]) / (inputs[2] - inputs[1])
        return along + pt.log1mexp(-along) - pt.log1mexp(along - self._LENGTH)

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        along = pt.softplus(value) - pt.softplus(value - self._LENGTH)
        return inputs[1] + (inputs[2] - inputs[1]) * along / self._LENGTH

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        stretch = (inputs[2] - inputs[1]) / self._LENGTH * -np.expm1(-self._LENGTH)
        return pt.log(stretch) - pt.softplus(-value) - pt.softplus(value - self._LENGTH)


def _draw(low: Tensor, high: Tensor, size: Tensor) -> Tensor:
    return pt.exp(pm.Uniform.dist(pt.log(low), pt.log(high), size=size))


def _logp(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    inside = (value >= low * (1 - 1e-12)) & (value <= high * (1 + 1e-12))
    return pt.switch(inside, -pt.log(value) - pt.log(pt.log(high / low)), -np.inf)


def declare_log_uniform(
    name: str, low: float, high: float, unit: Tensor = 1.0, **kwargs: Any
) -> Tensor:
    """A variable from `low` to `high` times `unit`, with density proportional to 1 / x."""
    unit = pt.as_tensor(unit).astype("float64")
    kwargs.setdefault("default_transform", LogIntervalTransform())
    return pm.CustomDist(
        name, low * unit, high * unit, dist=_draw, logp=_logp, class_name="LogUniform", **kwargs
    )


def declare_largest_log_uniform(name: str, count: int, low: Tensor, high: Tensor) -> Tensor:
    """The largest of `count` such variables, whose position between the logs is Beta(count, 1)."""

    def draw(low: Tensor, high: Tensor, size: Tensor) -> Tensor:
        return low * (high / low) ** pm.Beta.dist(count, 1, size=size)

    def logp(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
        fraction = pt.log(value / low) / pt.log(high / low)
        return _logp(value, low, high) + np.log(count) + (count - 1) * pt.log(fraction)

    soft = SoftIntervalTransform()
    return pm.CustomDist(name, low, high, dist=draw, logp=logp, default_transform=soft)


class _CompiledRV(TruncatedNormalRV):  # type: ignore[misc]
    @classmethod
    def rng_fn(cls, rng: Any, mu: Any, sigma: Any, lower: Any, upper: Any, size: Any) -> Any:
        """For the interpreter, which would spend most of a prior draw in SciPy's truncnorm."""
        low, high = special.ndtr((lower - mu) / sigma), special.ndtr((upper - mu) / sigma)
        return mu + sigma * special.ndtri(rng.uniform(low, high, size))


@numba_core_rv_funcify.register(_CompiledRV)  # type: ignore[untyped-decorator]
def _funcify(op: Any, node: Any) -> Any:
    def draw(rng: Any, mu: float, sigma: float, lower: float, upper: float) -> Any:
        for _ in range(10_000):  # our bounds hold the mean, so about half of these succeed
            value = rng.normal(mu, sigma)
            if lower < value < upper:
                break
        return min(max(value, lower), upper)

    return numba_njit(draw)


class TruncatedNormal(pm.TruncatedNormal):  # type: ignore[misc]
    """PyMC's own draws fall back to numba's object mode, and warn."""

    rv_op = _CompiledRV()
