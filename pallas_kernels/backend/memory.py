"""Loads and stores. Neighbouring elements of one thread move together, up to 16 bytes at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_kernels.backend import Unsupported
from pallas_kernels.backend.indices import Index, join, neighbours, owned, split
from pallas_kernels.backend.statements import STORED_AS, Term, held_as, packed
from pallas_kernels.backend.values import Kernel, Ref, Shape, Value

_WIDEST = 16  # bytes
_WORD = 4


class _Access:
    """Where in a ref each element of a value lies, by NumPy's rules."""

    def __init__(self, kernel: Kernel, ref: Ref, shape: Shape, tree: Any, leaves: Sequence[Value]) -> None:
        indexers = jax.tree.unflatten(tree, leaves)
        if len(indexers) > 1 or not all(hasattr(indexer, "indices") for indexer in indexers):
            raise Unsupported("it takes one index into a ref, not a view of a view")
        self.block, self._ref, self._shape = kernel.block(), ref, shape
        self._indices = indexers[0].indices if indexers else [pl.ds(0, size) for size in shape]
        # The axes that index arrays give stand in their place if they are adjacent, and otherwise first.
        arrays = [axis for axis, each in enumerate(self._indices) if not isinstance(each, pl.Slice)]
        first = arrays[0] if arrays and arrays[-1] - arrays[0] < len(arrays) else 0
        self._gathered = slice(first, first + len(shape) - (len(ref.shape) - len(arrays)))
        self.coordinates = functools.cache(self._coordinates)
        self.address = functools.cache(self._address)

    def _coordinates(self, index: Index) -> list[Term]:
        axes, gathered = split(index, self._shape), self._gathered
        sliced = iter(axes[: gathered.start] + axes[gathered.stop :])

        def coordinate(each: Any) -> Term:
            if isinstance(each, pl.Slice):
                steps = self.block.times(self.block.number(next(sliced)), each.stride)
                return self.block.add(coordinate(each.start), steps)
            if isinstance(each, Value):
                return each.broadcast_at(join(axes[gathered]), self._shape[gathered])
            return Term.of(int(each))

        terms = zip(map(coordinate, self._indices), self._ref.shape, strict=True)
        return [term.plus(size) if term.is_constant and term.offset < 0 else term for term, size in terms]

    def _address(self, index: Index) -> Term:
        total = Term.of(0)
        for axis, coordinate in enumerate(self.coordinates(index)):
            total = self.block.add(
                total, self.block.times(coordinate, math.prod(self._ref.shape[axis + 1 :]))
            )
        return total

    def run(self, index: Index, fits: Callable[[list[Index]], bool] = lambda _: True) -> list[Index]:
        """The most elements round this one that one access of whole, aligned words can move."""
        size = self._ref.dtype.itemsize
        run = neighbours(index, min(_WIDEST // size, self.address(index).align))
        while len(run) > 1 and len(run) * size >= _WORD:
            first = self.address(run[0])
            adjacent = all(self.address(each) == first.plus(i) for i, each in enumerate(run))
            if adjacent and first.is_multiple(len(run)) and fits(run):
                return run
            run = neighbours(index, len(run) // 2)
        return [index]

    def kind(self, run: list[Index]) -> str:
        dtype = self._ref.dtype
        return STORED_AS[dtype.name] if len(run) == 1 else f"Words<{len(run) * dtype.itemsize // _WORD}>"

    def target(self, run: list[Index], qualifier: str = "") -> str:
        """The constant part goes into the instruction. A negative one could leave a rest too large for an int."""
        address = self.address(run[0])
        rest, offset = (address.base, address.offset) if address.offset >= 0 else (str(address), 0)
        cast = "(int)" if address.is_constant else "opaque"
        macro = "APART" if self._ref.is_on_host or self._ref.is_scratch else "AT"
        return f"{macro}({qualifier}{self.kind(run)}, {self._ref.name}, {cast}({rest}), {offset})"


def _get(kernel: Kernel, out: Any, ref: Ref, *leaves: Value, tree: Any) -> Value:
    access = _Access(kernel, ref, out.shape, tree, leaves)
    ref.is_read = True

    def from_host(index: Index) -> Term:
        load = access.target([index], "volatile ")
        if index:
            return access.block.let("unsigned", load)
        # One thread asks, so that all see the same value and the bus is spared.
        access.block.lines += ["SYNC;", f"if (!thread) shared[0] = {load}, FENCE;", "SYNC;"]
        return access.block.let("unsigned", "shared[0]")

    def element(index: Index) -> Term:
        run = access.run(index)
        if len(run) == 1:
            return access.block.let(held_as(ref.dtype), access.target(run))
        words = access.block.let(access.kind(run), access.target(run))
        return access.block.unpack(ref.dtype, words, run.index(index))

    return Value(kernel, out.shape, ref.dtype, from_host if ref.is_shared else element)


def _no_old_value(_: Index) -> Term:
    raise Unsupported("the primitive swap: its result is used; read the ref first")


def _swap(kernel: Kernel, out: Any, ref: Ref, x: Value, *leaves: Value, tree: Any) -> Value:
    """An element past the end of an axis is dropped. For an index array the interpreter agrees, so that is a mask."""
    if not (ref.is_output or ref.is_on_host):
        raise Unsupported("it writes to an input")
    access, layout = _Access(kernel, ref, x.shape, tree, leaves), kernel.layout_of(x)

    def is_in_or_out_together(run: list[Index]) -> bool:
        *outer, last = access.coordinates(run[0])
        in_line = all(access.coordinates(each)[:-1] == outer for each in run)
        return in_line and last.is_multiple(len(run)) and ref.shape[-1] % len(run) == 0

    def write(run: list[Index]) -> str:
        bounds = [f"{at} < {size}u" for at, size in zip(access.coordinates(run[0]), ref.shape, strict=True)]
        terms = list(map(x.at, run))
        value = terms[0] if len(run) == 1 else packed(ref.dtype, terms)
        return f"if ({' && '.join([kernel.is_first(layout), *bounds])}) {access.target(run)} = {value};"

    def writes() -> str:
        runs = dict.fromkeys(tuple(access.run(index, is_in_or_out_together)) for index in owned(layout))
        # The barriers keep a program's accesses in order, whichever threads make them.
        return "\n".join(["SYNC;", *(write(list(run)) for run in runs), "SYNC;" if ref.is_read else ""])

    def signal() -> str:
        store = f"{access.target([()], 'volatile ')} = {x.at(())}"
        return f"FENCE;\nSYNC;\nif (!thread) FENCE, {store}, FENCE;"

    kernel.effect(signal if ref.is_shared and not x.shape else writes)
    return Value(kernel, x.shape, x.dtype, _no_old_value)


RULES: dict[str, Callable[..., Any]] = {"get": _get, "swap": _swap}
