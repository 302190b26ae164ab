"""Moving batches through the stages.

Each front stage has a thread, and takes its work in the order given. The thread that launches runs the last
stage. On several hosts, the process with the last stage leads: it sends each batch to the others, and every
process runs the stages that it has.
"""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.distributed.peers import Peers
from strata_jax.kernels.host_kv import KVCounts
from strata_jax.kernels.rows import Rows, Run
from strata_jax.models.model import Model, Output
from strata_jax.models.state import Saved
from strata_jax.residency.host_memory import HostMemory
from strata_jax.runtime.draws import HostDraw
from strata_jax.runtime.stage import Stage
from strata_jax.runtime.state import HostCache, Shapes, StateLost
from strata_jax.runtime.timeline import Interval, Timeline
from strata_jax.scheduling.batch import Edits, Move, PageTable, Stats
from strata_jax.scheduling.request import Update, Work


class StageInput(NamedTuple):
    """As much of a batch as a stage needs: its own rows, and not its sequences' whole histories."""

    number: int
    moves: Sequence[Move]
    runs: Sequence[Run]
    sequences: Sequence[int]  # of the runs
    chunk: int
    pages: PageTable
    tokens: Int[np.ndarray, " T"]  # as many as the program has rows
    ngrams: Int[np.ndarray, "T heads"] | None  # rows of their table
    watch: Sequence[int] | None  # the layers whose residual is wanted, along with the routing
    edits: Edits | None
    embeddings: Float[np.ndarray, "T *C d"] | None = None  # in place of the tokens'
    is_read: bool = True  # whether anybody wants the last layer's output or routing
    next_ngrams: Int[np.ndarray, "rows heads"] | None = None  # of the prompt's next chunk


class Broadcast(NamedTuple):
    """One message from the leader to the other hosts."""

    launch: StageInput | None = None
    discard: int | None = None  # a batch's number
    arrivals: Mapping[int, str] = {}  # the digest of each new sequence's request
    updates: Sequence[tuple[int, Update]] = ()


class Handover(NamedTuple):
    """What one stage gives the next, with what the stages so far have gathered."""

    hidden: Any  # the residual: on a device, or in NumPy. None before the embedding
    stats: Stats
    exports: Mapping[int, Saved] = {}  # by sequence
    kept: tuple[np.ndarray, ...] = ()  # the residual after each watched layer
    routing: tuple[tuple[np.ndarray, ...], ...] = ()  # each stage's experts and weights, if watched


class _Delivery(NamedTuple):
    """A handover to another host, or why there is none. That of a discarded batch is empty."""

    handover: Handover | None = None
    failure: str | None = None
    state_is_lost: bool = False


@dataclasses.dataclass(eq=False)
class Flight:
    """A batch on its way through this process's stages."""

    batch: StageInput
    rows: Rows
    count: int  # of live rows
    on_stage: Callable[[], object] | None  # is called each time that a stage has run the rows
    latest: Future[Handover | None] | None = None  # from the last of this process's front stages
    is_discarded: bool = False
    intervals: list[Interval] = dataclasses.field(default_factory=list)


