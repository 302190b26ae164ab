"""When to draft, how far, and when to guess, by measured costs. None of it can change the output."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

Tokens = Int[np.ndarray, " length"]

# The time of each further row, as a share of a one-row window: at first, and its least and most.
_ROW_PRIOR = 0.35
_ROW_LIMITS = 0.02, 1.0
_LEARNING_RATE = 0.25
_STALE = 16  # windows, after which the time of a single row was for a shorter context
_MOST_RISE = 2  # of a draft's time over its estimate: more is a pause, which must not silence the source
_FADE = 0.998  # of a measured cost's distance from the estimate, in each window

_LEAST_WASTE = 0.02  # of a lost guess, in plain windows: it takes the loop a little time
# Standard deviations of the logarithm of a time, so 0.03 is about 3%.
_DOUBT = 0.0, 0.3, 0.7  # of each kind at first, beside that of the machine's speed
_UNKNOWN = 2.0  # of that speed, at first and after other work
_COMMON_DRIFT = 0.03  # of all kinds in one window, with the context and the machine's other work
_DRIFT = 0.003  # of each
_NOISE = 0.12  # of one observation

_SIGMAS = 2  # what is further off is an outlier, and what is nearer is in doubt
_FRESH_OVER_PLAIN = np.array([-1, 1, 0])  # takes the logarithm of that ratio from those of the kinds
_TRIAL_EVERY = 8  # windows, while it is in doubt whether to guess


class DraftSource(NamedTuple):
    """What the scheduler knows of a drafter. The runner has the drafter itself, under this name."""

    name: str
    cost: float = 0.0  # of one draft, as a share of a one-row window, until that is measured
    has_state: bool = False  # in pages and slots, as a stage has


class WindowKind(enum.IntEnum):
    """How a window of a sequence that has the stages to itself comes after the one before."""

    PLAIN = 0  # no guess was involved
    FRESH = 1  # it started only once that one was judged, and has a guess behind it
    HELD = 2  # it was a guess, and a new one has taken its place


class Costs:
    """What rows and guesses cost on this machine, learnt from the windows that run.

    On separate devices a lost guess is nearly free. On shared cores it slows the window before it.
    A Kalman filter tells which. It follows the time between windows of each kind, while all of them drift.
    """

    def __init__(self, depth: int, expert_chance: float = 1.0) -> None:
        """`expert_chance` is that of a row's choosing any one expert."""
        self.per_row = _ROW_PRIOR  # of the computing
        self.disk_share = 0.0  # of a one-row window's time, spent waiting for experts to be read
        self._expert_chance = expert_chance
        self._single_s = math.nan  # the time for which a one-row window computes
        self._single_age = 0  # windows since one was timed
        self._unit_s = math.nan  # its whole time, going by the latest window of any width
        self._windows = 0
        self._drafts: dict[str, tuple[float, int]] = {}  # each source's cost, and when it was measured
        self._depth = depth
        self._log_times = np.log([1, 1, 1 / depth])  # as on equal, separate devices
        self._covariance = np.diag(np.square(_DOUBT)) + _UNKNOWN**2
        self._trial = 0.0  # the least chance while a trial lasts
        self._since_trial = depth  # windows since it began

    def window(self, rows: float) -> float:
        """The time of a window of so many rows, in one-row windows."""
        return (1 - self.disk_share) * self._computing(rows) + self.disk_share * self._reading(rows)

    def _computing(self, rows: float) -> float:
        return 1 + (rows - 1) * self.per_row

    def _reading(self, rows: float) -> float:
        """A further row reads the experts that no other has chosen: at first nearly as many as one alone."""
        return (1 - (1 - self._expert_chance) ** rows) / self._expert_chance

    def observe_rows(self, rows: int, busy_s: float, disk_s: float = 0.0) -> None:
        """Take the time for which a window kept the stages busy, and as much of it as they waited for the disk."""
        seconds, reading = busy_s - disk_s, disk_s / self._reading(rows)
        share = reading and reading / (reading + seconds / self._computing(rows))
        self.disk_share += _LEARNING_RATE * (share - self.disk_share)
        self._single_age += 1
        if rows == 1:
            before = seconds if math.isnan(self._single_s) else self._single_s
            self._single_s = before + _LEARNING_RATE * (seconds - before)
            self._single_age = 0
        elif self._single_age < _STALE and self._single_s > 0:
            least, most = _ROW_LIMITS
            per_row = min(max((seconds / self._single_s - 1) / (rows - 1), least), most)
            self.per_row += _LEARNING_RATE * (per_row - self.per_row)
        self._unit_s = busy_s / self.window(rows)
        self._windows += 1

    def draft(self, source: DraftSource) -> float:
        """The time of one draft, in one-row windows. A measurement fades, or a slow spell could silence a source."""
        cost, measured_at = self._drafts.get(source.name, (source.cost, self._windows))
        return source.cost + (cost - source.cost) * _FADE ** (self._windows - measured_at)

    def observe_draft(self, source: DraftSource, seconds: float) -> None:
        """Take the time of one draft. A source that has had a pause also caught up on the windows since."""
        if not self._unit_s > 0:
            return
        before, asked_at = self.draft(source), self._drafts.get(source.name, (0, -math.inf))[1]
        most = _MOST_RISE * before if self._windows - asked_at <= 1 else before
        seen = min(seconds / self._unit_s, most)
        self._drafts[source.name] = before + _LEARNING_RATE * (seen - before), self._windows

    def interrupt(self) -> None:
        """Other work has come between two windows, so the next may be for another context. It ends a trial."""
        self._since_trial = max(self._since_trial, self._depth)
        if self._covariance.min() < _UNKNOWN:
            self._covariance += _UNKNOWN**2

    def observe_interval(self, rows: int, seconds: float, kind: WindowKind | None) -> None:
        """Take the time since the window before. A window between two kinds has none, and says nothing."""
        self._since_trial += 1
        self._covariance += _COMMON_DRIFT**2 + _DRIFT**2 * np.eye(len(WindowKind))
        if kind is None or not seconds > 0:
            return
        spread = self._covariance[kind].copy()
        variance = spread[kind] + _NOISE**2
        error = math.log(seconds / self.window(rows)) - self._log_times[kind]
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
        by_kind = np.array([0, (1 - hope) * fresh, hope * held])
        guessing = by_kind.sum()  # the time that a window then takes, in plain windows
        slope = by_kind - [guessing, 0, 0]  # of that, against the logarithm of each kind
        is_clear = (guessing - 1) ** 2 > _SIGMAS**2 * slope @ self._covariance @ slope
        if is_clear:
            return least
        plain_variance, fresh_variance, held_variance = self._covariance.diagonal()
        plain_is_less_known = plain_variance > (1 - hope) * fresh_variance + hope * held_variance
        self._trial = math.inf if plain_is_less_known else 0
        self._since_trial = 0
        return self._trial


