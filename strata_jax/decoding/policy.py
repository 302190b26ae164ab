"""When to draft, how far, and when to guess. None of it can change the output."""

import dataclasses
import math
from collections.abc import Sequence

from strata_jax.decoding.drafters import Proposal, Source, Tokens

_MEMORY = 0.95  # how much of a kind's record is kept at each new observation
_PRIOR_WEIGHT = 2.0
_PROBE_EVERY = 16  # windows between tries of a costly source that does not pay at present
LIKELY = 0.5  # a lost guess takes cores and delays the front stage, so an even chance is the least


@dataclasses.dataclass
class WindowCost:
    """The time of each further row, as a share of a one-row window. It describes the machine."""

    per_row: float = 0.35
    _single: float = math.nan
    _age: int = 0

    def observe(self, rows: int, seconds: float) -> None:
        self._age += 1
        if rows == 1:
            self._single = seconds if math.isnan(self._single) else 0.7 * self._single + 0.3 * seconds
            self._age = 0
        elif self._age < 16 and self._single > 0:  # an old time was for a shorter context
            self.per_row += 0.2 * (
                min(max((seconds / self._single - 1) / (rows - 1), 0.02), 1) - self.per_row
            )


class Policy:
    """For one request. Every proposal is scored against what is then generated, used or not."""

    def __init__(self, sources: Sequence[Source], cost: WindowCost, *, selective: bool, guess: str) -> None:
        self._sources, self.cost, self._selective, self.guess = sources, cost, selective, guess
        self._records: dict[str, tuple[float, float]] = {}  # right drafts, and drafts that were judged
        self._open: list[tuple[int, Proposal]] = []
        self._last_chance = dict.fromkeys(sources, 1.0)
        self._unprobed = 0  # windows

    def _chance(self, proposal: Proposal) -> float:
        right, judged = self._records.get(proposal.kind, (0, 0))
        return (right + _PRIOR_WEIGHT * proposal.prior) / (judged + _PRIOR_WEIGHT)

    def _best_length(self, chance: float, most: int, draft_cost: float = 0) -> tuple[float, int]:
        """The most tokens for the time, and the number of drafts that gives it."""
        per_draft = self.cost.per_row + draft_cost
        rates = [sum(chance**i for i in range(n + 1)) / (1 + n * per_draft) for n in range(most + 1)]
        return max(rates), rates.index(max(rates))

    def _propose(
        self, tokens: Tokens, verified: int, limit: int, needed: float = 0
    ) -> tuple[list[int], float]:
        """The likeliest proposal, and the chance of each of its tokens. Costly sources must promise `needed`."""
        best: tuple[list[int], float] = [], 0.0
        probe = self._unprobed >= _PROBE_EVERY
        self._unprobed *= not probe
        for source in self._sources:
            if source.cost and not probe:
                last = self._last_chance[source]
                pays = self._best_length(last, limit, source.cost)[1] > 0 and last > best[1]
                if last < needed or (self._selective and not pays):
                    continue
            proposal = source.propose(tokens, verified, limit)
            if proposal.tokens:
                if len(tokens) == verified + 1 or needed:
                    self._open.append(
                        (len(tokens), proposal._replace(tokens=[int(tokens[-1]), *proposal.tokens]))
                    )
                self._last_chance[source] = chance = self._chance(proposal)
                best = max(best, (proposal.tokens, chance), key=lambda found: found[1])
            elif source.cost:
                self._last_chance[source] *= _MEMORY
        return best

    def _cut(self, drafts: list[int], chance: float) -> list[int]:
        return drafts[: self._best_length(chance, len(drafts))[1]] if self._selective else drafts

    def drafts(self, tokens: Tokens, limit: int) -> tuple[list[int], float]:
        """Drafts for a confirmed window, and the chance that it is accepted whole."""
        drafts, chance = self._propose(tokens, len(tokens) - 1, limit) if limit else ([], 1.0)
        drafts = self._cut(drafts, chance)
        return drafts, chance ** len(drafts)

    def guess_window(
        self, tokens: Tokens, verified: int, limit: int, so_far: float
    ) -> tuple[list[int], float]:
        """A window to follow those in flight, whose tokens are all right with the chance `so_far`."""
        careful = self.guess == "auto"
        if careful and so_far < LIKELY:
            return [], 0
        window, chance = self._propose(tokens, verified, limit, LIKELY / so_far if careful else 0)
        if not window or (careful and so_far * chance < LIKELY):
            return [], 0
        window = window[:1] + self._cut(window[1:], chance)
        return window, chance ** len(window)

    def observe(self, tokens: Tokens) -> None:
        """Score the open proposals against the confirmed tokens."""
        still_open = []
        self._unprobed += 1
        for start, proposal in self._open:
            # A proposal is kept with the token before it: if that was a wrong guess, it says nothing.
            actual = tokens[start - 1 : start - 1 + len(proposal.tokens)].tolist()
            same = next(
                (i for i, (a, b) in enumerate(zip(actual, proposal.tokens, strict=False)) if a != b), None
            )
            if same is None and len(actual) < len(proposal.tokens):
                still_open.append((start, proposal))
            elif same != 0:
                right, judged = self._records.get(proposal.kind, (0, 0))
                now = (len(actual) if same is None else same) - 1
                self._records[proposal.kind] = (
                    _MEMORY * right + now,
                    _MEMORY * judged + now + (same is not None),
                )
        self._open = still_open
