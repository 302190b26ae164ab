"""Which of the weights that the CPU multiplies have repacked copies, and when those are made.

A copy changes no bit, so nothing here can change an answer.
"""

import contextlib
import ctypes
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from strata_jax.base import machine
from strata_jax.base.display import format_size
from strata_jax.base.errors import StrataError
from strata_jax.base.notices import Notices, progress
from strata_jax.kernels.native import library
from strata_jax.kernels.native.kernels import NativeKernels
from strata_jax.kernels.native.repacked import Copies, Round
from strata_jax.residency.expert_ram import Copied, ExpertRam
from strata_jax.residency.host import HostWeights
from strata_jax.residency.policy import MARGIN
from strata_jax.weights.model_file import MappedFile, check_unchanged

_RESERVE = 1 << 30  # `auto` leaves this much to compiles, prompts and other programs,
_SHARE = 0.8  # and takes this share of the rest
_PERIOD_S = 2.0  # between two looks at the counts, while requests run
_ROUND_BYTES = 512 << 20  # of copies, between two looks at the free memory
_BUSY_SHARE = 0.01  # of the cores' time, that copying takes while requests run
_BUSY_STEPS = 32  # of a round while requests run, so that the next one follows their use


def best_that_fit(
    scores: Float[np.ndarray, " units"], sizes: Int[np.ndarray, " units"], budget: int
) -> Int[np.ndarray, " chosen"]:
    """Choose units from the highest score down, passing over any that would not fit.

    A negative score is never taken.
    """
    order = np.argsort(-scores, kind="stable")
    waiting = order[(scores[order] >= 0) & (sizes[order] > 0)]
    chosen = np.zeros(0, order.dtype)
    while len(waiting := waiting[sizes[waiting] <= budget]):
        taken, waiting = np.split(waiting, [(sizes[waiting].cumsum() <= budget).sum()])
        chosen = np.concatenate([chosen, taken])
        budget -= int(sizes[taken].sum())
    return chosen


