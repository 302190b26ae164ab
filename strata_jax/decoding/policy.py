"""When to draft, how far, and when to guess. None of it can change the output."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from strata_jax.decoding.batch import Tokens
from strata_jax.decoding.costs import Costs
from strata_jax.decoding.drafters import Lead, Proposal, Source

_MEMORY = 0.95  # how much of a kind's record is kept at each new observation
_PRIOR_WEIGHT = 2.0  # in drafts
_PROBE_EVERY = 16  # windows between tries of a costly source that does not pay at present


class Drafting(NamedTuple):
    """An engine's settings for drafts and guesses."""

    sources: Sequence[Source] = ()
    spec: int = 1  # most rows of one sequence in a window
    selective: bool = False  # drafts are cut to those that pay
    guess: str = "never"


class _Record(NamedTuple):
    right: float = 0
    judged: float = 0


class _Open(NamedTuple):
    """A proposal that is still to be scored. It says nothing if the token before it was a wrong guess."""

    position: int  # of that token
    tokens: list[int]  # from that token on
    kind: str


class Policy:
    """For one request. Every proposal is scored against what is then generated, used or not."""

    def __init__(self, drafting: Drafting, costs: Costs) -> None:
        self._sources, self._selective, self.guess = drafting.sources, drafting.selective, drafting.guess
        self._costs = costs
        self._records: dict[str, _Record] = {}
        self._open: list[_Open] = []
        self._last_chance = dict.fromkeys(drafting.sources, 1.0)
        self._hope = 0.5  # that a guess right behind a window holds, going by the last proposal
        self._unprobed = 0  # windows

    def _chance(self, proposal: Proposal) -> float:
        right, judged = self._records.get(proposal.kind, _Record())
        return (right + _PRIOR_WEIGHT * proposal.prior) / (judged + _PRIOR_WEIGHT)

    def _best_length(self, chance: float, most: int, others: int, draft_cost: float = 0) -> int:
        """The number of drafts that gives most tokens for the time, in a window with `others` more rows."""
        expected = itertools.accumulate(chance**i for i in range(most + 1))
        rates = [
            (others + tokens) / (self._costs.window(others + 1 + drafts) + drafts * draft_cost)
            for drafts, tokens in enumerate(expected)
        ]
        return rates.index(max(rates))

    def _is_worth_asking(self, source: Source, limit: int, others: int, needed: float, rival: float) -> bool:
        last = self._last_chance[source]
        if last < needed:
            return False
        return not self._selective or (
            last > rival and self._best_length(last, limit, others, source.cost) > 0
        )

    def _propose(self, lead: Lead, limit: int, others: int, needed: float = 0) -> tuple[list[int], float]:
        """The likeliest proposal, and the chance of each of its tokens. Costly sources must promise `needed`."""
        best: list[int] = []
        best_chance = 0.0
        is_probe = self._unprobed >= _PROBE_EVERY
        if is_probe:
            self._unprobed = 0
        for source in self._sources:
            if source.state and (lead.pages is None or not source.state.is_intact):
                continue
            if source.cost and not (
                is_probe or self._is_worth_asking(source, limit, others, needed, best_chance)
            ):
                continue
            proposal = source.propose(lead, limit)
            if not proposal.tokens:
                self._last_chance[source] *= _MEMORY
                continue
            self._open.append(
                _Open(len(lead.tokens) - 1, [int(lead.tokens[-1]), *proposal.tokens], proposal.kind)
            )
            chance = self._last_chance[source] = self._chance(proposal)
            if chance > best_chance:
                best, best_chance = proposal.tokens, chance
        return best, best_chance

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
        window, chance = self._propose(lead, limit, others, least / so_far if least else 0)
        window = window[:1] + self._cut(window[1:], chance, others)
        self._hope = chance ** max(len(window), 1)
        return (window, self._hope) if so_far * chance >= least else ([], 0)

    def observe(self, tokens: Tokens) -> None:
        """Score the open proposals against the confirmed tokens."""
        self._unprobed += 1
        still_open = []
        for proposal in self._open:
            actual = tokens[proposal.position :][: len(proposal.tokens)].tolist()
            pairs = zip(actual, proposal.tokens, strict=False)
            same = next((i for i, (a, b) in enumerate(pairs) if a != b), len(actual))
            is_wrong = same < len(actual)
            if not is_wrong and same < len(proposal.tokens):
                still_open.append(proposal)
            elif same:
                right, judged = self._records.get(proposal.kind, _Record())
                self._records[proposal.kind] = _Record(
                    _MEMORY * right + same - 1, _MEMORY * judged + same - 1 + is_wrong
                )
        self._open = still_open
