"""Weights as an operand of a kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.backend.indices import log2
from pallas_kernels.intrinsics import permute
from pallas_kernels.quant import layouts
from pallas_kernels.quant.decoders import QUADS, RUN, Group, Index, each_byte
from pallas_kernels.quant.formats import Format


def static(**options: Any) -> Any:
    """A field that is part of the kernel, not of its operands."""
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """Matrices of one shape and type. Inside a kernel its arrays are refs, and `tile` reads them."""

    data: Any  # flat: words in planes, or items of `format.word` in GGUF order
    grid: Any
    format: Format = static()
    height: int = static()
    width: int = static()
    in_planes: bool = static()

    @classmethod
    def of(cls, format: Format, data: Array, height: int, width: int, *, in_planes: bool) -> Self:
        grid = format.codebook if format.has_grid else None
        return cls(data.reshape(-1), grid, format, height, width, in_planes)

    @property
    def unit(self) -> int:
        """The weights of a row that a thread decodes at a time: whole runs and groups, or one word of floats."""
        return 4 // self.format.block_bytes if self.format.is_float else max(RUN, self.format.group)

    @property
    def units(self) -> int:
        return self.width // self.unit

    def tile(self, matrix: Index, row: Array) -> "Tile":
        return Tile(self, matrix, row)


def kernel_name(kind: str, stacks: Sequence[Stack]) -> str:
    return "_".join([kind, *(stack.format.name.lower() for stack in stacks)])


@dataclasses.dataclass(frozen=True)
class Tile:
    """Some rows of one matrix. Indices broadcast against `row`."""

    stack: Stack
    matrix: Index
    row: Array

    def _loader(self) -> layouts.Load:
        """Return a loader of the rows' words. Rows past the matrix repeat others, and the caller drops them."""
        format, height, width = self.stack.format, self.stack.height, self.stack.width
        if self.stack.in_planes:
            panels, items, panel = layouts.planes_shape(format, height, width)
        else:
            panels, items, panel = height, format.row_bytes(width) // format.word.itemsize, 1
        own = self.matrix * panels + jnp.minimum(self.row >> log2(panel), panels - 1)
        start = own * (items * panel) + (self.row & (panel - 1))
        return lambda index: self.stack.data[start + index * panel]

    def _levels(self, word: Array, high: Index) -> Array:
        """Look nibbles up in a codebook of sixteen levels: four constant words, from which `permute` picks bytes."""
        a, b, c, d = self.stack.format.codebook.astype(np.int8).view(np.int32).tolist()
        within = word & each_byte(0x77)  # each nibble's place among eight levels
        which = ((word >> 1) & each_byte(0x44)) | 0x32103210  # its top bit: the lower eight, or the upper
        first, second = (
            permute(permute(a, b, within >> shift), permute(c, d, within >> shift), which >> shift)
            for shift in (0, 16)
        )
        return permute(first, second, 0x6420 + 0x1111 * high)  # the even bytes, or the odd

    def groups(self, run: Array) -> list[tuple[range, Group]]:
        """Decode the groups of a run that share a scale. Each comes with the numbers of its quads."""
        stack, size = self.stack, min(self.stack.format.group // 4, QUADS)
        read = (
            functools.partial(layouts.planes_group, width=stack.width)
            if stack.in_planes
            else layouts.gguf_group
        )
        load, codebook = self._loader(), layouts.Codebook(lambda index: stack.grid[index], self._levels)
        return [
            (range(first, first + size), read(stack.format, load, codebook, run, first // size))
            for first in range(0, QUADS, size)
        ]

    def runs(self, unit: Array) -> list[Array]:
        """List the runs of a unit. A float type's word stands for itself."""
        count = max(1, self.stack.unit // RUN)
        return [unit * count + i for i in range(count)]

    def groups_of_unit(self, unit: Array) -> list[list[tuple[Array, range, Group]]]:
        """Decode a unit. Each of its groups comes as its part of each run: the run, and what `groups` gives."""
        parts = [(run, *each) for run in self.runs(unit) for each in self.groups(run)]
        return [parts] if self.stack.unit > RUN else [[part] for part in parts]

    def _word(self, index: Array) -> Array:
        format, load = self.stack.format, self._loader()
        return (
            load(index)
            if self.stack.in_planes
            else layouts.gguf_word(format, load, index * (4 // format.word.itemsize))
        )

    def floats(self, run: Array, masked: Callable[[Array], Array] = lambda x: x) -> list[Array]:
        """The weights of a run or a word, in order. `masked` may make them zero, and gets as few values as will do."""
        if self.stack.format.is_float:
            return self.stack.format.decode(masked(self._word(run)))
        return [
            masked(weight) for quads, group in self.groups(run) for j in quads for weight in group.floats(j)
        ]

    def weight(self, word: Array, place: Array) -> Array:
        """One of the weights in a float type's word."""
        format = self.stack.format
        if format.name == "BF16":  # one instruction, in place of two shifts
            return lax.bitcast_convert_type(
                permute(self._word(word), 0, 0x1044 + 0x2200 * place), jnp.float32
            )
        return format.decode(self._word(word) >> place * (8 * format.block_bytes))[0]
