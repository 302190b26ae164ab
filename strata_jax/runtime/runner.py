"""Computing what the scheduler has decided: its batches, and its windows' drafts. One thread drives it."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strata_jax.base.notices import progress
from strata_jax.drafting.drafters import suffix_drafts
from strata_jax.drafting.policy import Proposal
from strata_jax.kernels.reference.sampling import SamplerSettings
from strata_jax.kernels.rows import Run
from strata_jax.models.state import Capacity
from strata_jax.runtime.mtp import MtpDrafter
from strata_jax.runtime.pipeline import Flight, Handover, Pipeline, StageInput
from strata_jax.runtime.sampler import Sampler, Sampling, first_rows, read_chunk, read_features
from strata_jax.scheduling.batch import (
    NO_SEQUENCE,
    Action,
    Batch,
    DraftBatch,
    DraftEntry,
    Entry,
    Move,
    Outcome,
    Sampled,
)

# XLA works on every row of a program, live or not. Each width costs a compile, so there are few.
_NARROW_WIDTHS = (64, 512, 2048)
_WARM_UP = Sampling(SamplerSettings(), seed=0, prompt_length=0, detokenize=lambda _: (None, None))
# A card's program samples for just one entry, so there is a second.
_NO_ROWS = (Entry.empty()._replace(samples=True),) * 2


def prefill_widths(chunk: int, platform: str) -> tuple[int, ...]:
    """The widths of the prefill programs, rising to `chunk`. The CPU's kernels skip dead rows, so one is enough."""
    narrow = () if platform == "cpu" else _NARROW_WIDTHS
    return *(width for width in narrow if 2 * width <= chunk), chunk


def _padded(parts: Sequence[np.ndarray], width: int) -> np.ndarray:
    padded, row = np.zeros((width, *parts[0].shape[1:]), parts[0].dtype), 0
    for part in parts:
        padded[row : row + len(part)] = part
        row += len(part)
    return padded


