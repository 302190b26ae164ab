"""Which of the weights that the CPU multiplies have repacked copies, and when those are made.

A copy changes no bit, so nothing here can change an answer.
"""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from strata_jax.base import machine
from strata_jax.base.display import format_size
from strata_jax.base.errors import StrataError
from strata_jax.base.notices import Notices, progress
from strata_jax.config import Config
from strata_jax.kernels.experts import Experts
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.native import library
from strata_jax.kernels.native.repacked import Copies
from strata_jax.kernels.quantized import QuantizedArray, is_quantized
from strata_jax.kernels.reference.linear import GLU
from strata_jax.models.layers.mtp import Mtp
from strata_jax.models.model import Model
from strata_jax.planning.plan import StagePlan
from strata_jax.planning.profile import ExpertProfile
from strata_jax.residency.placement import expert_layers, heat_to_beat
from strata_jax.weights.model_file import MappedFile, check_unchanged

_RESERVE = 1 << 30  # `auto` leaves this much to compiles, prompts and other programs,
_SHARE = 0.8  # and takes this share of the rest
_PERIOD_S = 2.0  # between two looks at the counts, while requests run
_IDLE_S = 2.0  # after a window, until no answer is taken to be under way
_ROUND_BYTES = 256 << 20  # of copies, between two looks at the free memory


class HostLayer(NamedTuple):
    """A layer's experts in the mapped file."""

    stack: GLU
    on_cpu: Bool[np.ndarray, " E"]  # the others start in a device's slots
    profile: Float[np.ndarray, " E"]  # how often each was chosen before, as far as that is known


class HostWeights(NamedTuple):
    """What the CPU of this process multiplies."""

    dense: Sequence[QuantizedArray]
    layers: Sequence[HostLayer]
    other_bytes: int  # the memory that a run needs besides: tables that are read in place, and scratch

    @property
    def needed_bytes(self) -> int:
        experts = (sum(w.nbytes for w in layer.stack) * layer.on_cpu.mean() for layer in self.layers)
        return int(self.other_bytes + sum(weight.nbytes for weight in self.dense) + sum(experts))


def _nodes(tree: Any) -> list[Any]:
    return list(jax.tree.leaves(tree, is_leaf=lambda node: is_quantized(node) or isinstance(node, Experts)))


