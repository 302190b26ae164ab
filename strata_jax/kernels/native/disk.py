"""The native kernels' way to experts that may not be in RAM: `DiskTier` in disk_tier.h.

The kernels find a layer by the address of its experts, so programs take no operand for any of this.
"""

import contextlib
import ctypes
import fcntl
import math
import mmap
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import psutil
from jaxtyping import Float, Int

from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.kernels.experts import Routing
from strata_jax.kernels.native import library, paging
from strata_jax.kernels.native.kernels import address_of_floats, address_table, host_layouts
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.reference.linear import GLU

_BLOCK = 4096  # `kBlock` in disk_tier.h
_FAILURE_BYTES = 8192
_WIPE_ON_FORK = 18  # Linux's advice, which Python does not name
_ANY_NUMBER = 1 << 30


class Counts(NamedTuple):
    """What a tier has done so far. A layer's use of an expert, for any number of rows, is one hit or miss."""

    hits: int = 0
    misses: int = 0
    bytes: int = 0
    wasted_bytes: int = 0  # of wrong guesses in windows
    wait_ns: int = 0
    evictions: int = 0
    rereads: int = 0
    failures: int = 0


class Source(Protocol):
    """A mapped file."""

    path: Path
    addresses: range

    def open(self) -> int: ...


class Layer(NamedTuple):
    stack: GLU
    routing: Routing
    follows: bool  # the layer that is listed before it, whose input then serves for a guess
    slot_bytes: int  # layers of one size share a pool. With 0, the experts never leave their place


def slot_bytes(stack: GLU) -> int:
    """Size a slot for one of a stack's experts. Reads take whole blocks, and a matrix may begin anywhere in one."""
    return sum((math.ceil(matrix.nbytes / matrix.shape[0] / _BLOCK) + 1) * _BLOCK for matrix in stack)


def _bypass_page_cache(descriptor: int) -> None:
    """Reads then take next to no CPU time, and push nothing else out of RAM. Not every file system can."""
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        return
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        os.preadv(descriptor, [mmap.mmap(-1, _BLOCK)], _BLOCK)  # some refuse only now
    except OSError:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)


