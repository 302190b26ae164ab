"""The primitives that need no other thread and no memory: arithmetic, conversions, and changes of shape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from pallas_kernels.backend import Unsupported
from pallas_kernels.backend.indices import Index, constant_part, join, log2, owned, put, split
from pallas_kernels.backend.statements import STORED_AS, Lines, Term, held_as
from pallas_kernels.backend.values import Kernel, Value, best_layout

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BITWISE = {"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}"}
_RING = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "neg": "-{}"}
# By the operands' type. The functions are in `prelude.h`, and give XLA's results where C++ leaves them undefined.
EXPRESSIONS = {
    "bool": _BITWISE | {"not": "!{}"},
    "int32": {
        **_RING,
        **_BITWISE,
        **{name: f"(int){{}} {sign} (int){{}}" for name, sign in _COMPARISONS.items()},
        "not": "~{}",
        "div": "quotient({}, {})",
        "rem": "remainder_of({}, {})",
        "min": "min((int){}, (int){})",
        "max": "max((int){}, (int){})",
        "shift_left": "shift_left({}, {})",
        "shift_right_arithmetic": "shift_right({}, {})",
        "population_count": "__popc({})",
    },
    "float32": {
        **_RING,
        **{name: f"{{}} {sign} {{}}" for name, sign in _COMPARISONS.items()},
        **{name: f"{name}f({{}})" for name in ("exp", "log", "log1p", "floor", "rsqrt")},
        "div": "{} / {}",
        "min": "minimum({}, {})",
        "max": "maximum({}, {})",
        "abs": "fabsf({})",
        "logistic": "1.f / (1.f + expf(-{}))",
    },
}


def primitive_with(name: str, twin: Callable[..., Array], like: int = 0) -> Primitive:
    """An operation that JAX lacks, with the type of its operand `like`. The interpreter runs its `twin`."""
    primitive = Primitive(name)
    primitive.def_impl(twin)
    primitive.def_abstract_eval(lambda *operands: operands[like].update(weak_type=False))
    mlir.register_lowering(primitive, mlir.lower_fun(twin, multiple_results=False))
    return primitive


def instruction(name: str, dtype: str, expression: str, twin: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise operation that JAX lacks. It has a twin, so no kernel asks where it runs."""
    primitive = primitive_with(name, twin)
    EXPRESSIONS[dtype][name] = expression
    return lambda *operands: primitive.bind(*jnp.broadcast_arrays(*operands))


def _on_indices(block: Lines, name: str, a: Term, b: Term) -> Term | None:
    """Integer arithmetic that keeps the constant part apart, where it can."""
    if name in ("add", "sub"):
        return block.add(a, b if name == "add" else block.times(b, -1))
    if name in ("mul", "and") and a.is_constant:
        a, b = b, a
    match name, b.offset if b.is_constant else None:
        case "mul", int(factor):
            return block.times(a, factor)
        case "and", int(bits):
            return block.bitwise_and(a, bits)
        case "shift_left", int(bits) if 0 <= bits < 32:
            return block.times(a, 1 << bits)
        case "shift_right_arithmetic", int(bits) if 0 <= bits < 32:
            return block.shift_right(a, bits)
    return None


def operate(name: str, dtype: Any, block: Lines, *terms: Term) -> Term:
    """Write one elementwise operation on terms of this type."""
    if dtype == np.int32 and len(terms) == 2 and (term := _on_indices(block, name, *terms)):
        return term
    kind = "bool" if name in _COMPARISONS else held_as(dtype)
    return block.let(kind, EXPRESSIONS[dtype.name][name].format(*terms))


def _each(kernel: Kernel, out: Any, operands: Sequence[Value], element: Callable[..., Term]) -> Value:
    block, shape = kernel.block(), out.shape

    def at(index: Index) -> Term:
        return element(block, *[operand.broadcast_at(index, shape) for operand in operands])

    return Value(kernel, shape, out.dtype, at, best_layout(operands, shape))


def arithmetic(name: str, kernel: Kernel, out: Any, *operands: Value, **_: Any) -> Value:
    dtype = operands[0].dtype
    if name not in EXPRESSIONS.get(dtype.name, ()) or out.dtype not in (dtype, np.bool_):
        raise Unsupported(f"it takes no {dtype.name}")
    if name == "add":
        for dot, start in (operands[::-1], operands):
            if dot.plus and dot.shape == out.shape:
                return dot.plus(start)
    return _each(kernel, out, operands, functools.partial(operate, name, dtype))


def _select_n(kernel: Kernel, out: Any, which: Value, *cases: Value) -> Value:
    if len(cases) != 2:
        raise Unsupported(f"it takes two cases, not {len(cases)}")
    kind = held_as(out.dtype)
    return _each(
        kernel, out, [which, *cases], lambda block, c, no, yes: block.let(kind, f"{c} ? {yes} : {no}")
    )


