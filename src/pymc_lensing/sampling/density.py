"""Compiled log densities that evaluate many points at once, on several threads."""

import copy
from typing import Any, Protocol, Self

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad

from pymc_lensing.data.validation import Floats
from pymc_lensing.sampling.compiled_graph import COMPILE_LOCK, CompiledGraph
from pymc_lensing.sampling.parameter_vector import ParameterVector
from pymc_lensing.sampling.thread_pool import ThreadPool
from pymc_lensing.tensors import InputArrays, Tensor


class Target(Protocol):
    """What optimising and sampling need of a log density. Points are rows."""

    prior_width: Floats

    def compute_logp(self, points: Floats) -> Floats: ...

    def compute_logp_and_gradient(self, points: Floats) -> tuple[Floats, Floats]: ...


class Density:
    """A log density of a ParameterVector. NaN counts as no probability."""

    def __init__(self, vector: ParameterVector, logp: Tensor, pool: ThreadPool) -> None:
        self.vector, self.pool, self._logp = vector, pool, logp
        self.prior_width = vector.prior_width
        self._inputs: dict[str, Any] = {}
        self._compiled: dict[bool, CompiledGraph] = {}  # shared with every bound copy
        self._bound: dict[bool, CompiledGraph] = {}

    def bind_inputs(self, inputs: InputArrays) -> Self:
        """Return a copy in which these arrays replace the shared variables of the same names."""
        bound = copy.copy(self)
        bound._inputs, bound._bound = {**self._inputs, **inputs}, {}
        return bound

    def _build_gradient_output(self) -> Tensor:
        logp, inputs = rewrite_pregrad(self._logp), self.vector.inputs
        extras = inputs[len(self.vector.values) :]
        varied = [value for value in inputs if value.ndim or value not in extras]  # no count
        gradients = dict(
            zip(varied, pt.grad(logp, varied, disconnected_inputs="ignore"), strict=True)
        )
        pieces = [logp, *(gradients.get(value, pt.zeros((), "float64")) for value in inputs)]
        return pt.concatenate([piece.ravel() for piece in pieces])

    def get_function(self, has_gradient: bool) -> CompiledGraph:
        """Return the compiled graph, which is built at its first use."""
        with COMPILE_LOCK:
            if has_gradient not in self._compiled:
                output = self._build_gradient_output() if has_gradient else pt.stack([self._logp])
                self._compiled[has_gradient] = CompiledGraph(self.vector, output)
            if has_gradient not in self._bound:
                self._bound[has_gradient] = self._compiled[has_gradient].bind_inputs(self._inputs)
            return self._bound[has_gradient]

    def _evaluate(self, points: Floats, has_gradient: bool) -> Floats:
        function, width = (
            self.get_function(has_gradient),
            1 + self.vector.size if has_gradient else 1,
        )
        chunks = np.array_split(points, max(min(4 * self.pool.cores, len(points)), 1))
        out = np.concatenate(
            self.pool.map_evaluations(lambda chunk: function(chunk, width), chunks)
        )
        # A gradient only proposes, so one that is not finite must not change the target.
        out[~np.isfinite(out).all(axis=1), 1:] = 0
        out[~np.isfinite(out[:, 0]), 0] = -np.inf
        return out

    def compute_logp(self, points: Floats) -> Floats:
        return self._evaluate(points, has_gradient=False)[:, 0]

    def compute_logp_and_gradient(self, points: Floats) -> tuple[Floats, Floats]:
        out = self._evaluate(points, has_gradient=True)
        return out[:, 0], out[:, 1:]
