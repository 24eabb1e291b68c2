"""Graphs of the parameter vector, compiled once and bound to any data.

This module and `ops._numba.native_calls` hold all use of PyTensor's and numba's private interfaces.
"""

import copy
import threading
from collections import deque
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import graph_inputs, graph_replace
from pytensor.graph.basic import equal_computations

from pymc_lensing.data.validation import Floats
from pymc_lensing.ops._numba.jit import kernel
from pymc_lensing.ops._numba.native_calls import Graph, call_graph
from pymc_lensing.sampling.parameter_vector import ParameterVector
from pymc_lensing.tensors import InputArrays, Tensor

COMPILE_LOCK = threading.RLock()  # PyTensor cannot compile in two threads at once
_COMPILED: deque[tuple[Any, ...]] = deque(maxlen=64)


@kernel
def _evaluate_rows(handle: int, points: Floats, extra: Floats, out: Floats) -> None:
    for i in range(len(points)):
        result = call_graph(handle, points[i], extra)
        for j in range(len(result)):
            out[i, j] = result[j]


def _compile_once(inputs: list[Tensor], outputs: list[Tensor]) -> Any:
    """numba never frees what a compilation makes, so a survey must reuse the first lens's graphs."""
    types = [variable.type for variable in inputs]
    for old_types, old_inputs, old_outputs, dispatcher in _COMPILED:
        if types == old_types and equal_computations(outputs, old_outputs, inputs, old_inputs):
            return dispatcher
    dispatcher = pm.compile(inputs, outputs, mode="NUMBA", on_unused_input="ignore").vm.jit_fn
    _COMPILED.appendleft((types, inputs, outputs, dispatcher))
    return dispatcher


class CompiledGraph:
    """A function from the vector, and perhaps an `extra` vector, to a vector.

    It keeps the values that its shared variables have now, unless others are bound to it.
    """

    def __init__(self, vector: ParameterVector, output: Tensor, extra: Tensor = None) -> None:
        point, outputs = vector.flatten_graphs([output])
        self._leaves = [leaf for leaf in graph_inputs(outputs) if isinstance(leaf, SharedVariable)]
        arguments = [leaf.type() for leaf in self._leaves]
        outputs = graph_replace(
            outputs, list(zip(self._leaves, arguments, strict=True)), strict=False
        )
        self.dispatcher = _compile_once(
            [point, pt.dvector() if extra is None else extra, *arguments], outputs
        )
        self._values = [leaf.get_value(borrow=True) for leaf in self._leaves]
        self.native = Graph(self.dispatcher, self._values)

    def bind_inputs(self, inputs: InputArrays) -> Self:
        """Return a copy on other data. It compiles nothing."""
        bound = copy.copy(self)
        # The native call takes each array's memory as it is, so its type must be the variable's.
        bound._values = [
            leaf.type.filter(inputs[leaf.name]) if leaf.name in inputs else value
            for leaf, value in zip(self._leaves, self._values, strict=True)
        ]
        bound.native = Graph(self.dispatcher, bound._values)
        return bound

    def __call__(self, points: Floats, width: int, extra: Floats | None = None) -> Floats:
        out, extra = np.empty((len(points), width)), np.zeros(0) if extra is None else extra
        _evaluate_rows(self.native.handle, np.array(points, order="C"), extra, out)
        return out
