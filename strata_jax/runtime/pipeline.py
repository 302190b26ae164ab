"""Moving batches through the stages.

Each front stage has a thread, and takes its work in the order given. The thread that launches runs the last
stage. On several hosts, every process launches the same orders, and runs the stages that it has.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Int

from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.distributed.peers import Peers
from strata_jax.kernels.reference.sampling import Draw
from strata_jax.kernels.rows import Rows, Run
from strata_jax.models.model import Model, Output
from strata_jax.runtime.stage import Stage
from strata_jax.runtime.state import HostCache, Shapes, StateLost
from strata_jax.runtime.timeline import Interval
from strata_jax.scheduling.batch import Edits, Move

# What travels from stage to stage, as plain data that can cross to another host: the residual (`hidden`), what
# the stages so far have counted, their `exports` and, when layers are watched, their `routing` and `kept` rows.
Parcel = dict[str, Any]


class Orders(NamedTuple):
    """As much of a batch as a stage needs. It is plain data too."""

    number: int
    moves: Sequence[Move]
    runs: Sequence[Run]
    sequences: Sequence[int]  # of the runs
    chunk: int
    pages: Int[np.ndarray, "slots pages"]
    tokens: Int[np.ndarray, " T"]  # as many as the program has rows
    ngrams: Int[np.ndarray, "T heads"] | None  # rows of their table
    watch: Sequence[int] | None  # the layers whose residual is wanted, along with the routing
    edits: Edits | None

    @classmethod
    def of(cls, fields: Sequence[Any]) -> Self:
        """From the lists that another host gets."""
        plain = cls(*fields)
        return plain._replace(
            moves=list(map(Move._make, plain.moves)),
            runs=list(map(Run._make, plain.runs)),
            edits=Edits._make(plain.edits) if plain.edits else None,
        )


@dataclasses.dataclass(eq=False)
class Flight:
    orders: Orders
    rows: Rows
    count: int  # of live rows
    on_stage: Callable[[], object] | None  # is called each time that a stage has run the rows
    latest: Future[Parcel | None] | None = None  # from the last of this process's front stages
    is_discarded: bool = False
    intervals: list[Interval] = dataclasses.field(default_factory=list)


class Post(NamedTuple):
    """A stage of this process."""

    stage: Stage
    shelf: HostCache


class Pipeline:
    def __init__(
        self,
        model: Model,
        posts: Sequence[Post | None],
        processes: Sequence[int],
        peers: Peers | None,
        *,
        through_host: bool,
    ) -> None:
        """`posts` has None for the stages of other processes. `through_host` avoids copies between devices."""
        self.model, self.posts = model, list(posts)
        self._processes, self._peers, self._through_host = processes, peers, through_host
        self._threads = [
            ThreadPoolExecutor(1, f"strata-stage{i}", jax_settings.pin_thread) for i in range(len(posts) - 1)
        ]

    def saved_shapes(self, since: int, length: int) -> Shapes:
        """Of what this process's stages export for these positions."""
        each = (post.shelf.saved_shapes(since, length) for post in self.posts if post)
        return {key: like for shapes in each for key, like in shapes.items()}

    def launch(self, orders: Orders, on_stage: Callable[[], object] | None = None) -> Flight:
        """Queue it on the front stages. Where the last stage is, it must be finished or discarded."""
        rows = Rows.of(
            orders.runs,
            len(orders.tokens),
            prefill=orders.chunk > 0,
            pages=orders.pages,
            planned=orders.chunk or None,
        )
        flight = Flight(orders, rows, sum(run.length for run in orders.runs), on_stage)
        for index, thread in enumerate(self._threads):
            if self.posts[index]:
                flight.latest = thread.submit(self._run_front, index, flight, flight.latest)
        return flight

    def _arrival(self, index: int, flight: Flight, before: Future[Parcel | None] | None) -> Parcel | None:
        """None if the flight was discarded."""
        if index == 0:
            none = np.zeros(flight.count, np.int32)
            counts = {"busy_s": 0.0, "hits": none, "misses": none, "swaps": 0}
            return {"hidden": None, "exports": [], "routing": [], "kept": []} | counts
        if self.posts[index - 1]:
            assert before
            return before.result()
        assert self._peers
        parcel = self._peers.receive(f"{flight.orders.number}.{index}", self._processes[index - 1])
        if parcel and "failure" in parcel:
            if not parcel["failure"]:
                raise StateLost
            raise StrataError(parcel["failure"])
        return parcel

    def _run(self, index: int, flight: Flight, parcel: Parcel, draw: Draw | None = None) -> Output | None:
        """Adds to the parcel."""
        post, orders, model = self.posts[index], flight.orders, self.model
        assert post
        stage, shelf = post
        parcel["exports"] += shelf.apply(orders.moves)
        if not orders.runs:
            return None
        shelf.check()
        x = parcel["hidden"] if index else model.tokens[orders.tokens]
        ngrams = model.ngrams.table[orders.ngrams] if model.ngrams and stage.takes_ngrams else None
        begin, swaps = time.perf_counter(), stage.cache.swaps
        if self._through_host and index:
            x = jax.device_get(x)
        output = stage.run(x, ngrams, flight.rows, tuple(orders.watch or ()), draw, orders.edits)
        hits, misses = stage.count_experts(output, flight.count)
        end = time.perf_counter()
        flight.intervals.append(Interval(index, begin, end))
        if flight.on_stage:
            flight.on_stage()
        parcel["hidden"] = output.hidden
        counts = {"busy_s": end - begin, "hits": hits, "misses": misses, "swaps": stage.cache.swaps - swaps}
        for name, count in counts.items():
            parcel[name] = parcel[name] + count  # not in place, since `hits` and `misses` start as one array
        if orders.watch is not None:
            parcel["kept"] += [np.asarray(residual)[: flight.count] for residual in output.kept]
            if output.routing:
                parcel["routing"].append([np.asarray(part)[:, : flight.count] for part in output.routing])
        return output

    def _run_front(self, index: int, flight: Flight, before: Future[Parcel | None] | None) -> Parcel | None:
        post = self.posts[index]
        assert post
        try:
            parcel = self._arrival(index, flight, before)
            if parcel is None or flight.is_discarded:
                parcel = None
            else:
                with post.stage.running():
                    self._run(index, flight, parcel)
        except BaseException as error:
            cause = f"process {self._processes[index]} failed: {str(error) or type(error).__name__}"
            self._hand_over(index, flight, {"failure": "" if isinstance(error, StateLost) else cause})
            raise
        self._hand_over(index, flight, parcel)
        return parcel

    def _hand_over(self, index: int, flight: Flight, parcel: Parcel | None) -> None:
        if self._peers and not self.posts[index + 1]:
            self._peers.send(f"{flight.orders.number}.{index + 1}", self._processes[index + 1], parcel)

    def arrive(self, flight: Flight) -> Parcel:
        """Wait for the front stages."""
        parcel = self._arrival(len(self.posts) - 1, flight, flight.latest)
        assert parcel
        return parcel

    def run_last(self, flight: Flight, parcel: Parcel, draw: Draw | None) -> Output | None:
        return self._run(len(self.posts) - 1, flight, parcel, draw)

    def discard(self, flight: Flight) -> None:
        """Stages that have not begun it skip it. What the others wrote is overwritten by what comes next."""
        flight.is_discarded = True
        comes_from_a_peer = self._threads and self.posts[-1] and not self.posts[-2]
        if comes_from_a_peer:  # its parcel must still be taken
            self._threads[-1].submit(self._arrival, len(self.posts) - 1, flight, None)

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)
        for post in filter(None, self.posts):
            post.stage.cache.close()
