"""From a kernel's jaxpr to its CUDA C++: the walk over the equations, and their control flow.

A scalar is the same in all of a program's threads, so they all take the same branches and meet at every barrier.
"""

import contextlib
import dataclasses
import functools
import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import Literal

from pallas_kernels.backend import MAX_ELEMENTS, Unsupported, collectives, elementwise, memory
from pallas_kernels.backend.host import is_on_host
from pallas_kernels.backend.indices import WARP, WARPS, Index, owned
from pallas_kernels.backend.statements import STORED_AS, Term, held_as
from pallas_kernels.backend.values import INT32, Kernel, Ref, Value

_SHARED_BYTES = 48 << 10  # the most that Pascal gives to a program
_REGISTERS = 2**16  # of a multiprocessor
_LONGEST_AXES = (2**31 - 1, 2**16 - 1, 2**16 - 1)  # of a grid


class Call(NamedTuple):
    """All of a launch but its operands. The kernel gets refs of the whole operands, and then of the result."""

    kernel: Callable[..., None]
    name: str
    grid: tuple[int, ...]
    out_shape: Any
    warps: int
    aliases: Mapping[int, int]  # from leaves of the operands to those of the result
    tensor_cores: bool
    registers: int | None = None  # the most for one thread
    any_length: bool = False  # the kernel relies on no first axis: of its operands, its result or its grid
    scratch: tuple[Any, ...] = ()  # shapes of the words that a program has in shared memory, as its last refs

    @property
    def blocks(self) -> tuple[int, ...]:
        """The grid, on CUDA's three axes."""
        return (*self.grid, 1, 1, 1)[:3]

    @property
    def threads(self) -> int:
        return WARP * self.warps

    def in_pallas(self, *args: Any) -> Any:
        """Run the kernel in Pallas's interpreter. Its programs take turns, so they can share a result as scratch."""
        options: dict[str, Any] = {"grid": self.grid, "input_output_aliases": self.aliases, "name": self.name}
        shapes = [self.out_shape, *self.scratch]
        return pl.pallas_call(self.kernel, shapes, interpret=True, **options)(*args)[0]


def _check(aval: Any) -> None:
    if aval.dtype.name not in STORED_AS:
        raise Unsupported(f"there is no type {aval.dtype.name}")
    if any(size.bit_count() != 1 for size in aval.shape):
        raise Unsupported(f"it gives the shape {aval.shape}, and each axis must be a power of two")


def _composite(
    function: Callable[..., Any], kernel: Kernel, out: Any, *operands: Value, **params: Any
) -> Any:
    """Translate a primitive by tracing a function that writes it in other primitives."""
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    return _run(kernel, jax.make_jaxpr(functools.partial(function, **params))(*shapes), *operands)


def _apply(kernel: Kernel, equation: Any, operands: Sequence[Any]) -> list[Value]:
    name, outs = equation.primitive.name, [var.aval for var in equation.outvars]
    out = outs if equation.primitive.multiple_results else outs[0]
    if name in _CONTROL:
        return _CONTROL[name](kernel, out, *operands, **equation.params)
    is_arithmetic = any(name in each for each in elementwise.EXPRESSIONS.values())
    rule = functools.partial(elementwise.arithmetic, name) if is_arithmetic else _RULES.get(name)
    try:
        if rule is None:
            raise Unsupported("there is no rule for it")
        for aval in outs:
            _check(aval)
        results = rule(kernel, out, *operands, **equation.params)
    except Unsupported as cause:
        raise Unsupported(f"the primitive {name}: {cause}") from None
    return results if isinstance(results, list) else [results]


