"""Where drafts come from."""

import operator
from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Int

from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.kernels.rows import Rows
from strata_jax.models.layers.block import Residual
from strata_jax.runtime.state import DeviceState
from strata_jax.scheduling.batch import Tokens
from strata_jax.text.guide import Guide

_LONGEST_MATCH = 16
# By the length of the repeat: the kind of proposal, and the acceptance to expect before any is measured.
_MATCHES = [
    (12, "suffix12", 0.85),
    (6, "suffix6", 0.6),
    (4, "suffix4", 0.4),
    (3, "suffix3", 0.3),
    (2, "suffix2", 0.2),
]


@runtime_checkable
class Drafter(Protocol):
    """Anything that guesses what comes next. A wrong guess costs time, and never changes the output."""

    def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        """Up to `limit` tokens that may follow `tokens`.

        Under the pipeline, `tokens` can end in drafts that are later rejected, so do not assume that
        one call's tokens extend the last call's.
        """
        ...


class Proposal(NamedTuple):
    tokens: list[int]
    kind: str = ""  # proposals of a kind are accepted about equally often
    prior: float = 0.7  # the share that is taken to be right until that is measured: a usual draft head's


class Lead(NamedTuple):
    """A sequence, as far as it goes."""

    tokens: Tokens
    verified: int  # how many of them the main model has run
    slot: int = 0
    pages: Int[np.ndarray, "slots pages"] | None = None  # None while no state may be written


class DraftSource(Protocol):
    """A drafter, as the engine sees it. One object serves every sequence, where the last stage is.

    A source with `state` has pages and slots as a stage does, and they are shared, kept and restored with those.
    """

    cost: float = 0.0  # of one draft, as a share of a one-row window
    state: DeviceState | None = None

    def propose(self, lead: Lead, limit: int) -> Proposal: ...

    def follow(self, tokens: Tokens, hidden: Residual, rows: Rows) -> None:
        """The main model has run these rows."""
        return

    def catch_up(self) -> None:
        """Write to `state` what `follow` has put off, since the state is about to be copied."""
        return


class SuffixLookup(DraftSource):
    def propose(self, lead: Lead, limit: int) -> Proposal:
        """What followed the longest, then latest, earlier occurrence of the last tokens."""
        tokens = lead.tokens
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        length = 1
        while len(ends) and length < min(_LONGEST_MATCH, len(tokens)):
            longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
            if not len(longer):
                break
            ends, length = longer, length + 1
        for least, kind, prior in _MATCHES:
            if length >= least:
                following = tokens[ends[-1] + 1 :][:limit]
                # A repeat that runs into the present is a cycle, and goes round again.
                return Proposal(np.resize(following, limit).tolist(), kind, prior)
        return Proposal([])


class Forced(DraftSource):
    """What one request's grammar leaves no choice about."""

    def __init__(self, guide: Guide) -> None:
        self._guide = guide

    def propose(self, lead: Lead, limit: int) -> Proposal:
        return Proposal(self._guide.forced(lead.tokens, limit), "forced", prior=1.0)


class UsersDrafter(DraftSource):
    def __init__(self, drafter: Drafter, vocabulary: int) -> None:
        self._drafter, self._vocabulary = drafter, vocabulary

    def propose(self, lead: Lead, limit: int) -> Proposal:
        name = type(self._drafter).__name__
        with jax_settings.unpinned():
            proposed = self._drafter.propose(lead.tokens.tolist(), limit)
        try:
            drafts = [operator.index(token) for _, token in zip(range(limit), proposed, strict=False)]
        except TypeError:
            raise StrataError(f"{name}.propose must return token ids, not {proposed!r:.60}") from None
        if bad := [token for token in drafts if not 0 <= token < self._vocabulary]:
            raise StrataError(f"{name} proposed the id {bad[0]}, outside 0 to {self._vocabulary - 1}")
        return Proposal(drafts, "object")
