"""Classes that turn a numba kernel and a signature into a differentiable PyTensor Op."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import Apply, FunctionGraph, Op, node_rewriter
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.rewriting.basic import register_specialize

from pymc_lensing.ops._numba.jit import SALT
from pymc_lensing.ops._numba.native_calls import call_by_name

type Kernel = Callable[..., Any]

_OPS: dict[str, KernelOp] = {}


def _parse_signature(signature: str) -> list[tuple[str, list[str]]]:
    """Return the dtype and dimension names of each array on one side of a signature."""
    arrays = re.findall(r"(i?)\((.*?)\)", signature)
    return [("int64" if prefix else "float64", re.findall(r"\w+", dims)) for prefix, dims in arrays]


def _truncate_signature(signature: str, array_count: int) -> str:
    return ",".join(re.findall(r"\(.*?\)", signature)[:array_count])


def _get_registered_op(name: str) -> KernelOp:
    return _OPS[name]


class KernelOp(Op):  # type: ignore[misc]
    """An Op that computes ``outputs = kernel(*inputs)`` with a numba kernel.

    Call the Op to build a graph, or call `evaluate` on NumPy arrays. Units are the kernel's.

    Parameters
    ----------
    kernel : callable
        A function of C-contiguous arrays and scalars, decorated with `jit.kernel`. Its docstring
        becomes the Op's, and so does its name, without leading and trailing underscores.
    signature : str
        The shapes, as a gufunc signature such as ``"(2,n),i(n),()->(n)"``. The prefix ``i`` marks
        int64; all other arrays are float64.
    adjoint : callable, optional
        The kernel of the vector-Jacobian product. ``adjoint(*inputs, cotangent)`` returns
        ``sum(cotangent * d output / d input)`` for each differentiable input, in that input's
        shape. Without it the Op has no gradient.
    wrt : int, default 0
        The number of leading inputs that are differentiable.

    Returns
    -------
    tensor or list of tensors
        From a call of the Op: one tensor for each output in `signature`.

    Raises
    ------
    ValueError
        If an Op of this name exists. The name defines equality, pickling and the linker symbol.
    """

    __props__ = ("name",)

    def __init__(
        self, kernel: Kernel, signature: str, adjoint: Kernel | None = None, wrt: int = 0
    ) -> None:
        self.name = kernel.__name__.strip("_")
        if _OPS.setdefault(self.name, self) is not self:
            raise ValueError(f"an Op named {self.name!r} already exists: rename {kernel.__name__}")
        self.kernel: Any = kernel
        self.__doc__ = kernel.__doc__
        self.gufunc_signature = signature.replace("i(", "(")
        inputs, outputs = signature.split("->")
        self._input_signature = inputs
        self.inputs, self.outputs = _parse_signature(inputs), _parse_signature(outputs)
        adjoint_signature = f"{inputs},{outputs}->{_truncate_signature(inputs, wrt)}"
        self.adjoint = KernelOp(adjoint, adjoint_signature) if adjoint else None
        self.single_output_ops: dict[int, KernelOp] = {}

    def add_single_output_kernel(self, output_index: int, kernel: Kernel) -> None:
        """Rewrite graphs that use only output `output_index` to call `kernel`, which returns it."""
        dims = ",".join(self.outputs[output_index][1])
        signature = f"{self._input_signature}->({dims})"
        self.single_output_ops[output_index] = KernelOp(kernel, signature)

    def __str__(self) -> str:
        return self.name.title().replace("_", "")

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_registered_op, (self.name,)

    def make_node(self, *values: Any) -> Apply[Any]:
        inputs = []
        for value, (dtype, dims) in zip(values, self.inputs, strict=True):
            inputs.append(pt.as_tensor(value).astype(dtype))
            if inputs[-1].ndim != len(dims):
                raise TypeError(f"{self} takes {self.gufunc_signature}, but got {inputs[-1].type}")
        sizes = self._resolve_dimensions([variable.type.shape for variable in inputs])
        outputs = [
            pt.tensor(dtype=dtype, shape=[sizes.get(dim) for dim in dims])
            for dtype, dims in self.outputs
        ]
        return Apply(self, inputs, outputs)

    def _resolve_dimensions(self, shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
        """Return each named dimension's length, from the first input that has it."""
        sizes: dict[str, Any] = {}
        for shape, (_, dims) in zip(shapes, self.inputs, strict=True):
            for dim, size in zip(dims, shape, strict=True):
                sizes.setdefault(dim, size)
        return sizes

    def infer_shape(self, node: Apply[Any], shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        sizes = self._resolve_dimensions(shapes)
        try:
            return [tuple(sizes[dim] for dim in dims) for _, dims in self.outputs]
        except KeyError as dim:
            raise ShapeError(f"{self} cannot infer the length of dimension {dim}") from None

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        gradients = self._build_gradients(inputs, outputs, cotangents)
        constant_indices = range(len(gradients), len(inputs))
        return [*gradients, *(grad_not_implemented(self, i, inputs[i]) for i in constant_indices)]

    def _build_gradients(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        if self.adjoint is None:
            raise NotImplementedError(f"{self} has no gradient")
        return list(self.adjoint.make_node(*inputs, *cotangents).outputs)

    def perform(self, node: Apply[Any], inputs: Sequence[Any], storage: list[Any]) -> None:
        results = self.evaluate(*inputs)
        for cell, result in zip(storage, results if len(storage) > 1 else [results], strict=True):
            cell[0] = result

    def evaluate(self, *values: Any) -> Any:
        """Apply the Op to NumPy arrays, with no graph, and return every output of the kernel."""
        typed_values = zip(values, self.inputs, strict=True)
        return self._python_call(*(np.asarray(value, dtype) for value, (dtype, _) in typed_values))

    @cached_property
    def _python_call(self) -> Any:
        entry_point = self.compiled.entry_point
        return self.build_wrapper(lambda arguments: entry_point(*arguments))

    @cached_property
    def compiled(self) -> Any:
        """The kernel's only specialisation. Its array types are read-only, to accept constants."""
        types = []
        for dtype, dims in self.inputs:
            item = getattr(numba, dtype)
            types.append(numba.types.Array(item, len(dims), "C", readonly=True) if dims else item)
        self.kernel.compile(tuple(types))
        return self.kernel.overloads[tuple(types)]

    def build_wrapper(self, call: Any) -> Any:
        """Wrap `call` in shape checks and conversions, in code that numba can compile."""
        names = [f"a{i}" for i in range(len(self.inputs))]
        first_sizes: dict[str, str] = {}
        checks, arguments = [], ""
        for name, (_, dims) in zip(names, self.inputs, strict=True):
            arguments += f"np.ascontiguousarray({name}), " if dims else f"{name}.item(), "
            for axis, dim in enumerate(dims):
                size = f"{name}.shape[{axis}]"
                expected_size = dim if dim.isdigit() else first_sizes.setdefault(dim, size)
                checks.append(f"{size} != {expected_size}")
        output_count = len(self.outputs)
        results = [f"out[{i}]" for i in range(output_count)] if output_count > 1 else ["out"]
        return_values = ", ".join(f"np.asarray({result})" for result in results)
        source = (
            f"def {self.name}({', '.join(names)}):\n"
            f"    if {' or '.join(checks)}:\n"
            f"        raise ValueError('{self} requires shapes {self.gufunc_signature}')\n"
            f"    out = call(({arguments}))\n"
            f"    return {return_values}"
        )
        return compile_numba_function_src(source, self.name, {"np": np, "call": call})


class DensityOp(KernelOp):
    """An Op for a scalar log density f, whose value and gradient share most of their computation.

    Parameters
    ----------
    kernel : callable
        Returns ``(f, df / d input[0], ..., df / d input[wrt - 1])``. Each gradient has the shape
        of its input, and the reciprocal of its unit.
    value_kernel : callable
        Returns f alone. Graphs that use no gradient are rewritten to call it. Its docstring
        becomes the Op's.
    inputs : str
        The input side of the signature, as for `KernelOp`.
    wrt : int
        The number of leading inputs that are differentiable. There are no second derivatives.

    Returns
    -------
    scalar tensor
        From a call of the Op: f, in nats. `evaluate` returns the whole tuple of `kernel`.
    """

    default_output = 0

    def __init__(self, kernel: Kernel, value_kernel: Kernel, inputs: str, wrt: int) -> None:
        super().__init__(kernel, f"{inputs}->(),{_truncate_signature(inputs, wrt)}")
        self.add_single_output_kernel(0, value_kernel)
        self.__doc__ = value_kernel.__doc__

    def _build_gradients(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        if not all(isinstance(cotangent.type, DisconnectedType) for cotangent in cotangents[1:]):
            raise NotImplementedError(f"{self} has no second derivatives")
        return [cotangents[0] * gradient for gradient in outputs[1:]]


@register_specialize  # type: ignore[untyped-decorator]
@node_rewriter([KernelOp])  # type: ignore[untyped-decorator]
def _use_single_output_op(fgraph: FunctionGraph, node: Apply[Any]) -> dict[Any, Any] | None:
    used = [i for i, output in enumerate(node.outputs) if fgraph.clients[output]]
    if len(used) != 1 or used[0] not in node.op.single_output_ops:
        return None
    return {node.outputs[used[0]]: node.op.single_output_ops[used[0]](*node.inputs)}


@register_funcify_default_op_cache_key(KernelOp)  # type: ignore[untyped-decorator]
def _funcify_op(op: KernelOp, **kwargs: Any) -> tuple[Any, int]:
    call = call_by_name(f"pymc_lensing_{op.name}", op.compiled)
    return numba_njit(op.build_wrapper(call)), int(SALT, 16)
