"""Moving rows through the stages.

Each front stage has a thread, and takes its work in the order given. The caller's thread runs the last
stage. On several hosts, every process makes the same calls and runs the stages that it has.
"""

import contextlib
import dataclasses
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from strata_jax.api.options import Options
from strata_jax.decoding.mtp import MtpRunner
from strata_jax.decoding.sampler import Sampler
from strata_jax.decoding.stage import Stage
from strata_jax.models.model import Model, Output
from strata_jax.models.state import Capacity, Saved
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import WINDOW, Rows, Run
from strata_jax.ops.sampling import Draw
from strata_jax.placement.hosts import Peers
from strata_jax.placement.repacking import Repacker

# What travels with the rows, as plain data that can cross to another host: the residual (`hidden`),
# each stage's `reports` (seconds, each row's hits and misses, swaps so far) and, when watched, `routing` and `kept`.
Parcel = dict[str, Any]

# XLA works on every row of a program, live or not. Each width costs a compile, so there are few.
_NARROW_WIDTHS = (64, 512, 2048)


def prefill_widths(chunk: int, platform: str) -> tuple[int, ...]:
    """The widths of the prefill programs, rising to `chunk`. The CPU's kernels skip dead rows, so one is enough."""
    narrow = () if platform == "cpu" else _NARROW_WIDTHS
    return *(width for width in narrow if 2 * width <= chunk), chunk


class Feed(NamedTuple):
    run: Run
    tokens: Int[np.ndarray, " length"]  # the sequence, at least to the end of the run


@dataclasses.dataclass(eq=False)
class Flight:
    """Rows on their way."""

    name: str
    rows: Rows
    tokens: Int[np.ndarray, " T"]
    ngrams: QuantizedArray | None
    watch: tuple[int, ...] | None  # the layers whose residual is wanted, along with the routing
    front: Future[Parcel | None] | None = None  # from the stage before the last
    discarded: bool = False
    times: list[tuple[int, float, float]] = dataclasses.field(default_factory=list)  # stage, begin, end

    @property
    def count(self) -> int:
        return int(self.rows.on_host.count)


class _FirstSlot:
    """The MTP block, drafting for the sequence in slot 0."""

    def __init__(self, runner: MtpRunner, pages: np.ndarray) -> None:
        self.runner, self.state, self.follow = runner, runner.state, runner.follow
        self.propose = functools.partial(runner.propose, slot=0, pages=pages)


