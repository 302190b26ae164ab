"""Repacked copies of host weights: faster to multiply, and bit-equal to the originals.

The native kernels find a copy by the address of its original, so programs take no operand for it, and a
matrix may change form between any two products.
"""

import collections
import contextlib
import ctypes
import itertools
import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from strata_jax.base import jax_settings
from strata_jax.kernels.native import library, paging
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
    addresses: tuple[int, int]  # of the weight and the layout
    step: int  # rows that one step copies


class _Room(NamedTuple):
    """The pages of one unit's copy. Their mapping goes back to the system with its last room."""

    mapping: mmap.mmap
    start: int
    size: int
    address: int

    def give_back(self) -> None:
        with contextlib.suppress(AttributeError, OSError):  # or the system could fill a huge page up again
            self.mapping.madvise(mmap.MADV_NOHUGEPAGE, self.start, self.size)
        self.mapping.madvise(mmap.MADV_DONTNEED, self.start, self.size)


class _Pending(NamedTuple):
    unit: int
    room: _Room
    steps: int  # of its round, after which it is whole


class Round:
    """Copies that are being made, in steps of a millisecond or two. Products use each unit's once it is whole."""

    def __init__(
        self,
        instruction_set: int,
        steps: Int[np.ndarray, "steps fields"],  # `Step` in copies.cc
        pending: collections.deque[_Pending],
        publish: Callable[[int, _Room], None],
    ) -> None:
        self._set, self._steps, self._pending, self._publish = instruction_set, steps, pending, publish
        self._taken = 0

    @property
    def is_done(self) -> bool:
        return not self._pending

    def advance(
        self, pool: int, threads: int, *, most: int | None = None, stop: ctypes.c_bool | None = None
    ) -> None:
        """Take up to `most` steps on some of a pool's threads, until `stop` is set. It does not hold the GIL."""
        steps = self._steps[self._taken : self._pending[-1].steps][:most]
        flag = None if stop is None else ctypes.byref(stop)
        self._taken += library.core().strata_repack(self._set, steps.ctypes, len(steps), pool, threads, flag)
        while self._pending and self._pending[0].steps <= self._taken:
            unit, room, _ = self._pending.popleft()
            self._publish(unit, room)

    def shorten(self, steps: int) -> None:
        """Give up the units that would not be whole after so many more steps, but for the one under way."""
        while len(self._pending) > 1 and self._pending[-1].steps > self._taken + steps:
            self._pending.pop()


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
        self._first_line = self._table.ctypes.data
        self._units: list[tuple[list[_Stack], int]] = []
        self._memory: dict[int, _Room] = {}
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
        return _Stack(
            weight,
            layout,
            entry,
            copy_bytes=math.ceil(size / _CACHE_LINE) * _CACHE_LINE,
            addresses=(weight.data.ctypes.data, layout.ctypes.data),
            step=math.ceil(_STEP_BYTES / (weight.row_bytes * _ROW_STEP)) * _ROW_STEP,
        )

    @property
    def nbytes(self) -> int:
        return int(self.sizes[self.held].sum())

    def uses(self) -> Int[np.ndarray, " units"]:
        """Count how many products each unit has been in."""
        return self._table[self._counted, _IN_PLACE] + self._table[self._counted, _REPACKED]

    def products(self) -> tuple[int, int]:
        """Count the products that have read a matrix in place, and those that have read a copy."""
        return int(self._table[:, _IN_PLACE].sum()), int(self._table[:, _REPACKED].sum())

    def plan(self, units: Sequence[int]) -> Round:
        """Take memory for the copies of some units, and list the steps that make them."""
        rooms = _allocate(self.sizes[units].tolist())
        steps: list[tuple[int, ...]] = []
        pending: collections.deque[_Pending] = collections.deque()
        for unit, room in zip(units, rooms, strict=True):
            stacks, index = self._units[unit]
            for stack, start in _places(stacks, room):
                rows = range(0, stack.weight.shape[-2], stack.step)
                steps += [(*stack.addresses, index, row, row + stack.step, start) for row in rows]
            pending.append(_Pending(unit, room, len(steps)))
        return Round(self._set, np.array(steps, np.int64), pending, self._publish)

    def make(self, units: Sequence[int], threads: int = 1) -> None:
        """Copy some units now."""
        self.plan(units).advance(threads, threads)

    def _publish(self, unit: int, room: _Room) -> None:
        stacks, index = self._units[unit]
        self._memory[unit] = room
        self.held[unit] = True
        for stack, start in _places(stacks, room):
            self._core.strata_publish(self._entry(stack, index), start)

    def _entry(self, stack: _Stack, index: int) -> int:
        return self._first_line + (stack.first_entry + index) * self._table.strides[0]

    def drop(self, unit: int) -> None:
        stacks, index = self._units[unit]
        for stack in stacks:
            self._core.strata_withdraw(self._entry(stack, index))
        self.held[unit] = False
        self._memory.pop(unit).give_back()

    def close(self) -> None:
        self._release()
        self.held[:] = False


def _places(stacks: Sequence[_Stack], room: _Room) -> list[tuple[_Stack, int]]:
    """Pair each of a unit's matrices that has a faster form with the address of its copy."""
    starts = itertools.accumulate((stack.copy_bytes for stack in stacks), initial=room.address)
    return [(stack, start) for stack, start in zip(stacks, starts, strict=False) if stack.copy_bytes]


def _allocate(sizes: Sequence[int]) -> list[_Room]:
    """Allocate whole pages for each size, all in one mapping, so that small copies share huge pages."""
    sizes = [math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE for size in sizes]
    mapping, base = paging.huge_pages(sum(sizes))
    starts = itertools.accumulate(sizes, initial=0)
    return [_Room(mapping, start, size, base + start) for start, size in zip(starts, sizes, strict=False)]


def _release(table: np.ndarray, units: list[Any], memory: dict[int, _Room]) -> None:
    """Forget the copies. Until now the originals stayed mapped, so no other weights could take their addresses."""
    # In a forked child, a product that was under way at the fork holds the registry's lock for ever.
    if jax_settings.is_inherited():
        return
    library.core().strata_untrack(table.ctypes, len(table))
    units.clear()
    memory.clear()
