"""When to draft, how far, and when to guess, by measured costs. None of it can change the output."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from strata_jax.drafting.drafters import DraftSource, Lead, Proposal
from strata_jax.scheduling.batch import Tokens

# The time of each further row, as a share of a one-row window: at first, and its least and most.
_ROW_PRIOR = 0.35
_ROW_LIMITS = 0.02, 1.0
_LEARNING_RATE = 0.25
_STALE = 16  # windows, after which the time of a single row was for a shorter context

_LEAST_WASTE = 0.02  # of a lost guess, in plain windows: it takes the loop a little time
# Standard deviations of the logarithm of a time, so 0.03 is about 3%.
_DOUBT = 0.0, 0.3, 0.7  # of each pace at first, beside that of the machine's speed
_UNKNOWN = 2.0  # of that speed, at first and after other work
_COMMON_DRIFT = 0.03  # of all paces in one window, with the context and the machine's other work
_DRIFT = 0.003  # of each
_NOISE = 0.12  # of one observation

_SIGMAS = 2  # what is further off is an outlier, and what is nearer is in doubt
_FRESH_OVER_PLAIN = np.array([-1, 1, 0])  # takes the logarithm of that ratio from those of the paces
_TRIAL_EVERY = 8  # windows, while it is in doubt whether to guess


class WindowKind(enum.IntEnum):
    """How a window of a sequence that has the stages to itself comes after the one before."""

    PLAIN = 0  # no guess was involved
    FRESH = 1  # it started only once that one was judged, and has a guess behind it
    HELD = 2  # it was a guess, and a new one has taken its place


class Costs:
    """On separate devices a lost guess is nearly free. On shared cores it slows the window before it.

    A Kalman filter tells which. It follows the time between windows at each pace, while all of them drift.
    """

    def __init__(self, depth: int) -> None:
        self.per_row = _ROW_PRIOR
        self._single_s = math.nan  # the time of a one-row window
        self._single_age = 0  # windows since one was timed
        self._depth = depth
        self._log_times = np.log([1, 1, 1 / depth])  # as on equal, separate devices
        self._covariance = np.diag(np.square(_DOUBT)) + _UNKNOWN**2
        self._trial = 0.0  # the least chance while a trial lasts
        self._since_trial = depth  # windows since it began

    def window(self, rows: float) -> float:
        """In one-row windows."""
        return 1 + (rows - 1) * self.per_row

    def observe_rows(self, rows: int, seconds: float) -> None:
        """The time for which a window kept the stages busy."""
        self._single_age += 1
        if rows == 1:
            before = seconds if math.isnan(self._single_s) else self._single_s
            self._single_s = before + _LEARNING_RATE * (seconds - before)
            self._single_age = 0
        elif self._single_age < _STALE and self._single_s > 0:
            least, most = _ROW_LIMITS
            per_row = min(max((seconds / self._single_s - 1) / (rows - 1), least), most)
            self.per_row += _LEARNING_RATE * (per_row - self.per_row)

    def interrupt(self) -> None:
        """Other work has come between two windows, so the next may be for another context. It ends a trial."""
        self._since_trial = max(self._since_trial, self._depth)
        if self._covariance.min() < _UNKNOWN:
            self._covariance += _UNKNOWN**2

    def observe_pace(self, rows: int, seconds: float, pace: WindowKind | None) -> None:
        """The time since the window before. A change of pace has none, and says nothing."""
        self._since_trial += 1
        self._covariance += _COMMON_DRIFT**2 + _DRIFT**2 * np.eye(len(WindowKind))
        if pace is None or not seconds > 0:
            return
        spread = self._covariance[pace].copy()
        variance = spread[pace] + _NOISE**2
        error = math.log(seconds / self.window(rows)) - self._log_times[pace]
        most = _SIGMAS * math.sqrt(variance)
        self._log_times += spread / variance * min(max(error, -most), most)
        self._covariance -= np.outer(spread, spread) / variance

    def least_chance(self, hope: float) -> float:
        """The chance of holding from which a guess pays, for one that may have the chance `hope`.

        While the answer is in doubt, there is now and then a trial of the way that is known less well.
        """
        if self._since_trial < self._depth:
            return self._trial
        _, fresh, held = np.exp(self._log_times - self._log_times[WindowKind.PLAIN])
        # A guess gets the benefit of the doubt, since only guessing shows what it costs.
        doubt = math.sqrt(_FRESH_OVER_PLAIN @ self._covariance @ _FRESH_OVER_PLAIN)
        wasted = max(fresh * math.exp(-min(doubt, _NOISE)) - 1, _LEAST_WASTE)
        least = wasted / (wasted + 1 - held) if held < 1 else math.inf
        if self._since_trial < _TRIAL_EVERY:
            return least
        by_pace = np.array([0, (1 - hope) * fresh, hope * held])
        guessing = by_pace.sum()  # the time that a window then takes, in plain windows
        slope = by_pace - [guessing, 0, 0]  # of that, against the logarithm of each pace
        is_clear = (guessing - 1) ** 2 > _SIGMAS**2 * slope @ self._covariance @ slope
        if is_clear:
            return least
        plain_is_less_known = self._covariance.diagonal() @ [1, hope - 1, -hope] > 0
        self._trial = math.inf if plain_is_less_known else 0
        self._since_trial = 0
        return self._trial


_MEMORY = 0.95  # how much of a record is kept at each new observation
_PRIOR_WEIGHT = 2.0  # in drafts
# A costly source that does not pay at present is tried now and then, for at most this share of the time.
_PROBE_SHARE = 0.005
_PROBE_EVERY = 16  # windows, at least


class Drafting(NamedTuple):
    """An engine's settings for drafts and guesses."""

    sources: Sequence[DraftSource] = ()
    most_rows: int = 1  # of one sequence in a window: the config's `spec`
    selective: bool = False  # drafts are cut to those that pay
    guess: str = "never"