class Pipeline:
    def __init__(
        self,
        model: Model,
        stages: Sequence[Stage | None],
        processes: Sequence[int],
        mtp: MtpRunner | None,
        repacker: Repacker | None,
        capacity: Capacity,
        widths: Sequence[int],
        *,
        overlap: bool,
        through_host: bool,
    ) -> None:
        """`stages` has None for those of other processes. `through_host` avoids direct copies between devices."""
        capacity = dataclasses.replace(capacity, page=model.page, pages=-(-capacity.context // model.page))
        self.model, self.stages, self.capacity = model, list(stages), capacity
        self.pages = capacity.pages_in_order()
        self.mtp = _FirstSlot(mtp, self.pages) if mtp else None
        self._widths, self.chunk = widths, widths[-1]
        self.repacker = repacker
        self.depth = len(stages) if overlap else 1  # flights at one time
        self._processes, self._through_host = processes, through_host
        self._peers = Peers() if jax.process_count() > 1 else None
        self._threads = [ThreadPoolExecutor(1, f"strata-stage{i}") for i in range(len(stages) - 1)]
        self._names = map(str, itertools.count())
        self._open: list[Flight] = []
        self._allocated: Capacity | None = None
        if repacker:
            weakref.finalize(self, repacker.stop)
        self.swaps = 0  # in all stages, as far as the last finished flight knew

    def _holders(self) -> list[Stage | _FirstSlot]:
        return [holder for holder in [*self.stages, self.mtp] if holder]

    def allocate(self, capacity: Capacity) -> None:
        """State needs no clearing between sequences, so it is kept unless an interrupt lost it."""
        if capacity != self._allocated or not all(holder.state.is_intact for holder in self._holders()):
            self._allocated = None
            for holder in self._holders():  # batches do not draft
                holder.state.allocate(self.capacity if holder is self.mtp else capacity)
            # `repack` reads the free memory next.
            jax.block_until_ready([holder.state.arrays for holder in self._holders()])
            self._allocated, self.pages = capacity, capacity.pages_in_order()

    def save(self, since: int, length: int) -> Saved:
        saved: Saved = {}
        page = self.capacity.page
        first = min(since // page, self.capacity.pages - 1)
        for holder in self._holders():
            saved |= holder.state.read_slot(0, length)
            pages = [holder.state.read_page(i) for i in range(first, max(first + 1, -(-length // page)))]
            for key, array in pages[0].items():
                start, stop = ((at - first * page) * len(array) // page for at in (since, length))
                saved[key] = np.concatenate([each[key] for each in pages])[start:stop]
        return saved

    def load(self, saved: Saved, length: int) -> None:
        page = self.capacity.page
        for holder in self._holders():
            holder.state.write_slot(0, saved, length)
            sizes = {key: len(array) for key, array in holder.state.read_page(0).items() if key in saved}
            for i in range(max(1, -(-length // page))):
                holder.state.write_page(i, {key: saved[key][i * n :][:n] for key, n in sizes.items()})

    def launch(
        self, feeds: Sequence[Feed], *, prefill: bool = False, watch: tuple[int, ...] | None = None
    ) -> Flight:
        """Queue rows on the front stages. Every flight must be finished or discarded.

        A chunk runs in the narrowest program that holds it, so its rounding follows from its own length.
        """
        count = sum(feed.run.length for feed in feeds)
        width = next(width for width in self._widths if width >= count) if prefill else WINDOW
        return self._launch(feeds, width, prefill=prefill, watch=watch)

    def _launch(
        self, feeds: Sequence[Feed], width: int, *, prefill: bool, watch: tuple[int, ...] | None = None
    ) -> Flight:
        if prefill and self.repacker:
            self.repacker.pause()
        ends = [(tokens[: run.start + run.length], run.start) for run, tokens in feeds]

        def padded(parts: list[np.ndarray]) -> np.ndarray:
            joined = np.concatenate(parts)
            return np.concatenate([joined, np.zeros((width - len(joined), *joined.shape[1:]), joined.dtype)])

        table = self.model.ngrams
        ngrams = table.table[padded([table.rows(*end) for end in ends])] if table else None
        rows = Rows.of([feed.run for feed in feeds], width, prefill=prefill, pages=self.pages)
        flight = Flight(
            next(self._names), rows, padded([tokens[start:] for tokens, start in ends]), ngrams, watch
        )
        self._open.append(flight)
        for index, thread in enumerate(self._threads):
            flight.front = (
                thread.submit(self._run_front, index, flight, flight.front) if self.stages[index] else None
            )
        return flight

    def _arrival(self, index: int, flight: Flight, before: Future[Parcel | None] | None) -> Parcel | None:
        if index == 0:
            return {"hidden": self.model.tokens[flight.tokens], "reports": [], "routing": [], "kept": []}
        if before is not None:
            return before.result()
        assert self._peers
        return self._peers.receive(f"{flight.name}.{index}", self._processes[index - 1])

    def _run(
        self, stage: Stage, index: int, flight: Flight, parcel: Parcel, draw: Draw | None = None
    ) -> tuple[Output, Parcel]:
        begin, x = time.perf_counter(), parcel["hidden"]
        ngrams = flight.ngrams if stage.takes_ngrams else None
        x = jax.device_get(x) if self._through_host and index else x
        output = stage.run(x, ngrams, flight.rows, flight.watch or (), draw)
        hits, misses = stage.count_experts(output, flight.count)
        flight.times.append((index, begin, end := time.perf_counter()))
        parcel["hidden"] = output.hidden
        parcel["reports"].append(
            {"seconds": end - begin, "hits": hits, "misses": misses, "swaps": stage.cache.swaps}
        )
        if flight.watch is not None:
            parcel["routing"] += (
                [[np.asarray(a)[:, : flight.count] for a in output.routing]] if output.routing else []
            )
            parcel["kept"] += [np.asarray(residual)[: flight.count] for residual in output.kept]
        return output, parcel

    def _run_front(self, index: int, flight: Flight, before: Future[Parcel | None] | None) -> Parcel | None:
        stage, parcel = self.stages[index], self._arrival(index, flight, before)
        assert stage
        if parcel is None or flight.discarded:
            parcel = None
        else:
            with self._failing_aloud(), stage.running():
                _, parcel = self._run(stage, index, flight, parcel)
        if self._peers and not self.stages[index + 1]:
            self._peers.send(f"{flight.name}.{index + 1}", self._processes[index + 1], parcel)
        return parcel

    def finish(
        self,
        flight: Flight,
        conclude: Callable[[Stage, Output], Any],
        draw: Callable[[Stage], Draw | None] = lambda _: None,
    ) -> tuple[Any, Parcel]:
        """Run the last stage, with what `draw` gives, and `conclude` on its output. Every process gets the result."""

        def last(stage: Stage, parcel: Parcel | None) -> list[Any]:
            assert parcel
            output, parcel = self._run(stage, len(self.stages) - 1, flight, parcel, draw(stage))
            if self.mtp and self._allocated == self.capacity:
                self.mtp.follow(flight.tokens, output.hidden, flight.rows)
            return [conclude(stage, output), parcel | {"hidden": None}]

        parcel = self._arrival(len(self.stages) - 1, flight, flight.front) if self.stages[-1] else None
        result, parcel = self.on_last(functools.partial(last, parcel=parcel))
        self._open.remove(flight)
        flight.front = flight.ngrams = None
        if self.repacker and flight.count and not flight.rows.prefill:
            self.repacker.resume()
        self.swaps = sum(report["swaps"] for report in parcel["reports"])
        return result, parcel

    def on_last(self, work: Callable[[Stage], Any]) -> Any:
        """Do something where the last stage is. Every process gets the result."""
        name, stage = next(self._names), self.stages[-1]
        if stage is None:
            assert self._peers
            return self._peers.receive(name, self._processes[-1])
        with self._failing_aloud(), stage.running():
            result = work(stage)
        for process in range(jax.process_count() if self._peers else 0):
            if self._peers and process != self._processes[-1]:
                self._peers.send(name, process, result)
        return result

    @contextlib.contextmanager
    def _failing_aloud(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._peers:
                self._peers.close()
            raise

    def discard(self, flight: Flight) -> None:
        """Stages that have not begun it skip it. What the others wrote is overwritten by what comes next."""
        flight.discarded = True
        self._open.remove(flight)
        if self._peers and self._threads and self.stages[-1] and flight.front is None:
            self._threads[-1].submit(self._arrival, len(self.stages) - 1, flight, None)  # empty the mailbox
        flight.front = None

    def halt(self) -> None:
        """Discard every flight, and wait until the stages are idle."""
        for flight in list(self._open):
            self.discard(flight)
        for thread in self._threads:
            thread.submit(int).result()

    def chunks(
        self,
        tokens: Int[np.ndarray, " length"],
        start: int,
        *,
        sequence: int = 0,
        watch: tuple[int, ...] | None = None,
    ) -> Iterator[Flight]:
        """Prefill flights to finish one by one. The next ones are already in the front stages."""
        ahead: list[Flight] = []
        for at in range(start, len(tokens), self.chunk):
            run = Run(at, min(self.chunk, len(tokens) - at), at, sequence)
            ahead.append(self.launch([Feed(run, tokens)], prefill=True, watch=watch))
            if len(ahead) == self.depth:
                yield ahead.pop(0)
        yield from ahead

    def warm_up(self) -> None:
        """Compile the programs, by running them on no rows. The flights compile side by side."""
        nothing = [Feed(Run(0, 0, 0), np.zeros(1, np.int32))]
        sampler = Sampler(Options(), np.zeros(0, np.int32), self.model.tokens.shape[0])
        chunks = [self._launch(nothing, width, prefill=True) for width in reversed(self._widths)]
        window = self.launch(nothing)
        for chunk in chunks:
            self.finish(chunk, lambda *_: None)
        self.finish(window, lambda stage, output: sampler(stage, output, 0, np.zeros(0, np.int32), 0))
        self.on_last(
            lambda _: (
                self.mtp and self.mtp.propose(np.zeros(1, np.int32), 0, min(2, self.capacity.context), 0)
            )
        )

    def close(self) -> None:
        self.halt()
        for thread in self._threads:
            thread.shutdown()
        for stage in filter(None, self.stages):
            stage.cache.close()
        if self.repacker:
            self.repacker.close()
        self.stages, self.mtp = [], None  # an abandoned stream may still refer to this pipeline
        del self.model
        if self._peers:
            self._peers.close()
