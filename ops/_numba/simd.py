"""A numba type for many real or complex numbers at once, whose arithmetic compiles to SIMD.

LLVM vectorises only innermost loops, and too narrowly to hide the latency of a long formula.
Lanes take +, -, * and / with each other and with scalars, but divide only by a real.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

type Lanes = Any

REGISTER = 8 if "+avx512f" in codegen.get_host_cpu_features() else 4
NARROW, WIDE = 4 * REGISTER, 8 * REGISTER  # the fastest widths for complex and for real formulas
_FAST = ("contract", "nsz")  # not "reassoc": it lengthens dependency chains
_INDEX = ir.IntType(32)


class LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, parts: int, width: int) -> None:
        self.parts, self.width = parts, width
        super().__init__(f"lanes{parts}x{width}")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: LanesType) -> None:
        vector = ir.VectorType(ir.DoubleType(), numba_type.width)
        super().__init__(manager, numba_type, ir.ArrayType(vector, numba_type.parts))


def _get_width(arg_types: Any) -> int:
    return max(getattr(numba_type, "width", 0) for numba_type in arg_types)


def _select_lanes(builder: Any, vector: Any, indices: Sequence[int]) -> Any:
    mask = ir.VectorType(_INDEX, len(indices))([_INDEX(index) for index in indices])
    return builder.shuffle_vector(vector, vector, mask)


def _splat_scalar(builder: Any, scalar: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, width)(None), scalar, _INDEX(0))
    return _select_lanes(builder, first, [0] * width)


def _call_llvm(builder: Any, name: str, return_type: Any, *values: Any, **flags: Any) -> Any:
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, values, **flags)


def _make_codegen(formula: Callable[..., Sequence[Any]]) -> Any:
    """`formula` takes and returns lists of vectors: [real part] or [real part, imaginary part]."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands, width = [], _get_width(signature.args)
        for numba_type, value in zip(signature.args, values, strict=True):
            if isinstance(numba_type, LanesType):
                operands.append(list(cgutils.unpack_tuple(builder, value)))
                continue
            if isinstance(numba_type, types.Complex):
                scalars = cgutils.unpack_tuple(builder, value, 2)
            else:
                scalars = [context.cast(builder, value, numba_type, types.float64)]
            operands.append([_splat_scalar(builder, scalar, width) for scalar in scalars])
        return cgutils.pack_array(builder, formula(builder, *operands))

    return generate


def _add(builder: Any, a: list[Any], b: list[Any]) -> list[Any]:
    sums = [builder.fadd(x, y, flags=_FAST) for x, y in zip(a, b, strict=False)]
    return sums + a[len(b) :] + b[len(a) :]


def _subtract(builder: Any, a: list[Any], b: list[Any]) -> list[Any]:
    return _add(builder, a, [builder.fneg(y) for y in b])


def _multiply(builder: Any, a: list[Any], b: list[Any]) -> list[Any]:
    terms = [builder.fmul(x, y, flags=_FAST) for x in a for y in b]
    if len(terms) < 4:  # at least one operand is real
        return terms
    return _add(builder, terms[:2], [builder.fneg(terms[3]), terms[2]])


def _divide(builder: Any, a: list[Any], b: list[Any]) -> list[Any]:
    [divisor] = b
    return [builder.fdiv(x, divisor, flags=("arcp",)) for x in a]


class _ArithmeticTemplate(AbstractTemplate):  # type: ignore[misc]
    def generic(self, arg_types: Any, keywords: Any) -> Any:
        if not any(isinstance(numba_type, LanesType) for numba_type in arg_types):
            return None
        parts = max(getattr(t, "parts", 2 if t in types.complex_domain else 1) for t in arg_types)
        return LanesType(parts, _get_width(arg_types))(*arg_types)


_FORMULAS = {"add": _add, "sub": _subtract, "mul": _multiply, "truediv": _divide}
for _name, _formula in _FORMULAS.items():
    for _operator in getattr(operator, _name), getattr(operator, f"i{_name}"):
        infer_global(_operator)(_ArithmeticTemplate)
        for _types in (LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType):
            lower_builtin(_operator, *_types)(_make_codegen(_formula))


def _define_unary(parts: int, formula: Any) -> Any:
    return intrinsic(lambda typing, z: (LanesType(parts, z.width)(z), _make_codegen(formula)))


def _define_binary(parts: int, formula: Any) -> Any:
    return intrinsic(lambda typing, a, b: (LanesType(parts, a.width)(a, b), _make_codegen(formula)))


