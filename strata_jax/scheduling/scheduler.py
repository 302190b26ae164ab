"""What runs next. It has no threads, devices, clocks or callbacks, so that it can be searched and simulated.

Batches are settled in the order in which `next` gave them, but for those that `take_discarded` names. A
`DraftBatch` is settled at once, before any other call: the window that it is for is still being formed.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from strata_jax.drafting.policy import Costs, Drafting, DraftSource, Policy, Proposal, WindowKind
from strata_jax.drafting.speculation import Verdict
from strata_jax.scheduling.admission import Admission
from strata_jax.scheduling.batch import Batch, DraftBatch, Entry, Outcome, Programs, WantedMasks
from strata_jax.scheduling.memory import Memory
from strata_jax.scheduling.request import Export, Generate, Request, Update
from strata_jax.scheduling.sequence import Sequence

# Answers get a window for each this many rows of a prompt: about a twentieth of the time.
_ROWS_FOR_A_WINDOW = 64
_DISK_BOUND = 0.5  # of a window's time


@dataclasses.dataclass(eq=False)
class _Launched:
    batch: Batch
    waiters: set[int]  # the sequences that still want it
    compiles: bool = False  # it is the first to run its program


class _OpenWindow(NamedTuple):
    """A window whose drafts are still being gathered."""

    members: list[Sequence]
    width: int
    sources: Iterator[DraftSource]  # that have yet to be asked


class _LoneWindow(NamedTuple):
    """A window of a sequence that had the stages to itself."""

    verdict: Verdict
    carried: int  # its windows that stayed in flight


class Load(NamedTuple):
    running: int
    waiting: int
    free_pages: int
    cached_bytes: int


def _of_one_variant(sequences: list[Sequence]) -> list[Sequence]:
    """Keep the sequences that have the first one's edits. A program with edits could round a plain row differently."""
    return [s for s in sequences if s.request.variant == sequences[0].request.variant]