class Pipeline:
    """This process's stages, their threads, and the links to the stages of other processes."""

    def __init__(
        self,
        model: Model,
        stages: Sequence[Stage | None],
        host_caches: Mapping[int, HostCache],
        processes: Sequence[int],
        peers: Peers | None,
        memory: HostMemory,
        *,
        through_host: bool,
    ) -> None:
        """`stages` has None for the stages of other processes. `through_host` avoids copies between devices."""
        self.model, self.peers, self.memory = model, peers, memory
        self.stages, self.host_caches = list(stages), host_caches  # both by the index of the stage
        self._processes, self._through_host = processes, through_host
        self._threads = [
            ThreadPoolExecutor(1, f"strata-stage{i}", jax_settings.pin_thread) for i in range(len(stages) - 1)
        ]
        self._intervals: dict[int, dict[int, list[Interval]]] = {}  # by sequence, then by batch
        self._asked_ahead = np.zeros(0, int)  # rows of the n-gram table
        self._broadcasts = map("message {}".format, itertools.count())

    def saved_shapes(self, since: int, length: int) -> Shapes:
        """The shapes of what this process's stages export for these positions."""
        each = (cache.saved_shapes(since, length) for cache in self.host_caches.values())
        return {key: like for shapes in each for key, like in shapes.items()}

    def totals(self) -> dict[str, float]:
        """Count this process's products, reads and moved KV blocks since the load. Any thread may."""
        kv = KVCounts.total(stage.kv_counts() for stage in self.stages if stage)
        return self.memory.totals() | {f"kv_{name}": count for name, count in kv._asdict().items()}

    def take_timeline(self, sequence: int, work: Iterable[Work]) -> Timeline:
        """When this process's stages ran a sequence. Call it once for every sequence that ends."""
        return Timeline.of(work, self._intervals.pop(sequence, {}))

    def broadcast(self, message: Broadcast) -> None:
        """Send a message to the other hosts, if there are any and this one leads."""
        if self.peers and self.stages[-1]:
            name = next(self._broadcasts)
            for process in set(range(jax.process_count())) - {self._processes[-1]}:
                self.peers.send(name, process, message)

    def receive_broadcast(self) -> Broadcast:
        """Wait for the leader's next message. This raises once either process has gone."""
        assert self.peers
        return self.peers.receive(next(self._broadcasts), self._processes[-1], Broadcast)

    def launch(self, batch: StageInput, on_stage: Callable[[], object] | None = None) -> Flight:
        """Queue a batch on the front stages. Where the last stage is, it must be finished or discarded."""
        self.broadcast(Broadcast(launch=batch))
        if count := sum(run.length for run in batch.runs):  # a warm-up has none
            self.memory.work_begins()
            self._ask_for_rows(batch, count)
        rows = Rows.of(
            batch.runs,
            len(batch.tokens),
            prefill=batch.chunk > 0,
            pages=batch.pages,
            is_read=batch.is_read,
        )
        flight = Flight(batch, rows, count, on_stage)
        for index, thread in enumerate(self._threads):
            if self.stages[index]:
                flight.latest = thread.submit(self._run_front, index, flight, flight.latest)
        for sequence in batch.sequences:
            self._intervals.setdefault(sequence, {})[batch.number] = flight.intervals
        return flight

    def _ask_for_rows(self, batch: StageInput, count: int) -> None:
        """Have the tables' rows read all at once, and not fault by fault when a stage gathers them."""
        if self.stages[0] and self.memory.is_reading:
            self.memory.ask_for(self.model.tokens, batch.tokens[:count])
        if self.model.ngrams and any(stage and stage.takes_ngrams for stage in self.stages):
            assert batch.ngrams is not None
            if not np.array_equal(rows := batch.ngrams[:count], self._asked_ahead[:count]):
                self.memory.ask_for(self.model.ngrams.table, rows)
            if batch.next_ngrams is not None:
                self.memory.ask_for(self.model.ngrams.table, batch.next_ngrams)
                self._asked_ahead = batch.next_ngrams

    def _receive(self, index: int, flight: Flight, before: Future[Handover | None] | None) -> Handover | None:
        """Wait for a stage's input. It is None if the flight was discarded."""
        if index == 0:
            return Handover(flight.batch.embeddings, Stats())
        if self.stages[index - 1]:
            assert before
            return before.result()
        assert self.peers
        delivery = self.peers.receive(f"{flight.batch.number}.{index}", self._processes[index - 1], _Delivery)
        if delivery.failure:
            raise StateLost if delivery.state_is_lost else StrataError(delivery.failure)
        return delivery.handover

    def _send(self, index: int, flight: Flight, delivery: _Delivery) -> None:
        if self.peers and not self.stages[index + 1]:
            self.peers.send(f"{flight.batch.number}.{index + 1}", self._processes[index + 1], delivery)

    def _run(
        self, index: int, flight: Flight, handover: Handover, draws: Sequence[HostDraw] = ()
    ) -> tuple[Handover, Output | None]:
        """Make a batch's moves on one stage, or run its rows there."""
        stage, host_cache = self.stages[index], self.host_caches[index]
        batch, model = flight.batch, self.model
        assert stage
        for sequence, saved in host_cache.apply(batch.moves):
            exports = {**handover.exports, sequence: handover.exports.get(sequence, {}) | saved}
            handover = handover._replace(exports=exports)
        if not batch.runs:
            return handover, None
        host_cache.check()
        x = model.tokens[batch.tokens] if handover.hidden is None else handover.hidden
        ngrams = model.ngrams.table[batch.ngrams] if model.ngrams and stage.takes_ngrams else None
        begin = time.perf_counter()
        if self._through_host and index:
            x = jax.device_get(x)
        with self.memory.step(prefill=batch.chunk > 0) as wait:
            output = stage.run(x, ngrams, flight.rows, tuple(batch.watch or ()), draws, batch.edits)
        counts = stage.count_experts(output, flight.count, time.perf_counter() - begin if batch.chunk else 0)
        end = time.perf_counter()
        flight.intervals.append(Interval(index, begin, end))
        if flight.on_stage:
            flight.on_stage()
        stats = Stats(end - begin, *counts, disk_s=min(wait.seconds, end - begin))
        handover = handover._replace(hidden=output.hidden, stats=handover.stats.plus(stats))
        return handover if batch.watch is None else _with_watched(handover, output, flight.count), output

    def _run_front(
        self, index: int, flight: Flight, before: Future[Handover | None] | None
    ) -> Handover | None:
        stage, after = self.stages[index], None
        assert stage
        try:
            handover = self._receive(index, flight, before)
            if handover and not flight.is_discarded:
                with stage.running():
                    after, _ = self._run(index, flight, handover)
        except BaseException as error:
            failure = f"process {self._processes[index]} failed: {str(error) or type(error).__name__}"
            self._send(index, flight, _Delivery(None, failure, isinstance(error, StateLost)))
            raise
        self._send(index, flight, _Delivery(after))
        return after

    def wait_for_front(self, flight: Flight) -> Handover:
        handover = self._receive(len(self.stages) - 1, flight, flight.latest)
        assert handover
        return handover

    def run_last(
        self, flight: Flight, handover: Handover, draws: Sequence[HostDraw]
    ) -> tuple[Handover, Output | None]:
        return self._run(len(self.stages) - 1, flight, handover, draws)

    def discard(self, flight: Flight) -> None:
        """Stages that have not begun a flight skip it. What the others wrote is overwritten by what comes next."""
        flight.is_discarded = True
        self.broadcast(Broadcast(discard=flight.batch.number))
        comes_from_a_peer = self._threads and self.stages[-1] and not self.stages[-2]
        if comes_from_a_peer:  # its delivery must still be taken
            self._threads[-1].submit(self._receive, len(self.stages) - 1, flight, None)

    def close(self) -> None:
        if self.peers:
            self.peers.close()  # first, since it ends the stages' waits for other hosts
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)
        for stage in filter(None, self.stages):
            stage.close()
        self.memory.close()


def _with_watched(handover: Handover, output: Output, count: int) -> Handover:
    """Add the live rows of a stage's watched residuals and of its routing."""
    kept = [np.asarray(residual)[:count] for residual in output.kept]
    routing = [tuple(np.asarray(part)[:, :count] for part in output.routing)] if output.routing else []
    return handover._replace(kept=(*handover.kept, *kept), routing=(*handover.routing, *routing))