real = _define_unary(1, lambda builder, z: z[:1])
imag = _define_unary(1, lambda builder, z: z[1:])
conj = _define_unary(2, lambda builder, z: [z[0], builder.fneg(z[1])])
sqrt = _define_unary(1, lambda b, x: [_call_llvm(b, f"sqrt.v{x[0].type.count}f64", x[0].type, *x)])
make_complex = _define_binary(2, lambda builder, x, y: x + y)
minimum = _define_binary(1, lambda b, x, y: [b.select(b.fcmp_ordered("<", *x, *y), *x, *y)])


def _locate_rows(context: Any, builder: Any, numba_type: Any, values: Any, vector: Any) -> Any:
    """For `values` = (array, start), return a pointer into each row, and the remaining length."""
    array, start = context.make_array(numba_type)(context, builder, values[0]), values[1]
    length = builder.extract_value(array.shape, numba_type.ndim - 1)
    offsets = (start, builder.add(start, length))[: numba_type.ndim]
    pointers = [builder.bitcast(builder.gep(array.data, [i]), vector.as_pointer()) for i in offsets]
    return pointers, builder.sub(length, start)


def _branch_on_partial(builder: Any, remaining: Any, width: int) -> Any:
    is_partial = builder.icmp_signed("<", remaining, remaining.type(width))
    return builder.if_else(is_partial, likely=False)


def _build_mask(builder: Any, remaining: Any, width: int) -> tuple[Any, Any]:
    """Return the alignment and mask arguments that select the first `remaining` lanes."""
    indices = ir.VectorType(remaining.type, width)([remaining.type(i) for i in range(width)])
    return _INDEX(8), builder.icmp_signed("<", indices, _splat_scalar(builder, remaining, width))


def _load(width: int, typing: Any, array: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, name = ir.VectorType(ir.DoubleType(), width), f"masked.load.v{width}f64.p0"
        rows, remaining = _locate_rows(context, builder, array, values, vector)
        result = cgutils.alloca_once(builder, ir.ArrayType(vector, len(rows)))
        with _branch_on_partial(builder, remaining, width) as (partial, full):
            with partial:
                mask = _build_mask(builder, remaining, width)
                parts = [_call_llvm(builder, name, vector, p, *mask, vector(None)) for p in rows]
                builder.store(cgutils.pack_array(builder, parts), result)
            with full:
                parts = [builder.load(row, align=8) for row in rows]
                builder.store(cgutils.pack_array(builder, parts), result)
        return builder.load(result)

    return LanesType(array.ndim, width)(array, types.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def store(typing: Any, array: Any, start: Any, z: Any) -> Any:
    """Write `z` to `array` as `load` reads it, and discard lanes past the end of a row."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        parts, name = cgutils.unpack_tuple(builder, values[2]), f"masked.store.v{z.width}f64.p0"
        rows, remaining = _locate_rows(context, builder, array, values, parts[0].type)
        with _branch_on_partial(builder, remaining, z.width) as (partial, full):
            with partial:
                mask = _build_mask(builder, remaining, z.width)
                for row, part in zip(rows, parts, strict=True):
                    _call_llvm(builder, name, ir.VoidType(), part, row, *mask)
            with full:
                for row, part in zip(rows, parts, strict=True):
                    builder.store(part, row, align=8)

    return types.void(array, types.intp, z), generate


@intrinsic  # type: ignore[untyped-decorator]
def accumulate(typing: Any, sums: Any, row: Any, z: Any) -> Any:
    """Add `z` to a row of REGISTER partial sums, or to two rows if it is complex."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(sums)(context, builder, values[0]).data
        rows = builder.bitcast(data, ir.VectorType(ir.DoubleType(), REGISTER).as_pointer())
        for i, part in enumerate(cgutils.unpack_tuple(builder, values[2])):
            pointer = builder.gep(rows, [builder.add(values[1], values[1].type(i))])
            total = builder.load(pointer, align=8)
            for start in range(0, z.width, REGISTER):
                chunk = _select_lanes(builder, part, range(start, start + REGISTER))
                total = builder.fadd(total, chunk, flags=(*_FAST, "reassoc"))
            builder.store(total, pointer, align=8)

    return types.void(sums, types.intp, z), generate


load: Any = intrinsic(lambda typing, array, start: _load(NARROW, typing, array, start))
"""`load(array, start)` reads a contiguous vector as real lanes, or two rows as complex ones.

Lanes past the end of a row are zero.
"""

load_wide: Any = intrinsic(lambda typing, array, start: _load(WIDE, typing, array, start))
