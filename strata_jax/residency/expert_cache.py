"""Counting a stage's hits and misses, and deciding when its hot experts are swapped in."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.base.notices import Notices
from strata_jax.residency.budget import BUS_SHARE
from strata_jax.residency.heat import Heat
from strata_jax.residency.policy import best_swaps
from strata_jax.residency.slots import Slots
from strata_jax.weights.model_file import MappedFile, check_unchanged


class Adaptation(NamedTuple):
    """How a stage's cache follows the text."""

    heat: Heat
    is_async: bool  # else the stage's own thread swaps, between its programs
    mapped: Sequence[MappedFile]  # where the newcomers are read, perhaps long after the last request


class ExpertCache:
    """What a stage's thread knows of its slots. It launches each program within `steady`, and then calls `observe`."""

    def __init__(self, slots: Slots, notes: Notices, adaptation: Adaptation | None = None) -> None:
        self.slots, self.adaptation, self._notes = slots, adaptation, notes
        self.is_partial = bool((slots.places < 0).any())
        self._at_launch, self._closed = slots.places, threading.Event()
        is_async = adaptation and adaptation.is_async
        self._thread = (
            futures.ThreadPoolExecutor(1, "strata-swaps", jax_settings.pin_thread) if is_async else None
        )
        self._pending: futures.Future[None] | None = None
        self._rows = 0  # since swaps were last looked for
        self._reported = 0  # swaps
        self._grace = 0.0  # seconds that the next window waits for swaps

    @contextlib.contextmanager
    def steady(self, *, prefill: bool) -> Iterator[None]:
        """Hold swaps off while a window is launched or a chunk runs. After a prompt, they first get their share."""
        if self._grace and self._pending and not prefill:
            futures.wait([self._pending], self._grace)
        with self.slots.room if prefill else contextlib.nullcontext(), self.slots.lock:
            self._at_launch, self._grace = self.slots.places, 0.0
            yield

    def observe(self, chosen: Int[np.ndarray, "layers T k"], prefill_s: float = 0.0) -> Int[np.ndarray, " T"]:
        """Note the last program's experts, and its time if it was a chunk. Returns each live row's misses."""
        misses = (self._at_launch[np.arange(len(chosen))[:, None, None], chosen] < 0).sum(axis=(0, 2))
        if self.adaptation and chosen.size:
            heat = self.adaptation.heat
            heat.observe(chosen)
            self._rows, self._grace = self._rows + chosen.shape[1], BUS_SHARE * prefill_s
            if prefill_s or self._rows >= heat.period:
                self._rows = 0
                if not self._thread:
                    self._swap_while_it_pays(self.adaptation)
                elif not self._pending or self._pending.done():
                    with contextlib.suppress(RuntimeError):  # the interpreter is ending
                        self._pending = self._thread.submit(self._swap_while_it_pays, self.adaptation)
        return misses

    def _swap_while_it_pays(self, adaptation: Adaptation) -> None:
        """Only a thread of its own waits for bus time. A failure is a notice, since no request needs a swap."""
        slots, heat = self.slots, adaptation.heat
        try:
            while (self._thread or not slots.budget.delay) and not self._closed.wait(slots.budget.delay):
                if not (swaps := best_swaps(heat, slots.places >= 0, slots.pools, slots.round)):
                    return
                check_unchanged(adaptation.mapped)
                slots.swap(swaps)
        except StrataError:
            pass  # of a changed file, the next request tells
        except Exception as error:
            self._notes.mention(f"some swaps of experts failed: {error!s:.200}")

    def take_swaps(self) -> int:
        """Count the swaps since the last call."""
        before, self._reported = self._reported, self.slots.swaps
        return self._reported - before

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.shutdown()
