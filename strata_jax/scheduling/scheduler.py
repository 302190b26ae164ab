"""What runs next. It has no threads, devices or clocks, so that it can be searched and simulated.

Batches are settled in the order in which `next` gave them, but for those that `take_discarded` names.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any, NamedTuple

from strata_jax.base import machine
from strata_jax.config import Config
from strata_jax.drafting.policy import Costs, Drafting, Policy, WindowKind
from strata_jax.drafting.speculation import Verdict
from strata_jax.kernels.experts import FETCH_ROWS
from strata_jax.kernels.rows import PAGE, WINDOW, Run
from strata_jax.planning.plan import Plan
from strata_jax.scheduling.admission import Admission
from strata_jax.scheduling.batch import NO_SEQUENCE, Batch, Entry, Outcome, Programs, Readout
from strata_jax.scheduling.memory import Memory
from strata_jax.scheduling.prefix_cache import CacheBudget
from strata_jax.scheduling.request import Export, Generate, Request, Update
from strata_jax.scheduling.sequence import Sequence

# `prefix_cache: auto` holds this many times the pool, within this share of the free RAM.
_CACHED_POOLS = 4
_RAM_FOR_PREFIXES = 1 / 8
_SPARE_CHECKPOINTS = 8  # beside two for each slot: for system prompts, and conversations that are at rest


def cache_budget(config: Config, plan: Plan, *, can_cut_back: bool) -> CacheBudget:
    checkpoint = 0 if can_cut_back else plan.slot_bytes
    checkpoints = _SPARE_CHECKPOINTS + 2 * plan.slots
    total = config.prefix_cache
    if total == "auto":
        useful = _CACHED_POOLS * plan.capacity.pages * plan.page_bytes + checkpoints * checkpoint
        total = min(useful, int(_RAM_FOR_PREFIXES * machine.available_memory()))
    return CacheBudget(total, plan.page_bytes, checkpoint, checkpoints)


def programs_of(config: Config, plan: Plan, widths: Collection[int], *, is_native: bool) -> Programs:
    """Native kernels round every row alike, however a prompt is cut.

    Other kernels take a delta net's rows in groups. They also round an expert that a long chunk fetches
    differently from one that the CPU computes for a short chunk.
    """
    lengths = set(widths)
    if not is_native and plan.resident_experts < plan.experts and config.prefill_chunk >= FETCH_ROWS:
        lengths.add(FETCH_ROWS - 1)
    depth = len(plan.stages) if config.pipeline else 1
    return Programs(depth, tuple(sorted(lengths)), grain=1 if is_native else PAGE)


# Answers get a window for each this many rows of a prompt: about a twentieth of the time.
_ROWS_FOR_A_WINDOW = 64


@dataclasses.dataclass(eq=False)
class _Flight:
    batch: Batch
    waiters: set[int]  # the sequences that still want it
    is_rehearsal: bool = False


class Load(NamedTuple):
    running: int
    waiting: int
    free_pages: int
    cached_bytes: int


class _LoneWindow(NamedTuple):
    """Of a sequence that had the stages to itself."""

    verdict: Verdict
    carried: int  # its windows that stayed in flight


def _like_the_first(sequences: list[Sequence]) -> list[Sequence]:
    """Those that may share its window. A program with edits could round a plain row differently."""
    return [s for s in sequences if s.request.variant == sequences[0].request.variant]


class Scheduler:
    def __init__(self, memory: Memory, programs: Programs, drafting: Drafting) -> None:
        self.memory, self._programs, self._drafting = memory, programs, drafting
        self._costs = Costs(programs.depth)
        self._sequences: dict[int, Sequence] = {}
        self._roster = Admission(memory, self._recall)
        self._flights: collections.deque[_Flight] = collections.deque()
        self._batches = itertools.count()
        self._can_admit = False  # whether anything has happened that could let another in
        self._windows_owed = 0
        self._unrehearsed = [0, *programs.lengths]  # `Batch.chunk` of each program with edits; 0 is a window
        self._before: _LoneWindow | None = None  # the last batch, if it was one
        self._clock = 0.0  # all the seconds that it has been told of
        self._updates: list[tuple[int, Update]] = []
        self._discarded: list[Batch] = []
        self._masks: dict[Future[Any], int] = {}  # that have been asked for, each with its sequence

    def add(self, number: int, request: Request) -> None:
        """Numbers rise with arrival."""
        drafting = self._drafting
        if isinstance(request.task, Generate):
            drafting = drafting._replace(sources=(*request.task.sources, *drafting.sources))
        sequence = Sequence(number, request, self._programs, Policy(drafting, self._costs))
        sequence.timed_to = self._clock
        self._sequences[number] = sequence
        if not self.memory.cache.budget.checkpoint:
            sequence.marks.clear()
        self._roster.add(sequence)
        self._can_admit = True

    def abort(self, number: int, error: BaseException) -> None:
        if sequence := self._sequences.get(number):
            sequence.fail(error)
            self._end(sequence)

    def allow(self, number: int, tokens: float) -> None:
        """Let a stream run until it has this many tokens."""
        if sequence := self._sequences.get(number):
            if sequence.is_paused:
                sequence.timed_to = self._clock
            was_paused, sequence.allowance = sequence.is_paused, tokens
            self._can_admit |= was_paused or sequence.is_paused

    def load(self) -> Load:
        """It only reads, so any thread may call it."""
        roster, memory = self._roster, self.memory
        return Load(len(roster.running), len(roster.waiting), memory.pages.free, memory.cache.nbytes)

    def take_updates(self) -> list[tuple[int, Update]]:
        updates, self._updates = self._updates, []
        return updates

    def take_discarded(self) -> list[Batch]:
        discarded, self._discarded = self._discarded, []
        return discarded

    def take_masks(self) -> dict[Future[Any], int]:
        """Those newly asked of grammars. A sequence has no window without its mask, and no drafts without theirs."""
        masks, self._masks = self._masks, {}
        return masks

    def mask_is_overdue(self, number: int, mask: Future[Any]) -> None:
        """Until it comes, the sequence gives its slot to whoever needs one."""
        if (sequence := self._sequences.get(number)) and sequence.overdue is not mask:
            sequence.overdue, self._can_admit = mask, True

    def mask_has_come(self) -> None:
        self._can_admit = True

    def _look_ahead(self, sequence: Sequence, length: int, rows: int = 1) -> Future[Any] | None:
        if mask := sequence.look_ahead(length, rows):
            self._masks[mask] = sequence.number
        return mask

    @property
    def oldest(self) -> Batch | None:
        """The batch to finish next. It asks for no samples that nobody waits for."""
        if not self._flights:
            return None
        batch, waiters = self._flights[0].batch, self._flights[0].waiters
        entries = (e if e.sequence in waiters else e._replace(sampling=None) for e in batch.entries)
        return dataclasses.replace(batch, entries=tuple(entries))

    def next(self) -> Batch | None:
        """A batch to launch, or None if one must be settled first, or there is nothing to do."""
        while True:
            self._prepare()
            count = len(self._sequences)
            batch = self._moves() or self._rehearsal() or self._rows()
            if batch or len(self._sequences) == count:  # else a drafter has failed, and freed a slot
                return batch

    def _prepare(self) -> None:
        for sequence in list(self._roster.running):
            if sequence.pages and self._wants_rows(sequence):
                self._roster.make_room(sequence, min(self._drafting.most_rows, sequence.rows_left))
        while self._can_admit:
            self._can_admit = False
            for sequence in self._roster.admit():
                self._time(sequence, "queue_s")
                self._after_reading(sequence)

    def _launch(self, number: int, waiters: set[int], **fields: Any) -> Batch:
        batch = Batch(number=number, pages=self.memory.table, **fields)
        self._flights.append(_Flight(batch, waiters))
        for entry in batch.entries:
            sequence = self._sequences[entry.sequence]
            sequence.flights += 1
            self._roster.served(sequence)
        return batch

    def _moves(self) -> Batch | None:
        moves = self.memory.take_moves()
        return self._launch(next(self._batches), set(), moves=moves) if moves else None

    def _rehearsal(self) -> Batch | None:
        """The first request with edits compiles all the programs for them, by running each on no rows.

        Even that empties a slot's recurrent state, so they run in its own slot, before it has any.
        """
        sequence = next((s for s in self._roster.running if s.request.edits and not s.frontier), None)
        if not (sequence and self._unrehearsed):
            return None
        batch = Batch(
            number=next(self._batches),
            pages=self.memory.table,
            entries=(Entry(NO_SEQUENCE, Run(0, 0, 0, sequence.slot), sequence.tokens[:0]),),
            chunk=self._unrehearsed.pop(),
            edits=sequence.request.edits,
        )
        self._flights.append(_Flight(batch, set(), is_rehearsal=True))
        return batch

    def _rows(self) -> Batch | None:
        """One token for each answer comes first, then prompts, and then guesses for stages that would idle."""
        with_rows = [flight for flight in self._flights if flight.batch.entries]
        only_moves = self._flights and not with_rows  # they are soon over, and so are worth waiting for
        if len(with_rows) >= self._programs.depth or only_moves:
            return None
        running = self._roster.running
        answering = [s for s in running if self._wants_rows(s) and self._limit(s) > 0]
        confirmed = [s for s in answering if not s.speculation.windows]
        reader = next((s for s in running if s.is_reading), None)
        if reader and not (confirmed and self._windows_owed):
            return self._read(reader)
        if confirmed:
            self._windows_owed = max(0, self._windows_owed - 1)
            active = [s for s in running if self._wants_rows(s)]
            share = min(WINDOW, math.ceil(len(active) / self._programs.depth))  # so every stage has a window
            return self._window(_like_the_first(confirmed)[:share])
        return self._window(_like_the_first([s for s in answering if s.speculation.has_room])[:WINDOW])

    @staticmethod
    def _wants_rows(sequence: Sequence) -> bool:
        return sequence.is_answering and not (sequence.is_paused or sequence.awaits_mask)

    def _limit(self, sequence: Sequence) -> int:
        """The most rows that it can have in its next window."""
        return min(self._drafting.most_rows, sequence.rows_left, self.memory.room(sequence))

    def _read(self, sequence: Sequence) -> Batch:
        number, task = next(self._batches), sequence.request.task
        chunk = sequence.course.leg(sequence.committed).chunk
        entry = sequence.read(number)
        readout = task if isinstance(task, Readout) else None
        batch = self._launch(
            number,
            {sequence.number},
            entries=(entry,),
            chunk=chunk,
            readout=readout,
            edits=sequence.request.edits,
        )
        self.memory.publish(sequence, checkpoint=sequence.committed in sequence.marks)
        self._after_reading(sequence)
        self._can_admit = True  # some may have waited for these rows
        self._windows_owed = math.ceil(entry.run.length / _ROWS_FOR_A_WINDOW)
        return batch

    def _after_reading(self, sequence: Sequence) -> None:
        if sequence.is_reading:
            return
        if isinstance(sequence.request.task, Export):
            self.memory.export(sequence)
            return
        if sequence.known < sequence.end:
            sequence.mask = self._look_ahead(sequence, sequence.known)
        self._end_if_only_read(sequence)

    def _window(self, group: list[Sequence]) -> Batch | None:
        """Each has one row, and they share the rest for their drafts."""
        number, used = next(self._batches), 0
        entries: list[Entry] = []
        # A drafter writes at once, which would overtake the copy of a page that it has just been given.
        pages = None if any(flight.batch.moves for flight in self._flights) else self.memory.table
        for index, sequence in enumerate(group):
            left = len(group) - index  # this one, and those after it
            limit = min(self._limit(sequence), math.ceil((WINDOW - used) / left))
            try:
                entry = sequence.window(number, limit, used + left - 1, pages)
            except BaseException as error:  # a drafter is the user's code
                self.abort(sequence.number, error)
                continue
            if entry:
                entries.append(entry)
                used += entry.run.length
                self._look_ahead(sequence, sequence.frontier, entry.run.length)
        if not entries:
            return None
        waiters = {entry.sequence for entry in entries}
        return self._launch(number, waiters, entries=tuple(entries), edits=group[0].request.edits)

    def _time(self, sequence: Sequence, phase: str) -> None:
        sequence.seconds[phase] += self._clock - sequence.timed_to
        sequence.timed_to = self._clock

    def compiled(self, seconds: float) -> None:
        """Every sequence has waited for that."""
        self._clock += seconds
        for sequence in self._sequences.values():
            self._time(sequence, "compile_s")

    def settle(self, outcome: Outcome, seconds: float) -> None:
        """Take the outcome of the oldest batch, which came `seconds` after the one before."""
        if self._flights[0].is_rehearsal:
            self.compiled(seconds)
            seconds = 0.0
        self._clock += seconds
        for sequence in self._roster.running:
            if not sequence.is_paused:
                self._time(sequence, "decode_s" if sequence.is_answering and sequence.work else "prefill_s")
        flight = self._flights.popleft()
        self._measure(flight.batch, outcome, seconds)
        row = 0
        for entry in flight.batch.entries:
            own = slice(row, row + entry.run.length)
            row = own.stop
            if entry.sequence in flight.waiters:
                sequence = self._sequences[entry.sequence]
                sequence.flights -= 1
                sequence.counters["expert_hits"] += int(outcome.hits[own].sum())
                sequence.counters["expert_misses"] += int(outcome.misses[own].sum())
                sequence.counters["expert_swaps"] += outcome.swaps
                if entry.sampling:
                    if len(flight.batch.entries) > 1:
                        sequence.counters["windows_shared"] += 1
                    self._settle_window(sequence, outcome)
                else:
                    sequence.arrays += outcome.arrays
                    self._updates.append((sequence.number, Update(read=entry.run.length)))
                    self._end_if_only_read(sequence)
        for number, saved in outcome.exports.items():
            if exported := self._sequences.get(number):
                exported.arrays = [saved]
                self._end(exported)

    def _measure(self, batch: Batch, outcome: Outcome, seconds: float) -> None:
        rows = sum(entry.run.length for entry in batch.entries)
        before, self._before = self._before, None
        if outcome.choices:
            self._costs.observe_rows(rows, outcome.busy_s)
        if not (before and outcome.choices and len(self._roster.running) == 1):
            self._costs.interrupt()
            return
        verdict, carried = before
        windows = len(self._roster.running[0].speculation.windows)
        pace = None if verdict.held or verdict.lost else WindowKind.PLAIN
        if windows > max(carried, 1):  # a guess was launched
            pace = WindowKind.HELD if verdict.held else WindowKind.FRESH
        self._costs.observe_pace(rows, seconds, pace)

    def _settle_window(self, sequence: Sequence, outcome: Outcome) -> None:
        verdict = sequence.judge(outcome.choices[sequence.number])
        if sequence.is_over:
            self._end(sequence)
            return
        if verdict.lost:
            self._recall(sequence)
        sequence.mask = self._look_ahead(sequence, sequence.known)
        if sequence.request.ahead:
            self._updates.append((sequence.number, Update(tokens=tuple(sequence.unsent))))
            sequence.unsent.clear()
        if sequence.is_paused:
            self._can_admit = True
        elif len(self._roster.running) == 1:
            self._before = _LoneWindow(verdict, len(sequence.speculation.windows))

    def _end_if_only_read(self, sequence: Sequence) -> None:
        wants_more = sequence.known < sequence.end or isinstance(sequence.request.task, Export)
        if not (wants_more or sequence.is_reading or sequence.flights):
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        if sequence.request.keeps_answer and not sequence.error:
            self.memory.publish(sequence, checkpoint=True)
        self._roster.remove(sequence)
        del self._sequences[sequence.number]
        self._can_admit = True
        last = Update(error=sequence.error) if sequence.error else Update(summary=sequence.summary())
        self._updates.append((sequence.number, last._replace(tokens=tuple(sequence.unsent))))

    def _recall(self, sequence: Sequence) -> None:
        """Stop waiting for its batches. Rows of a prompt run all the same, since the prefix cache has them."""
        for flight in [flight for flight in self._flights if sequence.number in flight.waiters]:
            batch = flight.batch
            flight.waiters.remove(sequence.number)
            if batch.entries[0].sampling:
                sequence.work[batch.number] = sequence.work[batch.number]._replace(kind="discarded")
                if not flight.waiters:
                    self._flights.remove(flight)
                    self._discarded.append(batch)
        sequence.flights = 0
        sequence.start_at(sequence.committed)

    def fail(self, error: BaseException | None) -> None:
        """The oldest batch has failed, and may have taken the state with it.

        Those that it was for end with the error, if there is one. All others start again.
        """
        failed = self._flights[0]
        if error is not None:
            for number in [*failed.waiters, *(move.sequence for move in failed.batch.moves)]:
                self.abort(number, error)
        for sequence in list(self._roster.running):
            self._roster.remove(sequence)
            self._roster.add(sequence)
            sequence.arrays.clear()
        self._discarded += [flight.batch for flight in self._flights]
        self._flights.clear()
        self.memory.reset()
        self._can_admit = True
        self._before = None