def host_weights(
    model: Model, stages: Sequence[tuple[StagePlan, Kernels]], config: Config, mtp: Mtp | None
) -> HostWeights:
    """List what the CPU multiplies for this process's `stages`. The last of them also runs `mtp`."""
    profile = ExpertProfile.read(config.expert_profile).counts if config.expert_profile else None
    dense: list[QuantizedArray] = []
    layers: list[HostLayer] = []
    other_bytes = model.tokens.nbytes + (model.ngrams.table.nbytes if model.ngrams else 0)
    for plan, kernels in stages:
        part = model.part(plan.layers)
        for i, experts in expert_layers(part).items():
            assert experts.resident
            count = experts.resident.gate.shape[0]
            on_cpu = np.isin(np.arange(count), plan.resident[i], invert=True)
            if kernels.maps_weights and config.expert_shards == 1 and not on_cpu.any():
                on_cpu[:] = True  # with no slots, a stage on the CPU reads them all from the mapping
            if on_cpu.any():
                row = model.expert_layers.index(plan.layers[i])
                counts = np.zeros(count) if profile is None else profile[row, :count]
                layers.append(HostLayer(experts.resident, on_cpu, counts))
        if kernels.maps_weights:
            drafter = _nodes(mtp) if part.head else []
            dense += filter(is_quantized, _nodes(part) + drafter)
            for stack in (node.resident for node in drafter if isinstance(node, Experts) and node.resident):
                count = stack.gate.shape[0]
                layers.append(HostLayer(stack, on_cpu=np.ones(count, bool), profile=np.zeros(count)))
            other_bytes += plan.bytes["scratch"] + plan.bytes["buffers"]
    return HostWeights(dense, layers, other_bytes)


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
    """

    def __init__(
        self, instruction_set: str, weights: HostWeights, asked: int | str, mapped: Sequence[MappedFile]
    ) -> None:
        groups = [[weight] for weight in weights.dense]
        groups += [[matrix.as_blocks() for matrix in layer.stack] for layer in weights.layers]
        self.copies = Copies(instruction_set, groups)
        self._asked, self._mapped = asked, mapped
        self._needed_bytes = weights.needed_bytes
        # They come before the experts. A matrix for each head is a unit for each.
        self._dense_units = sum(math.prod(weight.shape[:-2]) for weight in weights.dense)
        self._on_cpu = np.concatenate([np.zeros(0, bool), *(layer.on_cpu for layer in weights.layers)])
        self._profile = np.concatenate([np.zeros(0), *(layer.profile for layer in weights.layers)])
        self._thread = threading.Thread(target=self._follow_use, name="strata-repack", daemon=True)
        self._working = threading.Lock()
        self._paused = False
        self._stopped = False
        self._due = asked == "auto"  # whether the thread should look for copies to make
        self._last_active = -math.inf
        self._changes: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike a lock, safe in a finalizer

    def start(self, notes: Notices) -> None:
        """Call it once the engine's other memory is taken."""
        if isinstance(self._asked, int) and self._asked:
            wanted = int(self.copies.sizes[self._rebalance()].sum())
            if wanted > (free := max(0, machine.available_memory() - _RESERVE)):
                self._asked = free
                notes.differs(f"repack is cut to {format_size(free)}, since no more memory is free")
            with progress("repacking", None):
                self.repack_now()
        if self._asked and self.copies.sizes.any():
            self._thread.start()

    def _budget(self) -> int:
        if isinstance(self._asked, int):
            return self._asked
        spare = machine.available_memory() + self.copies.nbytes - self._needed_bytes - _RESERVE
        return int(_SHARE * spare)

    def _rebalance(self) -> Int[np.ndarray, " missing"]:
        """Drop the copies that have lost their place. Returns the units to copy, best first."""
        copies, dense = self.copies, self._dense_units
        uses = copies.uses()[dense:]
        counts = uses + self._profile
        counts = np.where(copies.held[dense:], heat_to_beat(counts), counts)
        experts = np.where(self._on_cpu | (uses > 0), counts, -1)
        top = experts.max(initial=0)  # dense weights rank above it, the codebook types first
        scores = np.concatenate([np.where(copies.has_grid[:dense], top + 2, top + 1), experts])
        wanted = best_that_fit(scores, copies.sizes, self._budget())
        for unit in np.setdiff1d(np.flatnonzero(copies.held), wanted).tolist():
            copies.drop(unit)
        return wanted[~copies.held[wanted]]

    def _missing(self) -> Iterator[int]:
        """Yield each unit that is due, once. The budget is read again and again, since others take memory too."""
        offered = np.zeros_like(self.copies.held)
        while len(missing := [unit for unit in self._rebalance().tolist() if not offered[unit]]):
            check_unchanged(self._mapped)
            copied = 0
            for unit in missing:
                offered[unit] = True
                yield unit
                if self.copies.held[unit]:
                    copied += self.copies.sizes[unit]
                if copied >= _ROUND_BYTES:
                    break

    def repack_now(self) -> None:
        """Make all the copies that are due, now."""
        self.resume()
        with self._working:
            for unit in self._missing():
                for step in self.copies.make(unit):
                    step()

    def _wait_until(self, ready: Callable[[], bool]) -> bool:
        """Wait until `ready`, and return whether to go on."""
        while not self._stopped and not ready():
            self._changes.get()
        return not self._stopped

    def _sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while not self._stopped:
                self._changes.get(timeout=max(0, end - time.monotonic()))

    def _is_worth_a_core(self, unit: int) -> bool:
        """Whether to copy a unit now. Only a codebook type gains enough while an answer could use the core."""
        return bool(self.copies.has_grid[unit]) or time.monotonic() - self._last_active > _IDLE_S

    def _copy(self, unit: int) -> bool:
        """Copy a unit unless that gets in an answer's way, and return whether it was done."""
        if not self._is_worth_a_core(unit):
            return False
        for step in self.copies.make(unit):
            if not (self._wait_until(lambda: not self._paused) and self._is_worth_a_core(unit)):
                return False
            with library.taking_a_core():
                step()
        return True

    def _follow_use(self) -> None:
        self._sleep(_PERIOD_S)  # a request that follows the load at once is still being tokenized
        while self._wait_until(lambda: self._due and not self._paused):
            self._due = False
            # With no memory after all, the originals serve. Of a changed file, the next request tells.
            with self._working, contextlib.suppress(OSError, StrataError):
                for unit in self._missing():
                    if not self._copy(unit):
                        self._due = True
                    if self._stopped:
                        return
            self._sleep(_PERIOD_S)

    def pause(self) -> None:
        """Hold off copying, because someone is waiting for a first token."""
        self._paused = True

    def resume(self) -> None:
        """Go on copying. Products have run, and may have changed which experts are the most used."""
        self._last_active = time.monotonic()
        if self._paused or not self._due:
            self._paused = False
            self._due = True
            if self._changes.empty():
                self._changes.put(None)

    def stop(self) -> None:
        """End the thread, without waiting, so that it is safe in a finalizer."""
        self._stopped = True
        self._changes.put(None)

    def close(self) -> None:
        self.stop()
        if self._thread.is_alive():
            self._thread.join()
        self.copies.close()
