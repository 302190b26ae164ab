"""Repacked copies of host weights: faster to multiply, and bit-equal to the originals.

The native kernels find a copy by the address of its original, so programs take no operand for it, and a
matrix may change form between any two products.
"""

import contextlib
import functools
import itertools
import math
import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from strata_jax.base import jax_settings
from strata_jax.kernels.native import library
from strata_jax.kernels.native.kernels import MatrixLayout
from strata_jax.kernels.quantized import QuantizedArray

# The table has a line for each matrix, `Tracked` in copies.h: its copy's address, and two counts of products.
_COLUMNS = 3
_IN_PLACE, _REPACKED = 1, 2
_ROW_STEP = 32  # `kRowStep` in kernels.h
_STEP_BYTES = 1 << 20  # of the original, in one step of a copy
_CACHE_LINE = 64


class _Stack(NamedTuple):
    weight: QuantizedArray
    layout: np.ndarray
    first_entry: int
    copy_bytes: int  # of one matrix


class Copies:
    """The repacked copies of some weights. One thread at a time changes them.

    A unit is copied whole: a dense matrix, or the three of an expert. Each group has one dense matrix, or stacks of
    equal length. Units are numbered group by group.
    """

    def __init__(self, instruction_set: str, groups: Sequence[Sequence[QuantizedArray]]) -> None:
        self._set, self._core = library.prepare(instruction_set), library.core()
        counts = [math.prod(group[0].shape[:-2]) for group in groups]
        matrices = sum(len(group) * count for group, count in zip(groups, counts, strict=True))
        self._table = np.zeros((matrices, _COLUMNS), np.int64)
        self._units: list[tuple[list[_Stack], int]] = []
        self._memory: dict[int, np.ndarray] = {}
        self._release = weakref.finalize(self, _release, self._table, self._units, self._memory)
        self._release.atexit = False  # a thread may still be making a copy
        entry = 0
        for group, count in zip(groups, counts, strict=True):
            stacks = [self._track(weight, entry + i * count) for i, weight in enumerate(group)]
            self._units += [(stacks, index) for index in range(count)]
            entry += len(group) * count
        counted = (
            max(stacks, key=lambda stack: stack.copy_bytes).first_entry + i for stacks, i in self._units
        )
        self._counted = np.fromiter(counted, int)  # an entry of each unit that is not of a float type
        self.sizes = np.array([sum(stack.copy_bytes for stack in stacks) for stacks, _ in self._units], int)
        self.has_grid = np.repeat([any(w.format.has_grid for w in group) for group in groups], counts)
        self.held = np.zeros(len(self._units), bool)

    def _track(self, weight: QuantizedArray, entry: int) -> _Stack:
        layout = np.array(MatrixLayout.on_host(weight), np.int64)
        size = self._core.strata_repacked_bytes(self._set, weight.format.type_id, *weight.shape[-2:])
        if size:
            self._core.strata_track(self._set, weight.data.ctypes, layout.ctypes, self._table[entry].ctypes)
        return _Stack(weight, layout, entry, copy_bytes=math.ceil(size / _CACHE_LINE) * _CACHE_LINE)

    @property
    def nbytes(self) -> int:
        return int(self.sizes[self.held].sum())

    def uses(self) -> Int[np.ndarray, " units"]:
        """Count how many products each unit has been in."""
        return self._table[self._counted, _IN_PLACE] + self._table[self._counted, _REPACKED]

    def products(self) -> tuple[int, int]:
        """Count the products that have read a matrix in place, and those that have read a copy."""
        return int(self._table[:, _IN_PLACE].sum()), int(self._table[:, _REPACKED].sum())

    def make(self, unit: int) -> Iterator[Callable[[], None]]:
        """Yield steps of a few milliseconds, each to be called. Once they run out, products use the unit's copy."""
        stacks, index = self._units[unit]
        memory = _allocate(self.sizes[unit])
        starts = itertools.accumulate((stack.copy_bytes for stack in stacks), initial=memory.ctypes.data)
        copies = [(stack, start) for stack, start in zip(stacks, starts, strict=False) if stack.copy_bytes]
        for stack, start in copies:
            weight = stack.weight
            matrix = self._set, weight.data.ctypes, stack.layout.ctypes, index
            step = math.ceil(_STEP_BYTES / (weight.row_bytes * _ROW_STEP)) * _ROW_STEP
            for row in range(0, weight.shape[-2], step):
                yield functools.partial(self._core.strata_repack, *matrix, row, row + step, start)
        self._memory[unit] = memory
        self.held[unit] = True
        for stack, start in copies:
            self._core.strata_publish(self._table[stack.first_entry + index].ctypes, start)

    def drop(self, unit: int) -> None:
        stacks, index = self._units[unit]
        for stack in stacks:
            self._core.strata_withdraw(self._table[stack.first_entry + index].ctypes)
        self.held[unit] = False
        del self._memory[unit]

    def close(self) -> None:
        self._release()
        self.held[:] = False


def _allocate(size: int) -> np.ndarray:
    """Allocate in a mapping of its own, which goes back to the system when it is dropped."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)  # in a virtual machine, small ones cost a third of the speed
    return np.frombuffer(memory, np.uint8)


def _release(table: np.ndarray, units: list[Any], memory: dict[int, np.ndarray]) -> None:
    """Forget the copies. Until now the originals stayed mapped, so no other weights could take their addresses."""
    # In a forked child, a product that was under way at the fork holds the registry's lock for ever.
    if jax_settings.is_inherited():
        return
    library.core().strata_untrack(table.ctypes, len(table))
    units.clear()
    memory.clear()
