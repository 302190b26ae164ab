"""A kernel in translation: its values, which are lazy, and the effects that ask for their elements.

A value is a function from an index to a term. Only stores, loops, reductions and dots choose a layout, and ask for the
elements that a thread owns in it. So nothing is computed that no effect needs, and nothing twice.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pallas_kernels.backend.indices import (
    THREAD,
    WARP,
    Index,
    Layout,
    join,
    log2,
    mask,
    neighbours,
    owned,
    put,
    split,
)
from pallas_kernels.backend.statements import Lines, Term, held_as, packed

Shape = tuple[int, ...]
INT32 = np.dtype(np.int32)
_DEEPEST = 32  # elements that wait for their operands on Python's stack
_WIDEST = 4  # words in one access


class _TooDeep(Exception):
    """Carries the element to compute first, from the bottom of the stack."""


@dataclasses.dataclass(eq=False)
class Value:
    kernel: "Kernel"
    shape: Shape
    dtype: Any
    element: Callable[[Index], Term]  # it may be called again, so it asks for operands before it writes
    layout: Layout | None = None  # in which it costs least, if there is any such
    plus: Callable[["Value"], "Value"] | None = None  # of a dot, which can start its sums from another value
    _known: dict[Index, Term] = dataclasses.field(default_factory=dict)

    def at(self, index: Index) -> Term:
        if index not in self._known:
            if self.kernel.depth == _DEEPEST:
                raise _TooDeep(lambda: self.at(index))
            self.kernel.depth += 1
            self._known[index] = self.element(index)
            self.kernel.depth -= 1
        return self._known[index]

    def broadcast_at(self, index: Index, shape: Shape) -> Term:
        if self.shape == shape:
            return self.at(index)
        axes = split(index, shape)[len(shape) - len(self.shape) :]
        return self.at(join([axis for axis, size in zip(axes, self.shape, strict=True) if size > 1]))

    def view(self, shape: Shape, source: Callable[[Index], Index], layout: Layout | None = None) -> "Value":
        """The same elements in other places."""
        return Value(self.kernel, shape, self.dtype, lambda index: self.at(source(index)), layout)


@dataclasses.dataclass(eq=False)
class Ref:
    name: str
    shape: Shape
    dtype: Any
    is_output: bool
    is_on_host: bool = False
    is_shared: bool = False  # with a thread of the host
    is_scratch: bool = False
    is_read: bool = False


def best_layout(values: Sequence[Value], shape: Shape) -> Layout | None:
    """Among the layouts of the values that have this size, return the one that gives each thread least to do."""
    size = math.prod(shape)
    layouts = [
        value.layout for value in values if value.layout is not None and math.prod(value.shape) == size
    ]
    return min(layouts, key=lambda layout: layout.count(None), default=None)


class Kernel:
    """A first pass over the jaxpr builds values and notes effects. `finish` then writes what the effects need."""

    def __init__(self, warps: int, *, tensor_cores: bool) -> None:
        self.threads = tuple(range(THREAD, THREAD + log2(WARP * warps)))
        self.tensor_cores = tensor_cores
        self.shared_words = 1
        self.depth = 0
        self._blocks: list[Lines] = []
        self._effects: list[Callable[[], object]] = []
        self._names = map("v{}".format, itertools.count())

    def block(self, *lines: str) -> Lines:
        self._blocks.append(Lines(self._names, *lines))
        return self._blocks[-1]

    def effect(self, text: Callable[[], str]) -> None:
        block = self.block()
        self._effects.append(lambda: block.lines.append(text()))

    def finish(self) -> list[str]:
        """The lines of the kernel's body. A long chain of operands is computed in pieces, from its far end."""
        waiting = self._effects[::-1]
        while waiting:
            self.depth = 0
            try:
                waiting[-1]()
            except _TooDeep as operand:
                waiting.append(operand.args[0])
            else:
                waiting.pop()
        return [line for block in self._blocks for line in block.lines]

    def constant(self, number: Any, dtype: Any) -> Value:
        scalar = np.asarray(number, dtype).reshape(())
        if dtype == np.float32:
            term = Term(f"__uint_as_float({scalar.view(np.uint32)}u)")
        else:
            term = Term.of(int(scalar.view(np.uint16) if dtype == np.float16 else scalar))
        return Value(self, (), dtype, lambda _: term)

    def layout_of(self, *values: Value) -> Layout:
        """Choose a layout for values of one shape. If none has its own, each thread gets a few neighbours.

        That is up to four, or eight where the last axis has as many for every thread.
        """
        shape = values[0].shape
        if (layout := best_layout(values, shape)) is not None:
            return layout
        bits, threads = log2(math.prod(shape)), len(self.threads)
        most = 3 if shape and log2(shape[-1]) - threads >= 3 else 2
        together = max(0, min(most, bits - threads))
        return ((None,) * together + self.threads + (None,) * bits)[:bits]

    def is_first(self, layout: Layout) -> str:
        """Return a C++ test that holds in just one of the threads that have the same elements."""
        return f"!(thread & {sum(mask(bit) for bit in self.threads if bit not in layout)}u)"

    def exchanged(self, value: Value) -> Value:
        """Make a value that exists only in its layout readable by any thread, through shared memory."""
        block, kind = self.block(), held_as(value.dtype)
        word = value.dtype if kind == "float" else INT32
        is_shared = False

        def words_at(run: list[Index]) -> str:
            return f"*(Words<{len(run)}>*)(shared + {block.number(run[0])})"

        def share(layout: Layout) -> None:
            indices = owned(layout)
            count = len(neighbours(indices[0], _WIDEST))
            runs = [indices[first : first + count] for first in range(0, len(indices), count)]
            writes = [f"{words_at(run)} = {packed(word, list(map(value.at, run)))};" for run in runs]
            block.lines += ["SYNC;", f"if ({self.is_first(layout)}) {{", *writes, "}", "SYNC;"]
            self.shared_words = max(self.shared_words, 2 ** len(layout))

        def element(index: Index) -> Term:
            nonlocal is_shared
            layout = value.layout  # a loop's variable gets it only after its first uses
            assert layout is not None
            if all(own in (None, bit) for own, bit in zip(layout, index, strict=True)):
                free = [place for place, own in enumerate(layout) if own is None]
                wanted = tuple(index[place] for place in free)
                return block.pick(kind, wanted, lambda bits: value.at(put(index, free, bits)))
            if not is_shared:
                share(layout)
                is_shared = True
            run = neighbours(index, _WIDEST)
            return block.unpack(word, block.let(f"Words<{len(run)}>", words_at(run)), run.index(index))

        return Value(self, value.shape, value.dtype, element, value.layout)