class _Record(NamedTuple):
    """Of runs of drafts that end at the first failure. Old ones fade."""

    passed: float = 0
    tried: float = 0

    def after(self, passed: int, *, has_failed: bool) -> Self:
        failed = 1 if has_failed else 0
        return type(self)(_MEMORY * self.passed + passed, _MEMORY * self.tried + passed + failed)

    def share(self, prior: float) -> float:
        return (self.passed + _PRIOR_WEIGHT * prior) / (self.tried + _PRIOR_WEIGHT)

    def best_case(self, prior: float) -> float:
        """The share, with one standard error more."""
        share = self.share(prior)
        return min(share + math.sqrt(share * (1 - share) / (self.tried + _PRIOR_WEIGHT)), 1)


class _Standing(NamedTuple):
    """What is known of one source."""

    latest: Proposal | None = None
    asked_at: int = 0  # in windows
    offers: _Record = _Record()  # of the drafts that it began, those that it gave


class _Open(NamedTuple):
    """A proposal that is still to be scored. It says nothing if the token before it was a wrong guess."""

    position: int  # of that token
    tokens: list[int]  # from that token on
    kind: str


class Policy:
    """For one request. Every proposal is scored against what is then generated, used or not."""

    def __init__(self, drafting: Drafting, costs: Costs) -> None:
        self.guess = drafting.guess
        self._sources, self._selective = drafting.sources, drafting.selective
        self._costs = costs
        self._records: dict[str, _Record] = {}
        self._open: list[_Open] = []
        self._standings = dict.fromkeys(drafting.sources, _Standing())
        self._hope = 0.5  # that a guess right behind a window holds, going by the last proposal
        self._windows = 0

    def _record(self, kind: str) -> _Record:
        return self._records.get(kind, _Record())

    def _chance(self, proposal: Proposal) -> float:
        return self._record(proposal.kind).share(proposal.prior)

    def _best_length(self, chance: float, most: int, others: int, cost: float = 0, offered: float = 1) -> int:
        """The number of drafts that gives most tokens for the time, in a window with `others` more rows.

        Each that is begun takes `cost`, and is given with the chance `offered`. One that is not ends them.
        """
        tokens = rows = others + 1.0
        drafting = 0.0  # its time, in one-row windows
        rates = [tokens / self._costs.window(rows)]
        for earlier in range(most):
            drafting += cost * offered**earlier
            rows += offered ** (earlier + 1)
            tokens += (offered * chance) ** (earlier + 1)
            rates.append(tokens / (self._costs.window(rows) + drafting))
        return rates.index(max(rates))

    def _worth_asking(self, source: DraftSource, limit: int, others: int, needed: float, rival: float) -> int:
        """How many drafts a costly source should make. It is not asked for those that would be cut."""
        latest, _, offers = self._standings[source]
        chance = self._chance(latest) if latest else 1.0
        offered = offers.share(prior=1)
        # A guess that holds saves a window at most, so one that is offered more seldom than it costs cannot pay.
        if chance < needed or (needed and offered < source.cost):
            return 0
        if not self._selective:
            return limit
        if chance <= rival:
            return 0
        # Only asking shows what a source is worth, so a few failures by chance must not silence it.
        best_case = self._record(latest.kind).best_case(latest.prior) if latest else 1.0
        trial = self._best_length(best_case, 1, others, source.cost, offered)
        return max(self._best_length(chance, limit, others, source.cost, offered), trial)

    def _is_due(self, source: DraftSource) -> bool:
        waited = self._windows - self._standings[source].asked_at
        return waited >= max(_PROBE_EVERY, source.cost / _PROBE_SHARE)

    def _propose(
        self, lead: Lead, limit: int, others: int, *, needed: float = 0, is_guess: bool = False
    ) -> tuple[list[int], float]:
        """The likeliest proposal, and the chance of each of its tokens. Costly sources must promise `needed`."""
        best: list[int] = []
        best_chance = 0.0
        for source in self._sources:
            asked = limit
            if source.cost:
                asked = self._worth_asking(source, limit, others, needed, best_chance)
                if asked and is_guess:  # its first token is the window's own row
                    asked = min(asked + 1, limit)
                if not asked and self._is_due(source):
                    asked = 1
            if not asked:
                continue
            if source.state and (lead.pages is None or not source.state.is_intact):
                continue  # it cannot write its state at present
            proposal = self._ask(source, lead, asked)
            chance = self._chance(proposal) if proposal.tokens else 0.0
            if chance > best_chance:
                best, best_chance = proposal.tokens, chance
        return best, best_chance

    def _ask(self, source: DraftSource, lead: Lead, limit: int) -> Proposal:
        proposal = source.propose(lead, limit)
        count = len(proposal.tokens)
        offers = self._standings[source].offers.after(count, has_failed=count < limit)
        self._standings[source] = _Standing(proposal, self._windows, offers)
        if count:
            tokens = [int(lead.tokens[-1]), *proposal.tokens]
            self._open.append(_Open(len(lead.tokens) - 1, tokens, proposal.kind))
        return proposal

    def _cut(self, drafts: list[int], chance: float, others: int) -> list[int]:
        return drafts[: self._best_length(chance, len(drafts), others)] if self._selective else drafts

    def drafts(self, lead: Lead, limit: int, others: int) -> tuple[list[int], float]:
        """Drafts for a confirmed window, and the chance that it is accepted whole."""
        if not limit:
            return [], 1.0
        drafts, chance = self._propose(lead, limit, others)
        drafts = self._cut(drafts, chance, others)
        self._hope = chance ** (len(drafts) + 1)
        return drafts, chance ** len(drafts)

    def guess_window(self, lead: Lead, limit: int, others: int, so_far: float) -> tuple[list[int], float]:
        """A window to follow those in flight, whose tokens are all right with the chance `so_far`."""
        least = self._costs.least_chance(self._hope) if self.guess == "auto" else 0
        if so_far < least:
            return [], 0
        needed = least / so_far if least else 0
        window, chance = self._propose(lead, limit, others, needed=needed, is_guess=True)
        window = window[:1] + self._cut(window[1:], chance, others)
        self._hope = chance ** max(len(window), 1)
        return (window, self._hope) if so_far * chance >= least else ([], 0)

    def observe(self, tokens: Tokens) -> None:
        """Score the open proposals against the confirmed tokens."""
        self._windows += 1
        still_open = []
        for proposal in self._open:
            actual = tokens[proposal.position :][: len(proposal.tokens)].tolist()
            pairs = zip(actual, proposal.tokens, strict=False)
            same = next((i for i, (a, b) in enumerate(pairs) if a != b), len(actual))
            is_wrong = same < len(actual)
            if not is_wrong and same < len(proposal.tokens):
                still_open.append(proposal)
            elif same:
                record = self._record(proposal.kind)
                self._records[proposal.kind] = record.after(same - 1, has_failed=is_wrong)
        self._open = still_open