_MEMORY = 0.95  # how much of a record is kept at each new observation
_PRIOR_WEIGHT = 2.0  # in drafts
# A costly source that does not pay at present is tried now and then, for at most this share of the time.
_PROBE_SHARE = 0.005
_PROBE_EVERY = 16  # windows, at least


class Proposal(NamedTuple):
    """A drafter's answer for one sequence."""

    tokens: list[int]
    kind: str = ""  # proposals of a kind are accepted about equally often
    prior: float = 0.7  # the share that is taken to be right until that is measured: a usual draft head's
    error: BaseException | None = None
    seconds: float = 0.0  # for each draft that was begun, if the source is a costly one


class Drafting(NamedTuple):
    """An engine's settings for drafts and guesses."""

    sources: Sequence[DraftSource] = ()
    most_rows: int = 1  # of one sequence in a window: the config's `spec`
    selective: bool = False  # drafts are cut to those that pay
    guess: str = "never"


class _Record(NamedTuple):
    """A fading count of drafts, in runs that end at the first failure."""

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


class _Search(NamedTuple):
    """The best drafts so far for the window that is being formed."""

    so_far: float | None = None  # for a guess: the chance that all the windows in flight are right
    least: float = 0.0  # the chance of holding from which that guess pays
    drafts: Sequence[int] = ()
    chance: float = 0.0  # of each of them


