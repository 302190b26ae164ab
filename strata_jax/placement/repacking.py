"""Which of the weights that the CPU multiplies have repacked copies, and when those are made.

A copy changes no bit, so nothing here can change an answer.
"""

import contextlib
import threading

import numpy as np
from jaxtyping import Float, Int

from strata_jax._report import Notes, progress
from strata_jax.cpu import library, machine
from strata_jax.ops.copies import Copies
from strata_jax.placement.host_weights import HostWeights
from strata_jax.placement.memory_plan import format_size

_RESERVE = 1 << 30  # `auto` leaves this much to compiles, prompts and other programs,
_SHARE = 0.8  # and takes this share of the rest
_FACTOR, _MARGIN = 1.5, 2.0  # an expert must clearly beat a copied one, or the two would keep trading places
_PERIOD_S = 2.0  # between two looks at the counts, while requests run


def best_that_fit(
    scores: Float[np.ndarray, " units"], sizes: Int[np.ndarray, " units"], budget: int
) -> Int[np.ndarray, " chosen"]:
    """Units from the highest score down, passing over any that would not fit. A negative score is never taken."""
    order = np.argsort(-scores, kind="stable")
    waiting, chosen = order[(scores[order] >= 0) & (sizes[order] > 0)], order[:0]
    while len(waiting := waiting[sizes[waiting] <= budget]):
        taken, waiting = np.split(waiting, [(sizes[waiting].cumsum() <= budget).sum()])
        chosen = np.concatenate([chosen, taken])
        budget -= int(sizes[taken].sum())
    return chosen


class Repacker:
    """Keeps copies of the dense weights, and then of the most used experts, within a budget.

    A size is filled at load, and `auto` by a thread. With either, that thread then follows the experts' use.
    """

    def __init__(self, instruction_set: str, weights: HostWeights, asked: int | str, notes: Notes) -> None:
        groups = [[weight] for weight in weights.dense] + [list(layer.stack) for layer in weights.layers]
        self.copies = Copies(instruction_set, groups)
        self._asked, self._needed_bytes, self._dense = asked, weights.needed_bytes, len(weights.dense)
        self._on_cpu = np.concatenate([np.zeros(0, bool), *(layer.on_cpu for layer in weights.layers)])
        self._profile = np.concatenate([np.zeros(0), *(layer.profile for layer in weights.layers)])
        self._working = threading.Lock()
        self._allowed, self._due, self._stopped = threading.Event(), threading.Event(), threading.Event()
        self._allowed.set()
        if asked == "auto":
            self._due.set()
        elif asked:
            self._fill(notes)
        self._thread = threading.Thread(target=self._follow_use, name="strata-repack", daemon=True)
        if asked and self.copies.sizes.any():
            self._thread.start()

    def _fill(self, notes: Notes) -> None:
        wanted, free = int(self.copies.sizes[self._rebalance()].sum()), machine.available_memory() - _RESERVE
        if not self.copies.sizes.any():
            notes.differs("nothing is repacked, since the CPU multiplies no quantized weights")
        elif wanted > max(free, 0):
            self._asked = max(free, 0)
            notes.differs(f"repack is cut to {format_size(self._asked)}, since no more memory is free")
        with progress("repacking", None):
            self.settle()

    def _budget(self) -> int:
        if isinstance(self._asked, int):
            return self._asked
        spare = machine.available_memory() + self.copies.nbytes - self._needed_bytes - _RESERVE
        return int(_SHARE * spare)

    def _rebalance(self) -> Int[np.ndarray, " missing"]:
        """Drop the copies that have lost their place. Returns the units to copy, best first."""
        copies, dense = self.copies, self._dense
        uses = copies.uses()[dense:]
        counts = uses + self._profile
        counts = np.where(copies.held[dense:], _FACTOR * counts + _MARGIN, counts)
        experts = np.where(self._on_cpu | (uses > 0), counts, -1)
        scores = np.concatenate([experts.max(initial=0) + 1 + copies.has_grid[:dense], experts])
        wanted = best_that_fit(scores, copies.sizes, self._budget())
        for unit in np.setdiff1d(np.flatnonzero(copies.held), wanted).tolist():
            copies.drop(unit)
        return wanted[~copies.held[wanted]]

    def settle(self) -> None:
        """Make all the copies that are due, now."""
        self._allowed.set()
        with self._working:
            for unit in self._rebalance().tolist():
                for step in self.copies.make(unit):
                    step()

    def _copy_in_turns(self) -> None:
        for unit in self._rebalance().tolist():
            # Only a codebook type gains enough to be worth a core that an answer could use.
            if self._due.is_set() and not self.copies.has_grid[unit]:
                continue
            for step in self.copies.make(unit):
                self._allowed.wait()
                if self._stopped.is_set():
                    return
                with library.taking_a_core():
                    step()

    def _follow_use(self) -> None:
        while self._due.wait() and self._allowed.wait():
            with self._working, contextlib.suppress(OSError):  # no memory after all: the originals serve
                self._due.clear()
                if self._stopped.is_set():
                    return
                self._copy_in_turns()
            if self._stopped.wait(_PERIOD_S):
                return

    def pause(self) -> None:
        """Someone is waiting for a first token."""
        self._allowed.clear()

    def resume(self) -> None:
        """Products have run, and may have changed which experts are the most used."""
        for event in (self._allowed, self._due):
            if not event.is_set():
                event.set()

    def stop(self) -> None:
        """End the thread, without waiting, so that it is safe in a finalizer."""
        self._stopped.set()
        self.resume()

    def close(self) -> None:
        self.stop()
        if self._thread.is_alive():
            self._thread.join()
        self.copies.close()