def _run(kernel: Kernel, jaxpr: Any, *args: Any) -> list[Value]:
    if getattr(jaxpr, "consts", None):
        raise Unsupported("a constant array; pass it as an operand")
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, args, strict=True))

    def read(atom: Any) -> Any:
        dtype = atom.aval.dtype
        return kernel.constant(atom.val, dtype) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        results = _apply(kernel, equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _variables(kernel: Kernel, likes: Sequence[Any]) -> list[Value]:
    """Declare mutable variables. Their layouts are set once it is known what is assigned to them."""
    block = kernel.block()

    def declare(dtype: Any, _: Index) -> Term:
        return Term(block.declare(held_as(dtype)))

    return [Value(kernel, like.shape, like.dtype, functools.partial(declare, like.dtype)) for like in likes]


def _assign(kernel: Kernel, variables: Sequence[Value], values: Sequence[Value]) -> None:
    def assignments(variable: Value, value: Value) -> str:
        assert variable.layout is not None
        return "\n".join(f"{variable.at(index)} = {value.at(index)};" for index in owned(variable.layout))

    for variable, value in zip(variables, values, strict=True):
        kernel.effect(functools.partial(assignments, variable, value))


def _cond(kernel: Kernel, outs: Any, which: Value, *operands: Any, branches: Any, **_: Any) -> list[Value]:
    def opening(number: int) -> str:
        test = f"if ({which.at(())} == {number}) " if number < len(branches) - 1 else ""
        return f"else {test}{{" if number else f"{test}{{"

    variables, results = _variables(kernel, outs), []
    for number, branch in enumerate(branches):
        kernel.effect(functools.partial(opening, number))
        results.append(_run(kernel, branch, *operands))
        _assign(kernel, variables, results[-1])
        kernel.block("}")
    for variable, *values in zip(variables, *results, strict=True):
        variable.layout = kernel.layout_of(*values)
    return list(map(kernel.exchanged, variables))


def _loop(
    kernel: Kernel, start: Sequence[Value], goes_on: Callable[..., Value], step: Callable[..., list[Value]]
) -> list[Value]:
    variables = _variables(kernel, start)
    _assign(kernel, variables, start)
    top = kernel.block("#pragma unroll 1", "for (;;) {")

    def copy(variable: Value) -> Value:
        """A turn reads copies, since what it assigns to one variable may be another's old value."""
        kind = held_as(variable.dtype)
        return Value(
            kernel, variable.shape, variable.dtype, lambda index: top.let(kind, str(variable.at(index)))
        )

    copies = list(map(copy, variables))
    carried = list(map(kernel.exchanged, copies))
    condition = goes_on(*carried)
    kernel.effect(lambda: f"if (!{condition.at(())}) break;")
    results = step(*carried)
    for variable, own, result in zip(variables, copies, results, strict=True):
        variable.layout = own.layout = kernel.layout_of(result)
    _assign(kernel, variables, results)
    kernel.block("}")
    return list(map(kernel.exchanged, variables))


def _while(
    kernel: Kernel, outs: Any, *operands: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, **_: Any
) -> list[Value]:
    fixed = operands[: len(operands) - len(outs)]
    return _loop(
        kernel,
        operands[len(fixed) :],
        lambda *carried: _run(kernel, cond_jaxpr, *fixed[:cond_nconsts], *carried)[0],
        lambda *carried: _run(kernel, body_jaxpr, *fixed[cond_nconsts:], *carried),
    )


def _scan(
    kernel: Kernel, outs: Any, *operands: Any, jaxpr: Any, length: int, unroll: int, **_: Any
) -> list[Value]:
    """Translate the scan that `fori_loop` makes for a known length. It is unrolled whole or not at all."""
    if [x.shape for x in (*operands, *outs)] != [x.shape for x in (*jaxpr.in_avals, *jaxpr.out_avals)]:
        raise Unsupported("the primitive scan: it can carry values, but not scan over an array or stack one")
    fixed = operands[: len(operands) - len(outs)]
    carried = list(operands[len(fixed) :])
    if unroll in (0, length):  # 0 stands for all
        for _turn in range(length):
            carried = _run(kernel, jaxpr, *fixed, *carried)
        return carried
    zero, one, end = (kernel.constant(number, INT32) for number in (0, 1, length))

    def goes_on(turn: Value, *_: Value) -> Value:
        return elementwise.arithmetic("lt", kernel, jax.ShapeDtypeStruct((), np.bool_), turn, end)

    def step(turn: Value, *carried: Value) -> list[Value]:
        return [
            elementwise.arithmetic("add", kernel, turn, turn, one),
            *_run(kernel, jaxpr, *fixed, *carried),
        ]

    return _loop(kernel, [zero, *carried], goes_on, step)[1:]


_CONTROL: dict[str, Callable[..., list[Value]]] = {
    "jit": lambda kernel, outs, *operands, jaxpr, **_: _run(kernel, jaxpr, *operands),
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}
_RULES: dict[str, Callable[..., Any]] = {
    **elementwise.RULES,
    **memory.RULES,
    **collectives.RULES,
    **{name: functools.partial(_composite, function) for name, function in collectives.COMPOSITES.items()},
}


def _traced(call: Call, args: Sequence[Any]) -> Any:
    """The kernel's jaxpr, which takes a ref for each leaf of the operands and then of the result."""
    jaxpr = jax.make_jaxpr(call.in_pallas)(*args)
    while (equation := jaxpr.eqns[-1]).primitive.name != "pallas_call":
        jaxpr = equation.params["jaxpr"]
    return equation.params["jaxpr"]


def _check_limits(call: Call, args: Sequence[Any]) -> None:
    for leaf in jax.tree.leaves((args, call.out_shape), is_leaf=is_on_host):
        if (dtype := np.dtype(leaf.dtype)).name not in STORED_AS or dtype == np.bool_:
            raise Unsupported(f"an operand of {dtype.name}")
        if not 0 < math.prod(leaf.shape) < MAX_ELEMENTS:
            raise Unsupported(
                f"an operand of shape {leaf.shape}, which must have from 1 to 2**31 - 1 elements"
            )
    if len(call.grid) > len(_LONGEST_AXES) or any(np.greater(call.blocks, _LONGEST_AXES)):
        raise Unsupported(f"the grid {call.grid}, which is beyond CUDA's {_LONGEST_AXES}")
    if call.warps not in WARPS:
        raise Unsupported(f"{call.warps} warps, which is none of {WARPS}")


def _source(call: Call, args: Sequence[Any]) -> str:
    inputs, kernel = jax.tree.leaves(args), Kernel(call.warps, tensor_cores=call.tensor_cores)
    on_host = {i: x for i, x in enumerate(jax.tree.leaves(args, is_leaf=is_on_host)) if is_on_host(x)}
    refs = [
        Ref(f"ref{i}", leaf.shape, np.dtype(leaf.dtype), is_output=i >= len(inputs), is_on_host=i in on_host)
        for i, leaf in enumerate(inputs + jax.tree.leaves(call.out_shape))
    ]
    for i, array in on_host.items():
        refs[i].is_shared = array.is_shared
    outputs = [ref for ref in refs if ref.is_output]
    seen = [outputs[call.aliases[i]] if i in call.aliases else ref for i, ref in enumerate(refs)]
    scratch = [
        Ref(f"scratch{i}", x.shape, INT32, is_output=True, is_scratch=True)
        for i, x in enumerate(call.scratch)
    ]
    _run(kernel, _traced(call, args), *seen, *scratch)
    body = kernel.finish()
    if (size := 4 * (kernel.shared_words + sum(math.prod(ref.shape) for ref in scratch))) > _SHARED_BYTES:
        raise Unsupported(f"an exchange of {size} bytes between threads")

    def parameter(ref: Ref) -> str:
        """Inputs are constant, which lets Pascal cache them. An output is not `restrict`: barriers must order it."""
        kind = STORED_AS[ref.dtype.name]
        if ref.is_on_host:
            return f"{kind}* const* address_of_{ref.name}"
        return f"{kind}* {ref.name}" if ref.is_output else f"const {kind}* __restrict__ {ref.name}"

    resident = _REGISTERS // (call.registers * call.threads) if call.registers else 1
    head = [
        f"KERNEL({call.threads}, {resident}) {call.name}({', '.join(map(parameter, refs))}) {{",
        f"__shared__ __align__(16) unsigned shared[{kernel.shared_words}];",
        *(f"__shared__ __align__(16) unsigned {ref.name}[{math.prod(ref.shape)}];" for ref in scratch),
        "const unsigned thread = threadIdx.x;",
        *(f"auto* {ref.name} = *address_of_{ref.name};" for ref in refs if ref.is_on_host),
    ]
    return "\n".join([*head, *body, "}\n"])


@contextlib.contextmanager
def _naming(call: Call) -> Iterator[None]:
    try:
        yield
    except Unsupported as cause:
        raise Unsupported(f"in the kernel {call.name}, the CUDA back end cannot take {cause}") from None


def generalized(call: Call, args: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
    """What to translate for this launch, with only its operands' shapes.

    For `any_length` that is the longest launch. So stacks of any number of experts share a kernel, as do chunks of any
    number of rows.
    """

    def shape(x: Any) -> Any:
        if is_on_host(x):
            return dataclasses.replace(x, ref=jax.ShapeDtypeStruct(x.shape, x.dtype))
        rest = x.shape[1:]
        sizes = ((MAX_ELEMENTS - 1) // math.prod(rest), *rest) if call.any_length else x.shape
        return jax.ShapeDtypeStruct(sizes, x.dtype)

    with _naming(call):
        _check_limits(call, args)
    grid = (_LONGEST_AXES[0], *call.grid[1:]) if call.any_length else call.grid
    out_shape, shapes = jax.tree.map(shape, (call.out_shape, args), is_leaf=is_on_host)
    return call._replace(grid=grid, out_shape=out_shape), shapes


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector, which would take a third of a translation's time and find nothing to free."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def translate(call: Call, shapes: Sequence[Any]) -> str:
    """Return the CUDA C++ of a launch that `generalized` gave, as a function that follows `prelude.h`."""
    with _naming(call), _without_collections():
        return _source(call, shapes)
