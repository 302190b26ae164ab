"""Where drafts come from."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Int

from strata_jax.base.errors import StrataError
from strata_jax.decoding.pipeline import Pipeline
from strata_jax.placement.sizes import active_bytes

Tokens = Int[np.ndarray, " length"]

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
    prior: float = 0.5


class Source(NamedTuple):
    """`propose(tokens, verified, limit)`, where the main model has run the first `verified` tokens."""

    propose: Callable[[Tokens, int, int], Proposal]
    cost: float = 0.0  # of one draft, as a share of a one-row window


def _suffix(tokens: Tokens, verified: int, limit: int) -> Proposal:
    """What followed the longest, then latest, earlier occurrence of the last tokens."""
    ends, length = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while len(ends) and length < min(_LONGEST_MATCH, len(tokens)):
        longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    for least, kind, prior in _MATCHES:
        if length >= least:  # a repeat that runs into the present is a cycle, and goes round again
            return Proposal(np.resize(tokens[ends[-1] + 1 :][:limit], limit).tolist(), kind, prior)
    return Proposal([])


SUFFIX = Source(_suffix)


def mtp_source(pipeline: Pipeline, floor: float) -> Source:
    def propose(tokens: Tokens, verified: int, limit: int) -> Proposal:
        mtp = pipeline.mtp
        drafts = pipeline.on_last(lambda _: mtp.propose(tokens, verified, limit, floor) if mtp else [])
        return Proposal(drafts, "mtp", 0.7)

    model = pipeline.model
    # A draft reads the head and one layer; a window reads the head and all of them.
    head, layer = model.head.output.nbytes, active_bytes(model.blocks[-1])
    return Source(propose, (head + layer) / (head + len(model.blocks) * layer))


def object_source(drafter: Drafter, vocabulary: int) -> Source:
    def propose(tokens: Tokens, verified: int, limit: int) -> Proposal:
        proposed = drafter.propose(tokens.tolist(), limit)
        try:
            drafts = [operator.index(token) for _, token in zip(range(limit), proposed, strict=False)]
        except TypeError:
            raise StrataError(
                f"{type(drafter).__name__}.propose must return token ids, not {proposed!r:.60}"
            ) from None
        if bad := [token for token in drafts if not 0 <= token < vocabulary]:
            raise StrataError(
                f"{type(drafter).__name__} proposed the id {bad[0]}, outside 0 to {vocabulary - 1}"
            )
        return Proposal(drafts, "object")

    return Source(propose)