class Pool:
    """Slots of one size, which take their memory as they are first filled. One thread at a time resizes it.

    While it has none, as at first, its layers' experts are used where they are mapped.
    """

    def __init__(self, tier: int, size: int, experts: int) -> None:
        self.slot_bytes, self.limit = size, 0
        # The system refuses one mapping that is larger than its RAM, though it would be mostly empty.
        self.most = max(1, min(experts, psutil.virtual_memory().total // size)) if size else 0
        self._tier, self.handle = tier, library.core().strata_add_pool(tier, size)
        self._memory: mmap.mmap | None = None
        self._address = self._ahead = 0
        self._set_limit(0)

    def _allocate(self) -> None:
        self._memory, self._address = paging.huge_pages(self.slot_bytes * self.most)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._memory.madvise(_WIPE_ON_FORK)  # a fork must not copy a page that the disk is writing

    def _set_limit(self, limit: int) -> None:
        ahead = self._ahead if limit else _ANY_NUMBER
        library.core().strata_resize_pool(self._tier, self.handle, self._address, limit, ahead)

    @property
    def nbytes(self) -> int:
        """The RAM that it has."""
        return int(library.core().strata_pool_bytes(self._tier, self.handle))

    def resize(self, limit: int, ahead: int) -> None:
        """Use so many slots, of which `ahead` may be read before their use. The rest go back to the system."""
        if limit and not self._memory:
            self._allocate()
        self._ahead = ahead
        self._set_limit(limit)
        end = math.ceil(limit * self.slot_bytes / mmap.PAGESIZE) * mmap.PAGESIZE
        if limit < self.limit and self._memory and end < len(self._memory):
            self._memory.madvise(mmap.MADV_DONTNEED, end)
        self.limit = limit

    def forget(self) -> None:
        """Evict every expert. The memory stays, so that the next reads cost what they usually do."""
        self._set_limit(0)
        self._set_limit(self.limit)


def _close(tier: int, descriptors: Sequence[int], _: Any) -> None:
    """It is given all that the readers use, which must outlive them."""
    if not jax_settings.is_inherited():
        library.core().strata_close_tier(tier)
    for descriptor in descriptors:
        os.close(descriptor)


class DiskTier:
    """Some layers' experts, numbered layer by layer. Only `counts` and `uses` outlast `close`."""

    def __init__(
        self, layers: Sequence[Layer], sources: Sequence[Source], uses: Int[np.ndarray, "layers E"]
    ) -> None:
        """The kernels add to `uses` the rows that choose each expert."""
        self._core, self._counts = library.core(), np.zeros(len(Counts._fields), np.int64)
        self._handle = handle = self._core.strata_open_tier(self._counts.ctypes)
        pools = {
            size: Pool(
                handle, size, sum(layer.stack.gate.shape[0] for layer in layers if layer.slot_bytes == size)
            )
            for size in dict.fromkeys(layer.slot_bytes for layer in layers)
        }
        self.pools = [pool for size, pool in pools.items() if size]
        self._descriptors: list[int] = []
        self.close = weakref.finalize(
            self, _close, handle, self._descriptors, (layers, uses, self._counts, pools)
        )
        self.close.atexit = False  # a product may be running
        self._sources = [
            (
                own,
                self._core.strata_add_source(
                    handle, own.addresses.start, len(own.addresses), os.fsencode(own.path)
                ),
            )
            for own in sources
        ]
        for layer, own_uses in zip(layers, uses, strict=True):
            pool = pools[layer.slot_bytes].handle
            weight, bias, balance, used = layer.routing
            weights = [matrix.as_blocks() for matrix in (*layer.stack, weight)]
            addresses = np.array(
                [*(each.data.ctypes.data for each in weights), *map(address_of_floats, (bias, balance))],
                np.uintp,
            )
            tables = host_layouts(weights), addresses, own_uses
            self._core.strata_add_layer(
                handle, pool, *(table.ctypes for table in tables), used, layer.follows
            )

    def open_sources(self) -> None:
        """Call it before a pool gets slots. A checkpoint has too many files to keep them open for nothing."""
        for source, handle in self._sources[len(self._descriptors) :]:
            self._descriptors.append(source.open())
            _bypass_page_cache(self._descriptors[-1])
            self._core.strata_open_source(handle, self._descriptors[-1])

    @property
    def counts(self) -> Counts:
        return Counts(*self._counts.tolist())

    def steer(self, *, is_active: bool, depth: int) -> None:
        """Say whether products look for absent experts, and how many of a row's in the next layer are guessed."""
        self._core.strata_steer_tier(self._handle, is_active, depth)

    def rank(self, worth: Float[np.ndarray, " experts"], of_a_use: float) -> None:
        """Say what each expert is worth. The least is evicted first, and one below zero is never guessed."""
        self._core.strata_rank_experts(self._handle, worth.astype(np.float32).ctypes, of_a_use)

    def fill(self, experts: Int[np.ndarray, " n"]) -> None:
        """Have these read while the disk is idle, in place of clearly colder ones. It replaces any earlier list."""
        self._core.strata_fill_slots(self._handle, experts.astype(np.int64).ctypes, len(experts))

    def take(self, stack: GLU, expert: int) -> GLU:
        """Do what `stack.take` does, but read the expert as a product would."""
        taken, weights = stack.take(expert), [matrix.as_blocks() for matrix in stack]
        copies: Mapping[str, QuantizedArray] = {
            name: weight.replace(data=np.empty_like(weight.data[expert]))
            for name, weight in zip(("gate", "up", "down"), weights, strict=True)
        }
        given, out = address_table(weights), address_table(list(copies.values()))
        if not self._core.strata_copy_expert(host_layouts(weights).ctypes, given.ctypes, expert, out.ctypes):
            raise self.last_failure()
        return taken.replace(**copies)

    def last_failure(self) -> StrataError:
        """Say why an expert could not be read. A product raises JAX's error then, or on a card gives NaNs."""
        text = ctypes.create_string_buffer(_FAILURE_BYTES)
        self._core.strata_last_failure(self._handle, text, len(text) - 1)
        return StrataError(os.fsdecode(text.value))
