"""Decoding one sequence: the scheduler's windows, run on the pipeline. Plain decoding is the one-row window."""

import collections
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from strata_jax.base.notes import progress
from strata_jax.decoding.pipeline import Feed, Flight, Parcel, Pipeline
from strata_jax.decoding.policy import Policy
from strata_jax.decoding.sampler import Sampler, checked
from strata_jax.decoding.scheduler import Schedule
from strata_jax.decoding.timeline import Span, Timeline
from strata_jax.ops.rows import Run

COUNTERS = (
    "windows", "drafted", "accepted", "guesses", "guesses_held", "rollbacks",
    "expert_hits", "expert_misses", "expert_swaps",
)  # fmt: skip


class Token(NamedTuple):
    id: int
    logprob: float
    drafted: bool


class Decoder:
    """The state must hold the first `reused` tokens of the prompt. It never runs a position past `end - 2`."""

    def __init__(
        self,
        pipeline: Pipeline,
        prompt: Sequence[int],
        sampler: Sampler,
        policy: Policy,
        *,
        reused: int,
        end: int,
        spec: int,
    ) -> None:
        self._pipeline, self._sampler, self._policy = pipeline, sampler, policy
        self._spec, self._end = spec, end
        self._tokens = np.zeros(max(end, len(prompt)), np.int32)  # confirmed ones, then those in flight
        self._tokens[: len(prompt)] = prompt
        self._schedule = Schedule(1 if policy.guess == "never" else pipeline.depth, reused)
        self._flights: collections.deque[tuple[Flight, float]] = collections.deque()  # each with its chance
        self._history: list[tuple[Flight, str]] = []
        self._began = time.perf_counter()
        self._swaps = pipeline.swaps
        self.counters = dict.fromkeys(COUNTERS, 0)

    @property
    def committed(self) -> int:
        return self._schedule.committed

    def prefill(self, stop: int) -> None:
        """Run the prompt up to `stop`. Its last token goes in the first window, so prefill needs no head."""
        pipeline, rows = self._pipeline, stop - self.committed
        with progress("reading the prompt", rows, show=rows > 2 * pipeline.chunk) as advance:
            for flight in pipeline.chunks(self._tokens[:stop], self.committed):
                self._history.append((flight, "prefill"))
                self._count(pipeline.finish(flight, lambda *_: None)[1])
                advance(flight.count)
        self._schedule = Schedule(self._schedule.depth, stop)

    def _count(self, parcel: Parcel) -> float:
        for report in parcel["reports"]:
            self.counters["expert_hits"] += int(report["hits"].sum())
            self.counters["expert_misses"] += int(report["misses"].sum())
        self.counters["expert_swaps"] = self._pipeline.swaps - self._swaps
        return float(sum(report["seconds"] for report in parcel["reports"]))

    def _launch(self, window: list[int], chance: float) -> None:
        start = self._schedule.frontier
        self._tokens[start : start + len(window)] = window
        flight = self._pipeline.launch([Feed(Run(start, len(window), self.committed), self._tokens)])
        self._history.append((flight, "guess" if self._flights else "window"))
        self._flights.append((flight, chance))
        self._schedule = self._schedule.launch(window)

    def _fill(self) -> None:
        """Start the confirmed window if it is not under way, then as many guesses as are worth it."""

        def room() -> int:
            return min(self._spec, self._end - 1 - self._schedule.frontier)

        if not self._flights:
            drafts, chance = self._policy.drafts(self._tokens[: self.committed + 1], room() - 1)
            self._launch([int(self._tokens[self.committed]), *drafts], chance)
        while self._schedule.has_room and room() > 0:
            so_far = math.prod(chance for _, chance in self._flights)
            window, chance = self._policy.guess_window(
                self._tokens[: self._schedule.frontier], self.committed, room(), so_far
            )
            if not window:
                break
            self.counters["guesses"] += 1
            self._launch(window, chance)

    def step(self) -> list[Token]:
        """Verify one window. Returns the tokens that it adds."""
        self._fill()
        window, (flight, _) = self._schedule.flight[0], self._flights.popleft()
        tokens, rows = self._tokens[: window.stop], len(window.tokens)
        (choices, logprobs), parcel = self._pipeline.finish(
            flight,
            lambda stage, output: self._sampler(stage, output, 0, tokens, rows),
            lambda stage: self._sampler.draw(stage, tokens, rows),
        )
        self._policy.cost.observe(rows, self._count(parcel))

        guessed = bool(self._flights)
        self._schedule, verdict = self._schedule.judge(
            choices.astype(int).tolist(), spoil=self._policy.guess == "wrong"
        )
        for _ in range(verdict.lost):
            self._pipeline.discard(self._flights.pop()[0])
        added = len(verdict.tokens)
        for name, change in [
            ("windows", 1), ("drafted", rows - 1), ("accepted", added - 1),
            ("guesses_held", guessed and not verdict.lost), ("rollbacks", verdict.lost > 0),
        ]:  # fmt: skip
            self.counters[name] += change
        self._tokens[self.committed] = checked(verdict.tokens[-1], self.committed)
        self._policy.observe(self._tokens[: self.committed + 1])
        for token in verdict.tokens:
            self._sampler.record(token)
        return [
            Token(token, float(logprobs[i]), i < added - 1 or bool(self._flights))
            for i, token in enumerate(verdict.tokens)
        ]

    def abandon(self) -> None:
        """Give up the windows in flight, without waiting, so that it is safe in a finalizer.

        After the pipeline's `halt`, `step` can go on from here.
        """
        while self._flights:
            self._flights.pop()[0].discarded = True
        self._schedule = self._schedule.abandon()

    def timeline(self) -> Timeline:
        return Timeline(
            tuple(
                Span(
                    stage=stage,
                    kind="discarded" if flight.discarded else kind,
                    position=int(flight.rows.table[0, 0]),
                    rows=flight.count,
                    begin_s=begin - self._began,
                    end_s=end - self._began,
                )
                for flight, kind in self._history
                for stage, begin, end in flight.times
            )
        )
