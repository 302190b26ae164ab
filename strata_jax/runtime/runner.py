"""Running the scheduler's batches. One thread drives it.

On several hosts, the process with the last stage leads: the sampler and the drafters are there, so their
results need not travel. It sends each batch's orders to the others, which follow.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from strata_jax.base.notices import progress
from strata_jax.distributed.peers import Peers
from strata_jax.drafting.drafters import DraftSource, Lead
from strata_jax.kernels.reference.sampling import SamplerSettings
from strata_jax.kernels.rows import WINDOW, Run
from strata_jax.models.state import Capacity, Saved
from strata_jax.residency.repacking import Repacker
from strata_jax.runtime.pipeline import Flight, Orders, Parcel, Pipeline
from strata_jax.runtime.sampler import Sampler, read_out
from strata_jax.runtime.timeline import Interval, Timeline, Work
from strata_jax.scheduling.batch import NO_SEQUENCE, Action, Batch, Entry, Move, Outcome, Sampling

# XLA works on every row of a program, live or not. Each width costs a compile, so there are few.
_NARROW_WIDTHS = (64, 512, 2048)


def prefill_widths(chunk: int, platform: str) -> tuple[int, ...]:
    """The widths of the prefill programs, rising to `chunk`. The CPU's kernels skip dead rows, so one is enough."""
    narrow = () if platform == "cpu" else _NARROW_WIDTHS
    return *(width for width in narrow if 2 * width <= chunk), chunk


def _padded(parts: Sequence[np.ndarray], width: int) -> np.ndarray:
    joined = np.concatenate(parts)
    return np.concatenate([joined, np.zeros((width - len(joined), *joined.shape[1:]), joined.dtype)])


