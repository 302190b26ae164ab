"""Which of the CPU's experts are in RAM, and how much of it they get. None of this can change a bit.

Experts that fit stay in the mapped file. The others are read into slots of our own: the page cache would let a prompt
flush the hot ones and the dense weights, and filling it takes ten times the CPU time of a direct read.
"""

import contextlib
import dataclasses
import itertools
import math
import resource
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.lib.array_utils import byte_bounds

from strata_jax.base import machine
from strata_jax.base.errors import StrataError
from strata_jax.kernels.native import disk, paging
from strata_jax.kernels.reference.linear import GLU
from strata_jax.residency.host import HostLayer, HostWeights, Usage
from strata_jax.weights.model_file import MappedFile

# What is left to the program's own pages, to compiles and to KV that grows between two looks: a size, and a share.
_RESERVE, _RESERVED_SHARE = 128 << 20, 0.05
_PERIOD_S = 0.25  # between two looks at the free memory, while slots have it
_MAPPED_PERIOD_S = 2.0  # the system takes the page cache back by itself
_CLEAR_FIT = 1.1  # times the experts' bytes, from which slots give way to the mapped file again
_SLACK = 0.02  # of the slots. They change by no less, since each cut loses experts
_LEAST_ROWS = 2  # a pool always holds a layer's experts for so many rows
_AHEAD_SHARE = 0.25  # of a pool, that a prompt may read before its use. The hottest are in the rest
# Steps with no read, after which mapped experts are taken to be present; and from then on, between looks for faults.
_QUIET_STEPS = 8
_PROBES = 32  # mapped experts that stand for all, in a look for absent pages
_MOST_WASTE = 0.08  # of the bytes read, on wrong guesses
_WASTE_KEPT = 0.8  # of that record, at each step


def spare_memory(own: int = 0) -> int:
    """Return the RAM that weights may take, if they have `own` bytes of it already, outside the page cache."""
    return int((1 - _RESERVED_SHARE) * (machine.available_memory() + own)) - _RESERVE


def _files_of(stack: GLU, mapped: Sequence[MappedFile]) -> list[MappedFile]:
    """List the files that hold a stack. There are none if any of it is elsewhere, as a changed weight is."""
    found = []
    for start, end in (byte_bounds(matrix.as_blocks().data) for matrix in stack):
        own = [file for file in mapped if file.addresses.start < end and start < file.addresses.stop]
        if not own:
            return []
        found += own
    return found


def _open_tier(layers: Sequence[HostLayer], usage: Usage, mapped: Sequence[MappedFile]) -> disk.DiskTier:
    files = [_files_of(layer.stack, mapped) for layer in layers]
    described = []
    for layer, before, own in zip(layers, [None, *layers], files, strict=False):
        follows = bool(before and before.number + 1 == layer.number and not layer.is_drafter)
        size = disk.slot_bytes(layer.stack) if own else 0
        described.append(disk.Layer(layer.stack, layer.routing, follows, size))
    sources = list(dict.fromkeys(file for own in files for file in own))
    return disk.DiskTier(described, sources, usage.uses)


class GuessDepth:
    """How many of a row's experts in the next layer are read on a guess: as many as waste little of the disk's time."""

    def __init__(self, used: int) -> None:
        self.depth, self._used = 1, used
        self._read = self._wasted = 0.0

    def observe(self, read: int, wasted: int) -> None:
        """Take the bytes of a window."""
        self._read, self._wasted = _WASTE_KEPT * self._read + read, _WASTE_KEPT * self._wasted + wasted
        if self._wasted > _MOST_WASTE * self._read:
            self.depth = max(self.depth - 1, 0)
        elif read and wasted <= _MOST_WASTE / 2 * read:
            self.depth = min(self.depth + 1, self._used)