class Policy:
    """Chooses one request's drafts. Every proposal is scored against what is then generated, used or not.

    For each window: `begin`, then `drafts_wanted` and `consider` for each source in turn, and then `choose`.
    """

    def __init__(self, drafting: Drafting, costs: Costs) -> None:
        self.guess, self.sources, self._selective = drafting.guess, drafting.sources, drafting.selective
        self._costs = costs
        self._records: dict[str, _Record] = {}
        self._open: list[_Open] = []
        self._standings = {source.name: _Standing() for source in drafting.sources}
        self._hope = 0.5  # that a guess right behind a window holds, going by the last proposal
        self._windows = 0
        self._search = _Search()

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

    def _worth_asking(self, source: DraftSource, limit: int, others: int) -> int:
        """How many drafts a costly source should make. It is not asked for those that would be cut."""
        latest, _, offers = self._standings[source.name]
        so_far, least, _, rival = self._search
        needed = least / so_far if so_far else 0
        chance = self._chance(latest) if latest else 1.0
        offered, cost = offers.share(prior=1), self._costs.draft(source)
        # A guess that holds saves a window at most, so one that is offered more seldom than it costs cannot pay.
        if chance < needed or (needed and offered < cost):
            return 0
        if not self._selective:
            return limit
        if chance <= rival:
            return 0
        # Only asking shows what a source is worth, so a few failures by chance must not silence it.
        best_case = self._record(latest.kind).best_case(latest.prior) if latest else 1.0
        trial = self._best_length(best_case, 1, others, cost, offered)
        return max(self._best_length(chance, limit, others, cost, offered), trial)

    def begin(self, so_far: float | None) -> bool:
        """Start on a window, and say whether it is worth forming.

        For a guess, `so_far` is the chance that the tokens in flight are all right. A confirmed window has None.
        """
        is_weighed = so_far is not None and self.guess == "auto"
        self._search = _Search(so_far, self._costs.least_chance(self._hope) if is_weighed else 0)
        return so_far is None or so_far >= self._search.least

    def drafts_wanted(self, source: DraftSource, limit: int, others: int) -> int:
        """How many drafts, up to `limit`, to ask of a source, for a window with `others` more rows."""
        if not limit or source not in self.sources:
            return 0
        if not source.cost:
            return limit
        if wanted := self._worth_asking(source, limit, others):
            is_guess = self._search.so_far is not None
            return min(wanted + is_guess, limit)  # a guess's first token is the window's own row
        waited = self._windows - self._standings[source.name].asked_at
        return int(waited >= max(_PROBE_EVERY, self._costs.draft(source) / _PROBE_SHARE))

    def consider(self, source: str, context: Tokens, wanted: int, proposal: Proposal) -> None:
        """Take what a source proposes after `context`, and keep it if it is the likeliest so far."""
        count = len(proposal.tokens)
        offers = self._standings[source].offers.after(count, has_failed=count < wanted)
        self._standings[source] = _Standing(proposal, self._windows, offers)
        if count:
            self._open.append(_Open(len(context) - 1, [int(context[-1]), *proposal.tokens], proposal.kind))
            if (chance := self._chance(proposal)) > self._search.chance:
                self._search = self._search._replace(drafts=proposal.tokens, chance=chance)

    def _cut(self, drafts: list[int], chance: float, others: int) -> list[int]:
        return (
            drafts[: self._best_length(chance, len(drafts), others)] if self._selective and drafts else drafts
        )

    def choose(self, limit: int, others: int) -> tuple[list[int], float]:
        """Up to `limit` drafts for the window, and the chance that they are all right. A guess may get none."""
        so_far, least, best, chance = self._search
        drafts = list(best[:limit])
        if so_far is not None:
            drafts = drafts[:1] + self._cut(drafts[1:], chance, others)
            self._hope = chance ** max(len(drafts), 1)
            return (drafts, self._hope) if so_far * chance >= least else ([], 0)
        drafts = self._cut(drafts, chance, others)
        if limit:
            self._hope = chance ** (len(drafts) + 1)
        return drafts, chance ** len(drafts)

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
