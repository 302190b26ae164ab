"""The drafters that run on the host. Each is a function from a sequence's tokens and a limit to a proposal."""

import operator
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.drafting.policy import Proposal, Tokens
from strata_jax.text.guide import Guide

Propose = Callable[[Tokens, int], Proposal]

_LONGEST_MATCH = 16
# By the least length of the repeat: the acceptance to expect before any is measured.
_PRIORS = {12: 0.85, 6: 0.6, 4: 0.4, 3: 0.3, 2: 0.2}


@runtime_checkable
class Drafter(Protocol):
    """Anything that guesses what comes next. A wrong guess costs time, and never changes the output."""

    def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        """Up to `limit` tokens that may follow `tokens`.

        Under the pipeline, `tokens` can end in drafts that are later rejected, so do not assume that
        one call's tokens extend the last call's.
        """
        ...


def suffix_drafts(tokens: Tokens, limit: int) -> Proposal:
    """Propose what followed the longest, then latest, earlier occurrence of the last tokens."""
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    length = 1
    while len(ends) and length < min(_LONGEST_MATCH, len(tokens)):
        longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    for least, prior in _PRIORS.items():
        if length >= least:
            following = tokens[ends[-1] + 1 :][:limit]
            # A repeat that runs into the present is a cycle, and goes round again.
            return Proposal(np.resize(following, limit).tolist(), f"suffix{least}", prior)
    return Proposal([])


def forced_drafts(guide: Guide, tokens: Tokens, limit: int) -> Proposal:
    """Propose what a request's grammar leaves no choice about."""
    return Proposal(guide.forced(tokens, limit), "forced", prior=1.0)


def users_drafts(drafter: Drafter, vocabulary: int, tokens: Tokens, limit: int) -> Proposal:
    """Propose what the user's drafter does, after checking that it gave token ids."""
    name = type(drafter).__name__
    with jax_settings.unpinned():
        proposed = drafter.propose(tokens.tolist(), limit)
    try:
        drafts = [operator.index(token) for _, token in zip(range(limit), proposed, strict=False)]
    except TypeError:
        raise StrataError(f"{name}.propose must return token ids, not {proposed!r:.60}") from None
    if bad := [token for token in drafts if not 0 <= token < vocabulary]:
        raise StrataError(f"{name} proposed the id {bad[0]}, outside 0 to {vocabulary - 1}")
    return Proposal(drafts, "object")