class Repacker:
    """Keeps copies of the dense weights, and then of the most used experts, within a budget.

    A size is filled by `start`, and `auto` by a thread. With either, that thread then follows the experts' use.
    A copy costs as much as several products, and nobody knows how many an answer has left. So the thread takes
    the cores that are idle, from the load on, and next to nothing from an answer.
    """

    def __init__(
        self,
        kernels: NativeKernels,
        weights: HostWeights,
        ram: ExpertRam | None,
        asked: int | str,
        mapped: Sequence[MappedFile],
    ) -> None:
        """`ram` is None if the CPU has no experts."""
        groups = [[weight] for weight in weights.dense]
        groups += [[matrix.as_blocks() for matrix in layer.stack] for layer in weights.layers]
        self.copies = Copies(kernels.instruction_set, groups)
        self._cores = kernels.pool_threads
        self._ram, self._asked, self._mapped = ram, asked, mapped
        self._needed_bytes, self._working_bytes = weights.needed_bytes, weights.working_bytes
        # They come before the experts. A matrix for each head is a unit for each.
        counts = np.array([math.prod(weight.shape[:-2]) for weight in weights.dense], int)
        self._originals = np.repeat([weight.nbytes for weight in weights.dense] // counts, counts)
        self._dense_units = len(self._originals)
        if ram:
            ram.copied = self._copied
        self._thread: threading.Thread | None = None
        self._working = threading.Lock()
        self._is_busy = ctypes.c_bool(False)  # which the threads that copy read too
        self._busy_since = 0.0
        self._stopped = False
        self._has_run = False  # since the thread last looked at the counts
        self._changes: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike a lock, safe in a finalizer

    def start(self, notes: Notices) -> None:
        """Call it once the engine's weights are placed."""
        if isinstance(self._asked, int) and self._asked:
            wanted = int(self.copies.sizes[self._rebalance()].sum())
            if wanted > (free := max(0, machine.available_memory() - self._working_bytes - _RESERVE)):
                self._asked = free
                notes.differs(f"repack is cut to {format_size(free)}, since no more memory is free")
            with progress("repacking", None):
                self.repack_now()
        if self._asked and self.copies.sizes.any():
            if self._cores == 1:  # a request that follows the load at once needs that core
                self.pause()
            rounds, first = self._rounds(), []
            # The first is planned here, or the thread would wait for the GIL at each of many calls.
            with contextlib.suppress(OSError):
                first = list(itertools.islice(rounds, 1))
            self._working.acquire()
            rounds = itertools.chain(first, rounds)
            self._thread = threading.Thread(
                target=self._follow_use, args=[rounds], name="strata-repack", daemon=True
            )
            self._thread.start()

    def _copied(self) -> Copied:
        dense, experts = np.split(self.copies.held, [self._dense_units])
        return Copied(
            int(self._originals[dense].sum()), int(self.copies.sizes[self._dense_units :][experts].sum())
        )

    def _budget(self) -> int:
        if isinstance(self._asked, int):
            return self._asked
        if self._ram and self._ram.has_slots:  # which make way
            return int(_SHARE * (self.copies.nbytes + self._ram.room() - self._copied().dense))
        spare = machine.available_memory() + self.copies.nbytes - self._needed_bytes - _RESERVE
        return int(_SHARE * spare)

    def _wanted_experts(self, budget: int) -> Int[np.ndarray, " chosen"]:
        if not self._ram:
            return np.zeros(0, int)
        usage, experts = self._ram.usage, slice(self._dense_units, None)
        usage.catch_up()
        chances = usage.flat(usage.heat.lasting)
        # A newcomer must win clearly, or two would keep trading places.
        scores = np.where(self.copies.held[experts], chances + MARGIN * usage.heat.even, chances)
        budget = int(min(budget, self._ram.left_for_copies))
        return experts.start + best_that_fit(
            np.where(usage.on_cpu, scores, -1), self.copies.sizes[experts], budget
        )

    def _rebalance(self) -> Int[np.ndarray, " missing"]:
        """Drop the copies that have lost their place. Returns the units to copy, best first."""
        copies, dense, budget = self.copies, slice(self._dense_units), self._budget()
        scores = 1.0 + copies.has_grid[dense]  # codebook types gain most
        wanted = best_that_fit(scores, copies.sizes[dense], budget)
        wanted = np.concatenate([wanted, self._wanted_experts(budget - int(copies.sizes[wanted].sum()))])
        for unit in np.setdiff1d(np.flatnonzero(copies.held), wanted).tolist():
            copies.drop(unit)
        return wanted[~copies.held[wanted]]

    def _rounds(self) -> Iterator[Round]:
        """Plan the copies that are due. The budget is read again for each round, since others take memory too."""
        while True:
            missing = self._rebalance()
            if self._is_busy:  # an expert that nobody has used may never be
                missing = missing[self.copies.uses()[missing] > 0]
            if not len(missing):
                return
            check_unchanged(self._mapped)
            count = int(np.searchsorted(self.copies.sizes[missing].cumsum(), _ROUND_BYTES)) + 1
            count = min(count, _BUSY_STEPS) if self._is_busy else count
            yield self.copies.plan(missing[:count].tolist())
            if count >= len(missing) and not self._is_busy:  # or the round may have been shortened
                return

    def repack_now(self) -> None:
        """Make all the copies that are due, now."""
        self.resume()
        with self._working:
            for copying in () if self._stopped else self._rounds():
                copying.advance(self._cores, self._cores)

    def _wait_until(self, ready: Callable[[], bool], seconds: float | None = None) -> None:
        """Wait until `ready`, the time is up or the engine closes."""
        end = None if seconds is None else time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while not (self._stopped or ready()):
                self._changes.get(timeout=None if end is None else max(0, end - time.monotonic()))

    def _give_way(self, seconds: float) -> None:
        self._wait_until(lambda: not self._is_busy, seconds)

    def _copy(self, rounds: Iterable[Round]) -> None:
        """Make copies on the idle cores, and beside running requests a step now and then."""
        began = time.thread_time()  # so that planning counts too
        for copying in rounds:
            while not copying.is_done:
                if self._stopped:
                    return
                if not self._is_busy:
                    with library.taking_a_core():  # and leaving one to the thread that is about to ask
                        copying.advance(self._cores, max(1, self._cores - 1), stop=self._is_busy)
                    began = time.thread_time()
                elif (early := self._busy_since + _PERIOD_S - time.monotonic()) > 0:
                    self._give_way(early)
                else:
                    copying.shorten(_BUSY_STEPS)
                    with library.taking_a_core():
                        copying.advance(self._cores, 1, most=1)
                    self._give_way((time.thread_time() - began) / (_BUSY_SHARE * self._cores))
                    began = time.thread_time()

    def _follow_use(self, rounds: Iterable[Round]) -> None:
        """Begin with these rounds, for which `start` has taken the lock."""
        while True:
            # With no memory after all, the originals serve. Of a changed file, the next request tells.
            try:
                with contextlib.suppress(OSError, StrataError):
                    self._copy(rounds)
            finally:
                self._working.release()
            self._wait_until(lambda: False, _PERIOD_S)
            self._wait_until(lambda: self._has_run or bool(self._is_busy))
            if self._stopped:
                return
            self._working.acquire()
            self._has_run, rounds = False, self._rounds()

    def _tell_thread(self) -> None:
        if self._changes.empty():
            self._changes.put(None)

    def pause(self) -> None:
        """Leave the cores to the rows that are about to run."""
        if not self._is_busy:
            self._busy_since, self._is_busy.value = time.monotonic(), True
            self._tell_thread()

    def resume(self) -> None:
        """Take the cores again, now that the engine is idle. Products may have changed which experts are most used."""
        if self._is_busy and not self._stopped:
            self._has_run, self._is_busy.value = True, False
            self._tell_thread()

    def stop(self) -> None:
        """End the thread, without waiting, so that it is safe in a finalizer."""
        self._stopped = self._is_busy.value = True
        self._changes.put(None)

    def close(self) -> None:
        self.stop()
        if self._thread:
            self._thread.join()
        self.copies.close()