def _clamp(kernel: Kernel, out: Any, low: Value, x: Value, high: Value) -> Value:
    return arithmetic("min", kernel, out, arithmetic("max", kernel, out, x, low), high)


def _conversion(old: Any, new: Any) -> str:
    signed = "(int){}" if np.issubdtype(old, np.signedinteger) else "{}"
    number = "from_half({})" if old == np.float16 else signed
    if new == np.float16:
        return f"to_half({number})"
    if not np.issubdtype(new, np.integer):
        return number
    if np.issubdtype(old, np.floating):  # it saturates, and a NaN gives 0
        number = f"__float2int_rz({number})"
        return number if new == np.int32 else f"min(max({number}, {np.iinfo(new).min}), {np.iinfo(new).max})"
    return f"({STORED_AS[new.name]}){number}"


def _cast(kernel: Kernel, out: Any, x: Value, expression: str) -> Value:
    if x.dtype == out.dtype:
        return x
    return _each(kernel, out, [x], lambda block, term: block.let(held_as(out.dtype), expression.format(term)))


def _convert_element_type(kernel: Kernel, out: Any, x: Value, **_: Any) -> Value:
    return _cast(kernel, out, x, _conversion(x.dtype, out.dtype))


def _bitcast_convert_type(kernel: Kernel, out: Any, x: Value, **_: Any) -> Value:
    if x.dtype.itemsize != out.dtype.itemsize:
        raise Unsupported(f"{x.dtype.name} and {out.dtype.name} differ in width")
    casts = {"float32": "__uint_as_float({})", "int32": "__float_as_uint({})"}
    return _cast(kernel, out, x, casts.get(out.dtype.name, f"({STORED_AS[out.dtype.name]}){{}}"))


def _program_id(kernel: Kernel, out: Any, axis: int) -> Value:
    return Value(kernel, (), out.dtype, lambda _: Term(f"blockIdx.{'xyz'[axis]}"))


def _iota(kernel: Kernel, out: Any, dimension: int, **_: Any) -> Value:
    if out.dtype != np.int32:
        raise Unsupported(f"it makes no {out.dtype.name}")
    block = kernel.block()
    return Value(kernel, out.shape, out.dtype, lambda index: block.number(split(index, out.shape)[dimension]))


def _reshape(kernel: Kernel, out: Any, x: Value, **_: Any) -> Value:
    return Value(kernel, out.shape, x.dtype, x.at, x.layout)


def _reordering_reshape(kernel: Kernel, out: Any, x: Value, dimensions: Any, **_: Any) -> Value:
    return _reshape(kernel, out, transposed(x, dimensions) if dimensions else x)


def _broadcast_to(kernel: Kernel, out: Any, x: Value, **_: Any) -> Value:
    element = functools.partial(x.broadcast_at, shape=out.shape)
    return Value(kernel, out.shape, x.dtype, element, best_layout([x], out.shape))


def _broadcast_in_dim(kernel: Kernel, out: Any, x: Value, broadcast_dimensions: Any, **_: Any) -> Value:
    sizes = put((1,) * len(out.shape), broadcast_dimensions, x.shape)
    return _broadcast_to(kernel, out, Value(kernel, sizes, x.dtype, x.at, x.layout))


def transposed(x: Value, permutation: Sequence[int]) -> Value:
    shape, back = tuple(x.shape[axis] for axis in permutation), np.argsort(permutation)

    def source(index: Index) -> Index:
        axes = split(index, shape)
        return join([axes[axis] for axis in back])

    return x.view(shape, source)


def _stack(kernel: Kernel, out: Any, *xs: Value, axis: int) -> Value:
    block = kernel.block()

    def element(index: Index) -> Term:
        axes = split(index, out.shape)
        which = axes.pop(axis)
        return block.pick(held_as(out.dtype), which, lambda bits: xs[constant_part(bits)].at(join(axes)))

    return Value(kernel, out.shape, out.dtype, element)


def _unstack(kernel: Kernel, out: Any, x: Value, axis: int) -> list[Value]:
    shape = x.shape[:axis] + x.shape[axis + 1 :]

    def source(which: Index, index: Index) -> Index:
        axes = split(index, shape)
        return join([*axes[:axis], which, *axes[axis:]])

    return [x.view(shape, functools.partial(source, which)) for which in owned((None,) * log2(x.shape[axis]))]


RULES: dict[str, Callable[..., Any]] = {
    "select_n": _select_n,
    "clamp": _clamp,
    "convert_element_type": _convert_element_type,
    "bitcast_convert_type": _bitcast_convert_type,
    "program_id": _program_id,
    "iota": _iota,
    "reshape": _reordering_reshape,
    "squeeze": _reshape,
    "reshard": _reshape,  # it appears under a mesh, and moves nothing
    "broadcast_to": _broadcast_to,
    "broadcast_in_dim": _broadcast_in_dim,
    "transpose": lambda kernel, out, x, permutation: transposed(x, permutation),
    "stack": _stack,
    "unstack": _unstack,
}