class Scheduler:
    """Forms batches from the sequences, with `next`, and takes their outcomes, with `settle`."""

    def __init__(self, memory: Memory, programs: Programs, drafting: Drafting) -> None:
        self.memory, self._programs, self._drafting = memory, programs, drafting
        self._costs = Costs(programs.depth, programs.expert_chance)
        self._sequences: dict[int, Sequence] = {}
        self._admission = Admission(memory, self._recall)
        self._launched: collections.deque[_Launched] = collections.deque()
        self._open: _OpenWindow | None = None
        self._batches = itertools.count()
        self._can_admit = False  # whether anything has happened that could let another in
        self._windows_owed = 0
        self._cold = [0, *programs.lengths]  # `Batch.chunk` of each program with edits that has never run
        # The widths of the windows that have run, without edits and with them.
        self._warm = {has_edits: {programs.windows[0]} for has_edits in (False, True)}
        self._before: _LoneWindow | None = None  # the last batch, if it was one
        self._clock = 0.0  # all the seconds that it has been told of
        self._updates: list[tuple[int, Update]] = []
        self._discarded: list[Batch] = []
        self._mask_requests: list[WantedMasks] = []

    def add(self, number: int, request: Request) -> None:
        """Queue a request. Numbers rise with arrival."""
        own = request.task.drafters if isinstance(request.task, Generate) else ()
        drafting = self._drafting._replace(sources=(*map(DraftSource, own), *self._drafting.sources))
        sequence = Sequence(number, request, self._programs, Policy(drafting, self._costs))
        sequence.timed_to = self._clock
        self._sequences[number] = sequence
        if not self.memory.cache.budget.checkpoint:
            sequence.marks.clear()
        self._admission.add(sequence)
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
        """How busy the engine is. This only reads, so any thread may call it."""
        admission, memory = self._admission, self.memory
        return Load(len(admission.running), len(admission.waiting), memory.pages.free, memory.cache.nbytes)

    @property
    def cold_windows(self) -> list[int]:
        """The widths of the plain windows that have yet to be compiled."""
        return [width for width in self._programs.windows if width not in self._warm[False]]

    def take_updates(self) -> list[tuple[int, Update]]:
        updates, self._updates = self._updates, []
        return updates

    def take_discarded(self) -> list[Batch]:
        discarded, self._discarded = self._discarded, []
        return discarded

    def take_mask_requests(self) -> list[WantedMasks]:
        requests, self._mask_requests = self._mask_requests, []
        return [request for request in requests if request.sequence in self._sequences]

    def mask_is_overdue(self, number: int) -> None:
        """Note that a sequence's grammar is slow. It may be preempted until its mask comes."""
        if (sequence := self._sequences.get(number)) and not sequence.mask_is_overdue:
            sequence.mask_is_overdue = self._can_admit = True

    def mask_has_come(self, number: int) -> None:
        if sequence := self._sequences.get(number):
            sequence.awaits_mask = sequence.mask_is_overdue = False
            self._can_admit = True

    def _request_masks(self, sequence: Sequence, length: int, rows: int = 1, *, blocks: bool) -> None:
        task = sequence.request.task
        if isinstance(task, Generate) and task.has_grammar:
            self._mask_requests.append(WantedMasks(sequence.number, sequence.tokens[:length], rows, blocks))
            sequence.awaits_mask |= blocks

    @property
    def oldest(self) -> Batch | None:
        """The batch to finish next. It asks for nothing that nobody waits for."""
        if not self._launched:
            return None
        batch, waiters = self._launched[0].batch, self._launched[0].waiters
        if len(waiters) == len(batch.entries):
            return batch
        entries = (
            e if e.sequence in waiters else e._replace(samples=False, readout=None) for e in batch.entries
        )
        return dataclasses.replace(batch, entries=tuple(entries))

    def next(self) -> Batch | DraftBatch | None:
        """Work for the runner, or None if a batch must be settled first, or there is nothing to do."""
        if window := self._open:
            work = self._gather_drafts(window) or self._close_window(window)
            has_freed_a_slot = any(s.is_over for s in window.members)  # through a drafter's failure
            if work or not has_freed_a_slot:
                return work
        if self._is_full and not self._can_admit:
            return self._moves()
        self._prepare()
        return self._moves() or self._warm_up() or self._rows()

    @property
    def _is_full(self) -> bool:
        """Whether every stage has rows."""
        return sum(bool(launched.batch.entries) for launched in self._launched) >= self._programs.depth

    def _prepare(self) -> None:
        rows = self._drafting.most_rows
        for sequence in list(self._admission.running):
            if self.memory.room(sequence) < rows and sequence.pages and self._wants_rows(sequence):
                self._admission.make_room(sequence, min(rows, sequence.rows_left))
        while self._can_admit:
            self._can_admit = False
            for sequence in self._admission.admit():
                self._time(sequence, "queue_s")
                self._after_prefill(sequence)

    def _launch(self, number: int, **fields: Any) -> Batch:
        batch = Batch(number=number, pages=self.memory.table, **fields)
        compiles = not batch.chunk and self._width_of(batch) not in self._warm[bool(batch.edits)]
        self._launched.append(_Launched(batch, {entry.sequence for entry in batch.entries}, compiles))
        for entry in batch.entries:
            sequence = self._sequences[entry.sequence]
            sequence.flights += 1
            self._admission.served(sequence)
        return batch

    def _width_of(self, window: Batch) -> int:
        return self._programs.window_for(sum(entry.length for entry in window.entries))

    def _moves(self) -> Batch | None:
        moves = self.memory.take_moves()
        return self._launch(next(self._batches), moves=moves) if moves else None

    def _warm_up(self) -> Batch | None:
        """The first request with edits compiles the programs that it needs alone, by running each on no rows.

        Even that empties a slot's recurrent state, so they run in its own slot, before it has any.
        """
        sequence = next((s for s in self._admission.running if s.request.edits and not s.frontier), None)
        if not (sequence and self._cold):
            return None
        batch = Batch(
            number=next(self._batches),
            pages=self.memory.table,
            entries=(Entry.empty(sequence.slot),),
            chunk=self._cold.pop(),
            edits=sequence.request.edits,
        )
        self._launched.append(_Launched(batch, set(), compiles=True))
        return batch

    def _rows(self) -> Batch | DraftBatch | None:
        """Form a batch: first a token for each answer, then prefill, then guesses for stages that would idle."""
        # Moves are soon over, and so are worth waiting for.
        only_moves = self._launched and not any(launched.batch.entries for launched in self._launched)
        if self._is_full or only_moves:
            return None
        running, width = self._admission.running, self._programs.windows[-1]
        active = [s for s in running if self._wants_rows(s)]
        decoding = [s for s in active if self._most_rows(s) > 0]
        confirmed = [s for s in decoding if not s.is_guessing]
        prefilling = next((s for s in running if s.is_prefilling), None)
        if prefilling and not (confirmed and self._windows_owed):
            return self._prefill(prefilling)
        if confirmed:
            # Every stage gets a window, unless all would wait for one disk: rows in one window share their reads.
            windows = self._programs.depth
            if self._costs.disk_share > _DISK_BOUND:
                if any(launched.batch.entries and not launched.batch.chunk for launched in self._launched):
                    return None
                windows = 1
            self._windows_owed = max(0, self._windows_owed - 1)
            share = min(width, math.ceil(len(active) / windows))
            return self._open_window(_of_one_variant(confirmed)[:share])
        return self._open_window(_of_one_variant([s for s in decoding if s.speculation.has_room])[:width])

    @staticmethod
    def _wants_rows(sequence: Sequence) -> bool:
        return sequence.is_decoding and not (sequence.is_paused or sequence.awaits_mask)

    def _most_rows(self, sequence: Sequence) -> int:
        """The most rows that a sequence can have in its next window."""
        return min(self._drafting.most_rows, sequence.rows_left, self.memory.room(sequence))

    def _prefill(self, sequence: Sequence) -> Batch:
        number, chunk = next(self._batches), sequence.positions.stretch(sequence.committed).chunk
        entry = sequence.prefill(number)
        batch = self._launch(number, entries=(entry,), chunk=chunk, edits=sequence.request.edits)
        self.memory.publish(sequence, checkpoint=sequence.committed in sequence.marks)
        self._after_prefill(sequence)
        self._can_admit = True  # some may have waited for these rows
        self._windows_owed = math.ceil(entry.length / _ROWS_FOR_A_WINDOW)
        return batch

    def _after_prefill(self, sequence: Sequence) -> None:
        if sequence.is_prefilling:
            return
        if isinstance(sequence.request.task, Export):
            self.memory.export(sequence)
            return
        if sequence.known < sequence.end:
            self._request_masks(sequence, sequence.known, blocks=True)
        self._end_if_only_prefilled(sequence)

    def _open_window(self, group: list[Sequence]) -> Batch | DraftBatch | None:
        members = [s for s in group if s.policy.begin(s.speculation.chance if s.is_guessing else None)]
        if not members:
            return None
        # Drafts may fill a wider window than the members need, but are not worth compiling one.
        width = max(self._programs.window_for(len(members)), *self._warm[bool(members[0].request.edits)])
        sources = dict.fromkeys(source for s in members for source in s.policy.sources)
        # The free ones come first, since a costly one is asked only if it could do better.
        self._open = window = _OpenWindow(
            members, width, iter(sorted(sources, key=lambda source: source.cost))
        )
        return self._gather_drafts(window) or self._close_window(window)

    def _gather_drafts(self, window: _OpenWindow) -> DraftBatch | None:
        """What the window wants of the next drafter that it wants anything of."""
        members, width = [s for s in window.members if not s.is_over], window.width
        for source in window.sources if members else ():
            # A drafter writes its state at once, which would overtake the copy of a page that it has just been given.
            if source.has_state and any(launched.batch.moves for launched in self._launched):
                continue
            # Free drafts may fill rows that others leave. Costly ones are made only for a sequence's own share.
            share = math.ceil(width / len(members)) if source.cost else width - len(members) + 1
            entries = []
            for s in members:
                room = min(self._most_rows(s), share) - (0 if s.is_guessing else 1)
                if limit := s.policy.drafts_wanted(source, room, others=len(members) - 1):
                    entries.append(s.draft_entry(limit))
            if entries:
                return DraftBatch(source.name, tuple(entries), self.memory.table)
        return None

    def settle_drafts(self, batch: DraftBatch, proposals: Mapping[int, Proposal]) -> None:
        """Take a drafter's proposals, by sequence. One that is left out could not be asked at present."""
        if seconds := max((proposal.seconds for proposal in proposals.values()), default=0):
            source = next(each for each in self._drafting.sources if each.name == batch.source)
            self._costs.observe_draft(source, seconds)
        for entry in batch.entries:
            if proposal := proposals.get(entry.sequence):
                if proposal.error:
                    self.abort(entry.sequence, proposal.error)
                else:
                    self._sequences[entry.sequence].policy.consider(
                        batch.source, entry.tokens, entry.limit, proposal
                    )

    def _close_window(self, window: _OpenWindow) -> Batch | None:
        """Launch a window in which each member has one row, and the other rows are shared among their drafts."""
        self._open, members = None, [s for s in window.members if not s.is_over]
        number, used = next(self._batches), 0
        entries: list[Entry] = []
        for index, sequence in enumerate(members):
            left = len(members) - index  # this one, and those after it
            limit = min(self._most_rows(sequence), math.ceil((window.width - used) / left))
            if entry := sequence.decode(number, limit, others=used + left - 1):
                entries.append(entry)
                used += entry.length
                self._request_masks(sequence, entry.stop, entry.length, blocks=False)
        return (
            self._launch(number, entries=tuple(entries), edits=members[0].request.edits) if entries else None
        )

    def _time(self, sequence: Sequence, phase: str) -> None:
        sequence.seconds[phase] += self._clock - sequence.timed_to
        sequence.timed_to = self._clock

    def compiled(self, seconds: float, windows: Iterable[int] = ()) -> None:
        """Charge this time to every sequence's wait for compilation, after which these `windows` are ready."""
        self._warm[False].update(windows)
        self._clock += seconds
        for sequence in self._sequences.values():
            self._time(sequence, "compile_s")

    def settle(self, outcome: Outcome, seconds: float) -> None:
        """Take the outcome of the oldest batch, which came `seconds` after the one before."""
        launched = self._launched.popleft()
        batch, entries = launched.batch, launched.batch.entries
        if launched.compiles:
            self.compiled(seconds)
            if not batch.chunk:
                self._warm[bool(batch.edits)].add(self._width_of(batch))
            self._before = None
            self._costs.interrupt()
        else:
            self._clock += seconds
            self._measure(sum(entry.length for entry in entries), outcome, seconds)
        for sequence in self._admission.running:
            if not sequence.is_paused:
                self._time(sequence, "decode_s" if sequence.is_decoding and sequence.work else "prefill_s")
        for entry, stop in zip(entries, itertools.accumulate(entry.length for entry in entries), strict=True):
            if entry.sequence in launched.waiters:
                self._settle_entry(
                    entry, slice(stop - entry.length, stop), outcome, is_shared=len(entries) > 1
                )
        for number, saved in outcome.exports.items():
            if exported := self._sequences.get(number):
                exported.record(0, saved)
                self._end(exported)

    def _settle_entry(self, entry: Entry, rows: slice, outcome: Outcome, *, is_shared: bool) -> None:
        sequence = self._sequences[entry.sequence]
        sequence.flights -= 1
        misses = sum(outcome.stats.misses[rows])
        sequence.counters["expert_hits"] += entry.length * outcome.stats.chosen - misses
        sequence.counters["expert_misses"] += misses
        sequence.counters["expert_swaps"] += outcome.stats.swaps
        sequence.counters["windows_shared"] += is_shared
        if entry.readout:
            sequence.record(entry.start, outcome.readouts[entry.sequence])
        if entry.samples:
            self._settle_window(sequence, outcome)
        else:
            self._updates.append((sequence.number, Update(prefilled=entry.length)))
            self._end_if_only_prefilled(sequence)

    def _measure(self, rows: int, outcome: Outcome, seconds: float) -> None:
        before, self._before = self._before, None
        if outcome.sampled:
            self._costs.observe_rows(rows, outcome.stats.busy_s, outcome.stats.disk_s)
        if self._programs.depth == 1:  # the rest is about guesses
            return
        if not (before and outcome.sampled and len(self._admission.running) == 1):
            self._costs.interrupt()
            return
        verdict, carried = before
        windows = len(self._admission.running[0].speculation.windows)
        kind = None if verdict.held or verdict.lost else WindowKind.PLAIN
        if windows > max(carried, 1):  # a guess was launched
            kind = WindowKind.HELD if verdict.held else WindowKind.FRESH
        self._costs.observe_interval(rows, seconds, kind)

    def _settle_window(self, sequence: Sequence, outcome: Outcome) -> None:
        verdict = sequence.judge(outcome.sampled[sequence.number])
        if sequence.is_over:
            self._end(sequence)
            return
        if verdict.lost:
            self._recall(sequence)
        self._request_masks(sequence, sequence.known, blocks=True)
        if sequence.request.ahead:
            self._updates.append((sequence.number, Update(tokens=tuple(sequence.unsent))))
            sequence.unsent.clear()
        if sequence.is_paused:
            self._can_admit = True
        elif len(self._admission.running) == 1:
            self._before = _LoneWindow(verdict, len(sequence.speculation.windows))

    def _end_if_only_prefilled(self, sequence: Sequence) -> None:
        wants_more = sequence.known < sequence.end or isinstance(sequence.request.task, Export)
        if not (wants_more or sequence.is_prefilling or sequence.flights):
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        if sequence.request.keeps_answer and not sequence.error:
            self.memory.publish(sequence, checkpoint=True)
        self._admission.remove(sequence)
        del self._sequences[sequence.number]
        self._can_admit = True
        last = Update(error=sequence.error) if sequence.error else Update(summary=sequence.summary())
        self._updates.append((sequence.number, last._replace(tokens=tuple(sequence.unsent))))

    def _recall(self, sequence: Sequence) -> None:
        """Stop waiting for a sequence's batches. Rows of a prompt still run, since the prefix cache has them."""
        for launched in [launched for launched in self._launched if sequence.number in launched.waiters]:
            batch = launched.batch
            launched.waiters.remove(sequence.number)
            if batch.entries[0].samples:
                sequence.work[batch.number] = sequence.work[batch.number]._replace(kind="discarded")
                if not launched.waiters:
                    self._launched.remove(launched)
                    self._discarded.append(batch)
        sequence.flights = 0
        sequence.start_at(sequence.committed)

    def fail(self, error: BaseException | None) -> None:
        """The oldest batch has failed, and may have taken the state with it.

        Those that it was for end with the error, if there is one. All others start again.
        """
        failed = self._launched[0]
        if error is not None:
            for number in [*failed.waiters, *(move.sequence for move in failed.batch.moves)]:
                self.abort(number, error)
        for sequence in list(self._admission.running):
            self._admission.remove(sequence)
            self._admission.add(sequence)
        self._discarded += [launched.batch for launched in self._launched]
        self._launched.clear()
        self.memory.reset()
        self._can_admit = True
        self._before = None