class Runner:
    def __init__(
        self,
        pipeline: Pipeline,
        sources: Sequence[DraftSource],
        repacker: Repacker | None,
        capacity: Capacity,
        widths: Sequence[int],
        peers: Peers | None,
        leader: int,
    ) -> None:
        self.pipeline, self.sources, self.repacker, self.capacity = pipeline, sources, repacker, capacity
        self._widths, self.peers, self._leader = widths, peers, leader
        last = pipeline.posts[-1]
        self._sampler = Sampler(last.stage, pipeline.model.tokens.shape[0]) if last else None
        self._flights: dict[int, Flight] = {}
        self._intervals: dict[int, dict[int, list[Interval]]] = {}  # by sequence, then by batch
        self._messages = map("message {}".format, itertools.count())
        self._rehearsals = itertools.count(-1, -1)  # the numbers of batches that the scheduler did not make

    @property
    def leads(self) -> bool:
        return self._sampler is not None

    @property
    def has_followers(self) -> bool:
        return self.leads and self.peers is not None

    def _orders(self, batch: Batch) -> Orders:
        width = self._widths[bisect.bisect_left(self._widths, batch.chunk)] if batch.chunk else WINDOW
        so_far = [(e.tokens[: e.run.start + e.run.length], e.run.start) for e in batch.entries]
        table, ngrams = self.pipeline.model.ngrams, None
        if table and so_far:
            ngrams = _padded([table.rows(tokens, start) for tokens, start in so_far], width)
        watched = batch.readout and batch.readout.kind in ("hidden", "routing")
        return Orders(
            number=batch.number,
            moves=batch.moves,
            runs=[entry.run for entry in batch.entries],
            sequences=[entry.sequence for entry in batch.entries],
            chunk=batch.chunk,
            pages=batch.pages,
            tokens=_padded([np.zeros(0, np.int32), *(tokens[start:] for tokens, start in so_far)], width),
            ngrams=ngrams,
            watch=batch.readout.layers if batch.readout and watched else None,
            edits=batch.edits,
        )

    def launch(self, batch: Batch, on_stage: Callable[[], object] | None = None) -> None:
        """Batches are finished in the order of their launch, or discarded."""
        orders = self._orders(batch)
        self._tell("launch", orders)
        self._flights[batch.number] = self._start(orders, on_stage)

    def _start(self, orders: Orders, on_stage: Callable[[], object] | None = None) -> Flight:
        if orders.chunk:
            self.hurry()
        flight = self.pipeline.launch(orders, on_stage)
        for sequence in orders.sequences:
            self._intervals.setdefault(sequence, {})[orders.number] = flight.intervals
        return flight

    def finish(self, batch: Batch) -> Outcome:
        """Run the last stage, and what follows it."""
        last, flight = self.pipeline.posts[-1], self._flights.pop(batch.number)
        assert last and self._sampler
        parcel = self.pipeline.arrive(flight)
        with last.stage.running():
            if batch.moves:
                for source in self.sources:
                    source.catch_up()
            draw = self._sampler.fused(batch.entries[0]) if batch.entries else None
            output = self.pipeline.run_last(flight, parcel, draw)
            choices, arrays = {}, []
            if output is not None:
                for source in self.sources:
                    source.follow(flight.orders.tokens, output.hidden, flight.rows)
                if output.logits is not None:
                    choices = self._sampler.choose(batch.entries, output)
            if batch.readout:
                arrays = [read_out(batch.readout, batch.entries[0], flight.rows, parcel, last.stage)]
        if choices and flight.count:
            self.rest()
        counts = {name: parcel[name] for name in ("busy_s", "hits", "misses", "swaps")}
        return Outcome(**counts, choices=choices, arrays=arrays, exports=_exports(parcel))

    def discard(self, number: int) -> None:
        if flight := self._flights.pop(number, None):
            self.pipeline.discard(flight)
            self._tell("discard", number)

    def hurry(self) -> None:
        """Someone is waiting for a first token, so no core is spent on repacking until `rest`."""
        if self.repacker:
            self.repacker.pause()

    def rest(self) -> None:
        if self.repacker:
            self.repacker.resume()

    def timeline(self, sequence: int, work: Iterable[Work]) -> Timeline:
        """Call it once for every sequence that ends."""
        return Timeline.of(work, self._intervals.pop(sequence, {}))

    def warm_up(self, *, moves: bool) -> None:
        """Compile the programs, by running them on no rows. The stages compile side by side."""
        pages = np.zeros((self.capacity.slots, self.capacity.pages_per_sequence), np.int32)
        nothing = Entry(NO_SEQUENCE, Run(0, 0, 0), np.zeros(0, np.int32))
        sampled = nothing._replace(sampling=Sampling(SamplerSettings(), seed=0, prompt_length=0))
        plans: list[dict[str, Any]] = [
            {"moves": (Move(Action.RESET),)},
            *({"entries": (nothing,), "chunk": width} for width in reversed(self._widths)),
            # The stage's own program may sample for a first entry, so there is a second.
            {"entries": (nothing, sampled)},
        ]
        if moves:
            of_a_page = Move(Action.SAVE, pages=(0,)), Move(Action.LOAD, pages=(0,))
            of_a_slot = Move(Action.SAVE, slot=0), Move(Action.LOAD, slot=0)
            plans.append({"moves": (*of_a_page, *of_a_slot, Move(Action.FORGET))})
        batches = [Batch(number=next(self._rehearsals), pages=pages, **plan) for plan in plans]
        drafters = [source for source in self.sources if source.state]
        programs = sum(bool(batch.entries) for batch in batches) * sum(map(bool, self.pipeline.posts))
        with progress("compiling", programs + len(drafters)) as advance:
            try:
                for batch in batches:
                    self.launch(batch, lambda: advance(1))
                for batch in batches:
                    self.finish(batch)
            finally:
                for batch in batches:
                    self.discard(batch.number)
            for source in drafters:
                source.propose(Lead(np.zeros(2, np.int32), verified=0, pages=pages), 1)
                advance(1)

    def _tell(self, kind: str, content: Any) -> None:
        if self.peers and self.leads:
            name = next(self._messages)
            for process in range(jax.process_count()):
                if process != self._leader:
                    self.peers.send(name, process, [kind, content])

    def report(self, news: Any) -> None:
        """Pass plain data on to the other hosts."""
        self._tell("news", news)

    def follow(self) -> Iterator[Any]:
        """Do as the leader says, and yield what it reports. It ends in an error, once either has gone."""
        assert self.peers
        for name in self._messages:
            kind, content = self.peers.receive(name, self._leader)
            self._flights = {n: f for n, f in self._flights.items() if f.latest and not f.latest.done()}
            if kind == "launch":
                orders = Orders.of(content)
                self._flights[orders.number] = self._start(orders)
            elif kind == "discard":
                self.discard(content)
            else:
                yield content

    def close(self) -> None:
        if self.peers:
            self.peers.close()  # first, since it ends the stages' waits for other hosts
        self.pipeline.close()
        if self.repacker:
            self.repacker.close()


def _exports(parcel: Parcel) -> dict[int, Saved]:
    exports: dict[int, Saved] = {}
    for sequence, saved in parcel["exports"]:
        exports.setdefault(sequence, {}).update(saved)
    return exports
