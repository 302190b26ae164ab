"""Who has a slot, who waits for one, and who gives way when pages run out.

The oldest sequence can always go on: the pool holds a whole context, and all others give way to it.
"""

import bisect
import itertools
from collections.abc import Callable

from strata_jax.scheduling.memory import Memory
from strata_jax.scheduling.positions import common_length
from strata_jax.scheduling.prefix_cache import Match
from strata_jax.scheduling.sequence import Sequence

_WORTH_SHARING = 64  # tokens; fewer are prefilled again sooner than a checkpoint is made or waited for

_CANDIDATES_PER_SLOT = 2  # so that admission takes no longer with a long queue


class Admission:
    """The waiting and the running sequences. It admits and preempts them."""

    def __init__(self, memory: Memory, recall: Callable[[Sequence], None]) -> None:
        """`recall` is called to discard a sequence's windows in flight, before it loses its slot."""
        self._memory, self._recall = memory, recall
        self.waiting: list[Sequence] = []  # the oldest first
        self.running: list[Sequence] = []  # the one that was served longest ago first

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=lambda other: other.number)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._recall(sequence)
            self.running.remove(sequence)
            self._memory.release(sequence)
        else:
            self.waiting.remove(sequence)

    def served(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.running.append(sequence)

    def admit(self) -> list[Sequence]:
        """Start those that fit, in the order of their arrival."""
        admitted: list[Sequence] = []
        wanting = (sequence for sequence in self.waiting if not (sequence.is_paused or sequence.awaits_mask))
        for sequence in list(itertools.islice(wanting, _CANDIDATES_PER_SLOT * self._memory.pool.slots)):
            if not (self._memory.has_slot or self._idler()):
                break
            match = self._memory.find(sequence)
            if self._can_follow(sequence, match):
                continue
            while not self._memory.admit(sequence, match):
                idler = self._idler()
                if idler is None:
                    return admitted
                self.preempt(idler)
                match = self._memory.find(sequence)
            if match.found - sequence.committed >= _WORTH_SHARING:  # prompts diverge here, and more may
                self._mark(sequence, match.found)
            self.waiting.remove(sequence)
            self.running.append(sequence)
            admitted.append(sequence)
        return admitted

    def _mark(self, sequence: Sequence, position: int) -> None:
        if self._memory.cache.budget.checkpoint:
            sequence.marks.add(sequence.positions.restart(position))

    def _can_follow(self, sequence: Sequence, match: Match) -> bool:
        """Whether another is prefilling the same start, which is then worth waiting for."""
        others = [other for other in self.running if other.is_prefilling and self._memory.caches(other)]
        if not (others and self._memory.caches(sequence)):
            return False
        keys = sequence.keys(sequence.goal)
        for other in others:
            common = sequence.positions.shareable(common_length(keys, other.keys(other.goal)))
            common = other.positions.restart(sequence.positions.restart(common))
            gain = common - match.length if self._memory.cache.budget.checkpoint else common
            if common > max(other.committed, match.length) and gain >= _WORTH_SHARING:
                self._mark(other, common)
                return True
        return False

    def _idler(self) -> Sequence | None:
        return next((sequence for sequence in self.running if sequence.is_idle), None)

    def make_room(self, sequence: Sequence, rows: int) -> None:
        """Find pages for its next rows. Only a confirmed row takes them from others, and never from elders."""
        while not self._memory.grow(sequence, rows):
            if sequence.is_guessing or self._memory.room(sequence) > 0:
                return
            younger = [
                other for other in self.running if other.is_decoding and other.number > sequence.number
            ]
            victim = self._idler() or max(younger, key=lambda other: other.number, default=None)
            if victim is None:
                return
            self.preempt(victim)

    def preempt(self, sequence: Sequence) -> None:
        """Take a sequence's slot. It returns as a new request, and what the prefix cache loses is computed again."""
        self._memory.publish(sequence, checkpoint=True, once=True)
        self.remove(sequence)
        self.add(sequence)
        sequence.counters["set_aside"] += 1
