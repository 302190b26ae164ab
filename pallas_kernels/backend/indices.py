"""Indices as bits, and the layouts that share a value's elements among a program's threads.

Every axis is a power of two, so an element's flat index is a tuple of bits, least significant first. Each is 0, 1, or
`THREAD + k` for bit k of the running thread's number. Reshapes, transposes and broadcasts then only move bits.

A layout is an index in which None stands for both 0 and 1: the elements that one thread holds. Threads that differ only
in bits which a layout does not name hold copies.
"""

import itertools
from collections.abc import Sequence
from typing import Any

Index = tuple[int, ...]
Layout = tuple[int | None, ...]

THREAD = 2
WARP = 32  # threads
WARPS = (1, 2, 4, 8)  # of a program. With more, a thread could not have 255 registers
LANES = tuple(range(THREAD, THREAD + 5))  # the bits that tell the threads of a warp apart


def log2(size: int) -> int:
    return size.bit_length() - 1


def mask(bit: int) -> int:
    """Return the mask that picks this bit out of the thread's number."""
    return 1 << (bit - THREAD)


def split(index: Index, shape: Sequence[int]) -> list[Index]:
    """Split a flat index into the bits of each axis."""
    edges = [0, *itertools.accumulate(map(log2, reversed(shape)))]
    return [index[low:high] for low, high in itertools.pairwise(edges)][::-1]


def join(axes: Sequence[Index]) -> Index:
    return sum(reversed(axes), ())


def owned(layout: Layout) -> list[Index]:
    """The indices that one thread holds, in rising order."""
    choices = ((0, 1) if bit is None else (bit,) for bit in reversed(layout))
    return [index[::-1] for index in itertools.product(*choices)]


def put(items: tuple[Any, ...], places: Sequence[int], new: Sequence[Any]) -> tuple[Any, ...]:
    changed = dict(zip(places, new, strict=True))
    return tuple(changed.get(place, item) for place, item in enumerate(items))


def constant_part(index: Index) -> int:
    """The number that the bits spell in thread 0."""
    return sum(1 << place for place, bit in enumerate(index) if bit == 1)


def neighbours(index: Index, most: int) -> list[Index]:
    """The aligned run of up to `most` elements that has this one, as far as one thread holds them all."""
    bits = len(list(itertools.takewhile(lambda bit: bit < THREAD, index[: log2(most)])))
    return owned((None,) * bits + index[bits:])
