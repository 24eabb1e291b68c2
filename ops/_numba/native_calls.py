"""Calls between separately compiled numba functions.

An ordinary call links the callee in and optimises it again, which takes seconds for every graph.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import njit, typeof, types
from numba.core import cgutils
from numba.extending import intrinsic


def _get_address(compiled: Any) -> int:
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def _emit_call(context: Any, builder: Any, func: Any, sig: Any, values: Any) -> Any:
    status, out = context.call_conv.call_function(builder, func, sig.return_type, sig.args, values)
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)
    return out


def call_by_name(symbol: str, compiled: Any) -> Any:
    """Return an intrinsic that calls a compiled function on a tuple. Callers can be cached."""
    llvmlite.binding.add_symbol(symbol, _get_address(compiled))
    arg_types, return_type = compiled.signature.args, compiled.signature.return_type

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = context.call_conv.get_function_type(return_type, arg_types)
        function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
        arguments = cgutils.unpack_tuple(builder, values[0])
        return _emit_call(context, builder, function, compiled.signature, arguments)

    return intrinsic(lambda typing, arguments: (return_type(types.Tuple(arg_types)), generate))


_WORD, _VECTOR = ir.IntType(64), types.float64[::1]
_RESULT, _ENTRY_TYPES = types.UniTuple(_VECTOR, 1), (types.int64, _VECTOR, _VECTOR)


def _load_word(builder: Any, handle: Any, index: int) -> Any:
    table = builder.inttoptr(handle, _WORD.as_pointer())
    return builder.load(builder.gep(table, [_WORD(index)]))


def _call_address(context: Any, builder: Any, address: Any, arg_types: Any, arguments: Any) -> Any:
    pointer = context.call_conv.get_function_type(_RESULT, arg_types).as_pointer()
    function = builder.inttoptr(address, pointer)
    return _emit_call(context, builder, function, _RESULT(*arg_types), arguments)


@cache
def _compile_forwarder(word_count: int) -> Any:
    """Compile a function that calls a graph with `word_count` further arguments from its handle."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, *data = (_load_word(builder, values[0], 1 + i) for i in range(1 + word_count))
        arg_types = _VECTOR, _VECTOR, *[types.int64] * word_count
        return _call_address(context, builder, address, arg_types, [*values[1:], *data])

    forward = intrinsic(lambda typing, handle, point, extra: (_RESULT(*_ENTRY_TYPES), generate))
    jit = njit(_ENTRY_TYPES, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    function = jit(lambda handle, point, extra: forward(handle, point, extra))
    return function.overloads[_ENTRY_TYPES]


class Graph:
    """A compiled function of two vectors and any `arrays`, which returns one new vector.

    Kernels call it through `handle`, an integer, so a cached kernel is independent of the model.
    """

    def __init__(self, dispatcher: Any, arrays: Sequence[Any]) -> None:
        self._arrays = [np.asarray(array, order="C") for array in arrays]
        dispatcher.get_call_template((_VECTOR, _VECTOR, *map(typeof, self._arrays)), {})
        # numba passes an array as these words. The null meminfo and parent mark it as borrowed.
        words: list[int] = []
        for a in self._arrays:
            words += 0, 0, a.size, a.itemsize, a.ctypes.data, *a.shape, *a.strides
        functions = _compile_forwarder(len(words)), next(iter(dispatcher.overloads.values()))
        self._table = np.array([*map(_get_address, functions), *words], np.int64)
        self.handle = int(self._table.ctypes.data)


@intrinsic  # type: ignore[untyped-decorator]
def call_graph(typing: Any, handle: Any, point: Any, extra: Any) -> Any:
    """Call a `Graph` from inside a kernel, as ``call_graph(handle, point, extra)``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _load_word(builder, values[0], 0)
        result = _call_address(context, builder, address, _ENTRY_TYPES, values)
        return builder.extract_value(result, 0)

    return _VECTOR(*_ENTRY_TYPES), generate