class Runner:
    """Runs batches, samples and drafts. It is in the last stage's process, so that logits need not travel."""

    def __init__(
        self, pipeline: Pipeline, mtp: MtpDrafter | None, capacity: Capacity, widths: Sequence[int]
    ) -> None:
        last = pipeline.stages[-1]
        assert last
        self.pipeline, self.mtp, self._last = pipeline, mtp, last
        self._capacity, self._widths = capacity, widths
        self._sampler = Sampler(last, pipeline.model.tokens.shape[0])
        self.samplings = {NO_SEQUENCE: _WARM_UP}  # of each sequence that generates, for as long as it does
        self._flights: dict[int, Flight] = {}
        self._warm_ups = itertools.count(-1, -1)  # the numbers of batches that the scheduler did not make

    def draft(self, batch: DraftBatch) -> dict[int, Proposal]:
        """Make one drafter's proposals for a window's sequences. Its failure ends only those that it was for."""
        if self.mtp and batch.source == self.mtp.source.name:
            try:
                with self.pipeline.memory.step(prefill=False):
                    return self.mtp.propose(batch.entries, batch.pages)
            except BaseException as error:
                return {entry.sequence: Proposal([], error=error) for entry in batch.entries}
        return {entry.sequence: self._draft_on_host(batch.source, entry) for entry in batch.entries}

    def _draft_on_host(self, source: str, entry: DraftEntry) -> Proposal:
        propose = suffix_drafts if source == "suffix" else self.samplings[entry.sequence].drafters[source]
        try:
            return propose(entry.tokens, entry.limit)
        except BaseException as error:  # it may be the user's code
            return Proposal([], error=error)

    def _width(self, batch: Batch) -> int:
        """The width of the narrowest program that holds a batch."""
        widths = self._widths if batch.chunk else self._capacity.windows
        return widths[bisect.bisect_left(widths, batch.chunk or sum(e.length for e in batch.entries))]

    def _stage_input(self, batch: Batch, width: int) -> StageInput:
        entries, table = batch.entries, self.pipeline.model.ngrams
        ngrams = [table.rows(e.tokens[: e.stop], e.start) for e in entries] if table else []
        prompt = entries[0] if batch.chunk else None
        embeddings = [e.embeddings for e in entries if e.embeddings is not None]
        readout = entries[0].readout if entries else None
        return StageInput(
            number=batch.number,
            moves=batch.moves,
            runs=[Run(e.start, e.length, e.committed, e.slot, e.rotary_shift) for e in entries],
            sequences=[e.sequence for e in entries],
            chunk=batch.chunk,
            pages=batch.pages,
            tokens=_padded([e.tokens[e.start : e.stop] for e in entries or [Entry.empty()]], width),
            ngrams=_padded(ngrams, width) if ngrams else None,
            watch=readout.layers if readout and readout.kind in ("hidden", "routing") else None,
            edits=batch.edits,
            embeddings=_padded(embeddings, width) if embeddings else None,
            is_read=bool(not batch.chunk or readout or self.mtp or self._last.cache.is_partial),
            next_ngrams=table.rows(prompt.tokens[: prompt.stop + width], prompt.stop)
            if table and prompt
            else None,
        )

    def launch(self, batch: Batch) -> None:
        """Start a batch on the front stages. Batches are finished in the order of their launch, or discarded."""
        self._flights[batch.number] = self.pipeline.launch(self._stage_input(batch, self._width(batch)))

    def discard(self, number: int) -> None:
        if flight := self._flights.pop(number, None):
            self.pipeline.discard(flight)

    def finish(self, batch: Batch) -> Outcome:
        """Run the last stage, and then sample and read out."""
        flight, entries = self._flights.pop(batch.number), batch.entries
        handover = self.pipeline.wait_for_front(flight)
        sampled: dict[int, Sampled] = {}
        with self._last.running():
            if batch.moves and self.mtp:
                self.mtp.catch_up()
            draws = self._sampler.fused(entries, self.samplings)
            handover, output = self.pipeline.run_last(flight, handover, list(draws.values()))
            if output is not None and self.mtp:
                self.mtp.follow(flight.batch.tokens, output.hidden, flight.rows)
            if output is not None and output.logits is not None:
                sampled = self._sampler.sample(entries, self.samplings, output, draws)
            readouts = self._read_out(entries, sampled, flight, handover)
        return Outcome(handover.stats, sampled, readouts, handover.exports)

    def _read_out(
        self, entries: Sequence[Entry], sampled: Mapping[int, Sampled], flight: Flight, handover: Handover
    ) -> dict[int, Any]:
        readouts, features = {}, None
        for row, entry in first_rows(entries):
            if entry.readout and entry.readout.kind == "features":
                if features is None:
                    features = read_features(handover.hidden, flight.rows, self._last)
                final = len(sampled[entry.sequence].tokens) if entry.samples else entry.length
                readouts[entry.sequence] = features[row : row + final].copy()
            elif entry.readout:
                readouts[entry.sequence] = read_chunk(entry, flight.rows, handover, self._last)
        return readouts

    def warm_up(self, *, moves: bool) -> None:
        """Compile the programs that a lone request needs, by running them on no rows."""
        plans: list[tuple[int, dict[str, Any]]] = [
            (0, {"moves": (Move(Action.RESET),)}),
            *((width, {"entries": (Entry.empty(),), "chunk": width}) for width in reversed(self._widths)),
            (self._capacity.windows[0], {"entries": _NO_ROWS}),
        ]
        if moves:
            of_a_page = Move(Action.SAVE, pages=(0,)), Move(Action.LOAD, pages=(0,))
            of_a_slot = Move(Action.SAVE, slot=0), Move(Action.LOAD, slot=0)
            plans.append((0, {"moves": (*of_a_page, *of_a_slot, Move(Action.FORGET))}))
        self._compile(plans, self.mtp)
        for stage in filter(None, self.pipeline.stages):
            stage.note_warm()

    def warm_up_windows(self, widths: Sequence[int]) -> None:
        """Compile wider windows. That changes no state, so sequences may be running."""
        self._compile([(width, {"entries": _NO_ROWS}) for width in widths], None)

    def _compile(self, plans: Sequence[tuple[int, dict[str, Any]]], mtp: MtpDrafter | None) -> None:
        """Run batches with these widths and fields. The stages compile side by side."""
        pages = np.zeros((self._capacity.slots, self._capacity.pages_per_sequence), np.int32)
        batches = {
            Batch(number=next(self._warm_ups), pages=pages, **fields): width for width, fields in plans
        }
        programs = sum(bool(batch.entries) for batch in batches) * sum(map(bool, self.pipeline.stages))
        with progress("compiling", programs + bool(mtp)) as advance:
            try:
                for batch, width in batches.items():
                    given = self._stage_input(batch, width)
                    self._flights[batch.number] = self.pipeline.launch(given, lambda: advance(1))
                for batch in batches:
                    self.finish(batch)
            finally:
                for batch in batches:
                    self.discard(batch.number)
            if mtp:
                mtp.warm_up(pages)
                advance(1)
