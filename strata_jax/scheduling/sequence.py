"""One request inside the scheduler."""

import math
from concurrent.futures import Future
from typing import Any

import numpy as np

from strata_jax.base.errors import StrataError
from strata_jax.drafting.drafters import Lead
from strata_jax.drafting.policy import Policy
from strata_jax.drafting.speculation import Speculation, Verdict
from strata_jax.kernels.rows import PAGE, WINDOW, Run
from strata_jax.runtime.timeline import Work
from strata_jax.scheduling.batch import Entry, Programs, Readout, SampledTokens
from strata_jax.scheduling.positions import Keys, PositionMap
from strata_jax.scheduling.request import Export, Generate, Request, Summary, Token

COUNTERS = (
    "windows", "drafted", "accepted", "guesses", "guesses_held", "rollbacks",
    "expert_hits", "expert_misses", "expert_swaps",
    "windows_shared", "set_aside", "replayed", "pages_shared", "pages_loaded", "checkpoints_loaded",
)  # fmt: skip


class Sequence:
    """It first reads the tokens that are known, and then answers.

    A prompt, a hit in the prefix cache and a return from being set aside are one case: `committed` is short
    of `goal`. Reading is never rolled back, so rows are committed as soon as they are planned.
    """

    def __init__(self, number: int, request: Request, programs: Programs, policy: Policy) -> None:
        self.number, self.request, self.policy = number, request, policy
        self.course = PositionMap(request, programs)
        self.known = len(request.prompt)
        self.end = max(request.task.end, self.known) if isinstance(request.task, Generate) else self.known
        self.tokens = np.zeros(self.end, np.int32)  # the known ones, then those in flight
        self.tokens[: self.known] = request.prompt
        self.marks = {self.course.restart(mark) for mark in request.marks}
        self.allowance: float = request.ahead or math.inf  # of tokens, until its reader asks for more

        self.slot = 0
        self.pages: list[int] = []
        self.speculation = Speculation(depth=1 if policy.guess == "never" else programs.depth, committed=0)
        self.flights = 0  # batches that it waits for
        self.mask: Future[Any] | None = None  # of its next token, while its grammar works on it
        self.overdue: Future[Any] | None = (
            None  # a mask that has taken so long that the slot can be given away
        )
        self.is_over = False
        self.error: BaseException | None = None

        self.unsent: list[Token] = []
        self.arrays: list[Any] = []
        self.reused: int | None = None
        self.work: dict[int, Work] = {}  # by batch
        self.timed_to = 0.0  # on the scheduler's clock
        self.counters = dict.fromkeys(COUNTERS, 0)
        self.seconds = dict.fromkeys(("compile_s", "queue_s", "prefill_s", "decode_s"), 0.0)

    @property
    def committed(self) -> int:
        return self.speculation.committed

    @property
    def frontier(self) -> int:
        return self.speculation.frontier

    @property
    def rows_left(self) -> int:
        """That are still to be launched. Its last token is chosen, but never run."""
        return self.end - 1 - self.speculation.frontier

    @property
    def goal(self) -> int:
        """Where reading ends."""
        match self.request.task:
            case Export(length):
                return self.course.restart(length)
            case Readout():
                return self.known
        return self.known - 1

    @property
    def can_reuse(self) -> bool:
        """A readout wants every row."""
        return self.request.uses_cache and not isinstance(self.request.task, Readout)

    @property
    def is_reading(self) -> bool:
        return self.committed < self.goal

    @property
    def is_answering(self) -> bool:
        """Its prompt has left the last stage, and it wants more tokens."""
        only_windows = self.flights == len(self.speculation.windows)
        return self.known < self.end and not self.is_reading and only_windows

    @property
    def is_paused(self) -> bool:
        return self.known - len(self.request.prompt) >= self.allowance

    @property
    def awaits_mask(self) -> bool:
        return self.mask is not None and not self.mask.done()

    @property
    def is_idle(self) -> bool:
        return self.is_paused or (self.awaits_mask and self.overdue is not None and not self.overdue.done())

    def look_ahead(self, length: int, rows: int) -> Future[Any] | None:
        """Ask its grammar what may follow the `rows` tokens up to `length`. Returns what to wait for."""
        guide = self.request.task.sampling.guide if isinstance(self.request.task, Generate) else None
        return guide.look_ahead(self.tokens[:length], rows) if guide else None

    def keys(self, length: int) -> Keys:
        return self.course.keys(self.tokens[:length])

    def start_at(self, position: int) -> None:
        """Go on from state that is there. Windows in flight are given up."""
        self.speculation = Speculation(self.speculation.depth, position)
        if self.reused is None:
            self.reused = position - position % PAGE if self.request.tenant else position

    def read(self, batch: int) -> Entry:
        """Its next known rows, which end at a mark or with their leg at the latest."""
        start, leg = self.committed, self.course.leg(self.committed)
        stop = min(leg.stop, self.goal, *(mark for mark in self.marks if mark > start))
        if not leg.chunk:
            stop = min(stop, start + WINDOW)
            self.counters["replayed"] += stop - start
        self.start_at(stop)
        self.work[batch] = Work(batch, "prefill", start, stop - start)
        return Entry(self.number, Run(start, stop - start, start, self.slot), self.tokens[: self.known])

    def window(self, batch: int, limit: int, others: int, pages: np.ndarray | None) -> Entry | None:
        """Its next window of up to `limit` rows, beside `others`: the confirmed one, or else a guess.

        `pages` is None while a drafter may not write to them.
        """
        task, start = self.request.task, self.frontier
        assert isinstance(task, Generate)
        is_guess = bool(self.speculation.windows)
        if is_guess:
            lead = Lead(self.tokens[:start], self.committed, self.slot, pages)
            tokens, chance = self.policy.guess_window(lead, limit, others, self.speculation.chance)
            if not tokens:
                return None
            self.counters["guesses"] += 1
        else:
            lead = Lead(self.tokens[: self.known], self.committed, self.slot, pages)
            drafts, chance = self.policy.drafts(lead, limit - 1, others)
            tokens = [int(self.tokens[start]), *drafts]
        self.tokens[start : start + len(tokens)] = tokens
        self.speculation = self.speculation.launch(tokens, chance)
        self.work[batch] = Work(batch, "guess" if is_guess else "window", start, len(tokens))
        run = Run(start, len(tokens), self.committed, self.slot)
        return Entry(self.number, run, self.tokens[: self.frontier], task.sampling)

    def judge(self, choices: SampledTokens) -> Verdict:
        """Take the tokens of its oldest window."""
        task, window = self.request.task, self.speculation.windows[0]
        assert isinstance(task, Generate)
        self.speculation, verdict = self.speculation.judge(choices.tokens, spoil=self.policy.guess == "wrong")
        self.counters["windows"] += 1
        self.counters["drafted"] += len(window.tokens) - 1
        self.counters["accepted"] += len(verdict.tokens[1:])
        if verdict.held:
            self.counters["guesses_held"] += 1
        if verdict.lost:
            self.counters["rollbacks"] += 1
        for i, token in enumerate(verdict.tokens):
            if token < 0:  # only now is it an error: serial decoding might have ended before this row
                self.fail(choices.error or _not_finite(self.known))
                break
            self.tokens[self.known] = token
            self.known += 1
            was_drafted = verdict.held or i + 1 < len(verdict.tokens)
            likeliest = choices.likeliest[i] if choices.likeliest else ()
            self.unsent.append(Token(token, choices.logprobs[i], was_drafted, likeliest))
            if task.is_last(token) or self.known == self.end:
                self.is_over = True
                self.start_at(self.known - 1)  # where serial decoding would stand
                break
        self.policy.observe(self.tokens[: self.known])
        return verdict

    def fail(self, error: BaseException) -> None:
        self.is_over, self.error = True, error

    def summary(self) -> Summary:
        task = self.request.task
        return Summary(
            reused=self.reused or 0,
            length=self.committed,
            seconds=self.seconds,
            counters=self.counters,
            work=list(self.work.values()),
            arrays=self.arrays,
            seed=task.sampling.seed if isinstance(task, Generate) else 0,
        )


def _not_finite(position: int) -> StrataError:
    return StrataError(
        f"the logits for position {position} are not finite: the model file may hold a NaN, "
        "a Steer may be too large, or a logits_processor left no token"
    )
