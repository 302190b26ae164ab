"""Decoding many sequences together. Rows are independent, so each gets the tokens that it would alone."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from strata_jax.decoding.decoder import Token
from strata_jax.decoding.pipeline import Feed, Flight, Parcel, Pipeline
from strata_jax.decoding.sampler import Sampler, checked
from strata_jax.decoding.stage import Stage
from strata_jax.models.model import Output
from strata_jax.ops.rows import WINDOW, Run


@dataclasses.dataclass(eq=False)
class Job:
    tokens: list[int]
    sampler: Sampler
    take: Callable[[Token], bool]  # returns whether more are wanted
    slot: int = 0
    prefill_s: float = 0.0
    decode_s: float = 0.0
    counters: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def count(self, parcel: Parcel, row: int | slice) -> None:
        """Take the expert counts of this sequence's rows."""
        for report in parcel["reports"]:
            self.counters.update(
                expert_hits=int(np.sum(report["hits"][row])), expert_misses=int(np.sum(report["misses"][row]))
            )

    def feed(self) -> Feed:
        last = len(self.tokens) - 1
        return Feed(Run(last, 1, last, self.slot), np.array(self.tokens, np.int32))


def _choose(feeds: list[Feed], group: list[Job], stage: Stage, output: Output) -> list[np.ndarray]:
    return [job.sampler(stage, output, row, feeds[row].tokens, 1) for row, job in enumerate(group)]


def decode_batch(pipeline: Pipeline, jobs: Sequence[Job], slots: int) -> None:
    """The pipeline's state must have room for `slots` sequences. A finished one frees its slot."""
    waiting, free = collections.deque(jobs), list(range(slots))
    ready: collections.deque[Job] = collections.deque()
    flights: collections.deque[tuple[Flight, list[Feed], list[Job], float]] = collections.deque()
    while waiting or ready or flights:
        while waiting and free:
            job, began = waiting.popleft(), time.perf_counter()
            job.slot = free.pop()
            for flight in pipeline.chunks(np.array(job.tokens[:-1], np.int32), 0, sequence=job.slot):
                job.count(pipeline.finish(flight, lambda *_: None)[1], slice(None))
            job.prefill_s = time.perf_counter() - began
            ready.append(job)

        share = min(WINDOW, -(-(slots - len(free)) // pipeline.depth))  # a window for each stage
        while ready and len(flights) < pipeline.depth:
            group = [ready.popleft() for _ in range(min(share, len(ready)))]
            feeds = [job.feed() for job in group]
            flights.append((pipeline.launch(feeds), feeds, group, time.perf_counter()))

        flight, feeds, group, began = flights.popleft()
        swaps = pipeline.swaps
        chosen, parcel = pipeline.finish(flight, functools.partial(_choose, feeds, group))
        for row, (job, (choices, logprobs)) in enumerate(zip(group, chosen, strict=True)):
            token = checked(int(choices[0]), len(job.tokens))
            job.tokens.append(token)
            job.sampler.record(token)
            job.decode_s += time.perf_counter() - began
            job.count(parcel, row)
            job.counters.update(windows=1, expert_swaps=pipeline.swaps - swaps)
            if job.take(Token(token, float(logprobs[0]), drafted=False)):
                ready.append(job)
            else:
                free.append(job.slot)