def _probes(layers: Sequence[HostLayer]) -> Int[np.ndarray, " n"]:
    """List the addresses of a few bytes that are spread over the CPU's experts."""
    downs = [(layer.stack.down.as_blocks().data, np.flatnonzero(layer.on_cpu)) for layer in layers]
    every = np.concatenate(
        [x.ctypes.data + x.strides[0] * experts + x[0].nbytes // 2 for x, experts in downs]
    )
    return every[:: math.ceil(len(every) / _PROBES) or 1].copy()


class Copied(NamedTuple):
    """What repacked copies mean for the slots' memory, in bytes."""

    dense: int = 0  # of the weights that have one, and so need not be in RAM themselves
    experts: int = 0  # of the copies, which are given up before any expert goes to the disk


@dataclasses.dataclass
class Wait:
    """For how long products have waited for the disk during a step, once that has ended. Other stages' count too."""

    seconds: float = 0.0


NO_READS = contextlib.nullcontext(Wait())


class ExpertRam:
    """Steers the reading of the host layers' experts. Each stage's thread runs its programs within `step`."""

    def __init__(
        self,
        weights: HostWeights,
        usage: Usage,
        asked: int | str,
        mapped: Sequence[MappedFile],
        pinned_bytes: int,
    ) -> None:
        """`pinned_bytes` of the free RAM are about to be taken."""
        layers = weights.layers
        self.usage, self._tier = usage, _open_tier(layers, usage, mapped)
        self.copied: Callable[[], Copied] = Copied
        self._most, self._used = asked if isinstance(asked, int) else math.inf, layers[0].routing.used
        self._stays_mapped = asked == "all"
        self._expert_bytes, self._others_bytes = (
            weights.expert_bytes,
            weights.dense_bytes + weights.scratch_bytes,
        )
        # Each pool's experts, by their numbers, and how many of those the CPU has.
        sizes = np.repeat([disk.slot_bytes(own.stack) for own in layers], [len(own.on_cpu) for own in layers])
        self._members = {pool: np.flatnonzero(sizes == pool.slot_bytes) for pool in self._tier.pools}
        self._wanted = {pool: int(usage.on_cpu[own].sum()) for pool, own in self._members.items()}
        self._probes_tell = all(file.tells_absent_pages for file in mapped)
        self._probes, self._guesses = _probes(layers), GuessDepth(self._used)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._seen, self._faults, self._quiet = disk.Counts(), _page_faults(), _QUIET_STEPS
        self._was_prefill = self.is_active = False
        self._steps = itertools.count()
        self._thread = threading.Thread(target=self._keep_fitting, name="strata-expert-ram", daemon=True)
        self._fit(pinned_bytes)

    @property
    def limit_bytes(self) -> int:
        """The RAM that the slots may take now."""
        return sum(pool.limit * pool.slot_bytes for pool in self._wanted)

    @property
    def has_slots(self) -> bool:
        return self.limit_bytes > 0

    @property
    def counts(self) -> disk.Counts:
        return self._tier.counts

    @property
    def left_for_copies(self) -> float:
        """What `expert_ram` leaves for repacked copies. An absent expert costs far more than a copy gains."""
        return 0 if self.has_slots else self._most - self._expert_bytes

    def room(self) -> int:
        """Return the RAM that the machine has for the experts."""
        return (
            spare_memory(sum(pool.nbytes for pool in self._wanted)) - self._others_bytes + self.copied().dense
        )

    def fill(self) -> None:
        """Have the hottest experts read while the disk is idle, as far as there is room."""
        worth = self._rank()
        is_wanted = worth >= 0
        for pool, members in self._members.items():
            if pool.limit:
                is_wanted[members[np.argsort(-worth[members], kind="stable")[pool.limit :]]] = False
        hottest = np.argsort(-worth, kind="stable")
        self._tier.fill(hottest[is_wanted[hottest]])

    def follow_memory(self) -> None:
        """From now on, go by what RAM the machine can spare."""
        if not self._stays_mapped:
            self._thread.start()

    def _keep_fitting(self) -> None:
        while not self._closed.wait(_PERIOD_S if self.has_slots else _MAPPED_PERIOD_S):
            with contextlib.suppress(OSError, StrataError):  # with no slots after all, the mapped file serves
                if self._fit():
                    self.fill()  # a cut takes hot experts too

    def _all_fit(self, room: int) -> bool:
        if self._stays_mapped or self._most < self._expert_bytes:
            return self._stays_mapped
        if self.has_slots:
            return room >= _CLEAR_FIT * self._expert_bytes
        # Not all that is in RAM counts as free: a file in tmpfs or locked, or on macOS one that is in use.
        is_present = self._probes_tell and not paging.is_any_absent(self._probes)
        return is_present or room + self.copied().experts >= self._expert_bytes

    def _fit(self, taken: int = 0) -> bool:
        """Give each pool the same share of its experts, or no slots if all fit. Returns whether slots have changed."""
        room, now = self.room() - taken, self.limit_bytes
        if self._all_fit(room):
            for pool in self._wanted:
                pool.resize(0, ahead=0)
            return now > 0
        size = min(self._most, room * (1 - _SLACK))
        if 0 < now <= room and size <= now * (1 + _SLACK):
            return False
        self._tier.open_sources()
        whole = sum(count * pool.slot_bytes for pool, count in self._wanted.items())
        for pool, count in self._wanted.items():
            least = min(_LEAST_ROWS * self._used, pool.most)
            limit = min(max(int(count * size / max(whole, 1)), least), pool.most)
            pool.resize(limit, ahead=max(int(_AHEAD_SHARE * limit), least))
        with self._lock:
            self._activate(is_active=True)
        return self.limit_bytes != now

    def _rank(self) -> Float[np.ndarray, " experts"]:
        usage = self.usage
        usage.catch_up()
        worth = np.where(usage.on_cpu, usage.flat(usage.heat.chances), -1)
        self._tier.rank(worth, usage.heat.of_a_use)
        return worth

    def _activate(self, *, is_active: bool) -> None:
        """Say whether products look for absent experts. Where all are present, that would cost a few percent."""
        self.is_active = is_active
        self._tier.steer(is_active=is_active, depth=self._guesses.depth)

    def step(self, *, prefill: bool) -> AbstractContextManager[Wait]:
        """Return what a program runs within. Mapped experts are looked for after any sign that pages are absent."""
        is_short = False
        if prefill or self.is_active or next(self._steps) % _QUIET_STEPS == 0:
            faults_before, self._faults = self._faults, _page_faults()
            is_short = self._faults > faults_before or (prefill and paging.is_any_absent(self._probes))
        return self._reading(prefill=prefill, is_short=is_short) if is_short or self.is_active else NO_READS

    @contextlib.contextmanager
    def _reading(self, *, prefill: bool, is_short: bool) -> Iterator[Wait]:
        """Learn from the steps so far. A failed read comes out as one line, whatever the program has made of it."""
        with self._lock:
            before = self._seen
            now = self._seen = self.counts
            self._quiet = 0 if is_short or now.bytes > before.bytes else self._quiet + 1
            if not self._was_prefill:
                self._guesses.observe(now.bytes - before.bytes, now.wasted_bytes - before.wasted_bytes)
            self._was_prefill = prefill
            self._rank()
            self._activate(is_active=self.has_slots or self._quiet < _QUIET_STEPS)
        wait = Wait()
        try:
            yield wait
        finally:
            after = self.counts
            wait.seconds = (after.wait_ns - now.wait_ns) / 1e9
            if after.failures > now.failures:
                raise self._tier.last_failure() from None

    def take(self, stack: GLU, expert: int) -> GLU:
        """Read one expert, for a device."""
        return self._tier.take(stack, expert) if self.has_slots else stack.take(expert)

    def forget(self) -> None:
        """Empty the slots, for a measurement of the disk."""
        self._tier.fill(np.zeros(0, int))
        for pool in self._wanted:
            pool.forget()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
        self._tier.close()


def _page_faults() -> int:
    """Count the times that this process has waited for a page of a file."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
