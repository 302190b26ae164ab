"""The rows of the output matrix that a draft scores. A window scores them all, so this changes no output."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from strata_jax.config import Config
from strata_jax.models.layers.basic import Linear
from strata_jax.models.layers.mtp import Mtp
from strata_jax.models.model import Model

Ids = Int[np.ndarray, " n"]

CONTEXT_ROWS = 512  # for the tokens of a sequence that are not among the common ones
_REACH = 8 * CONTEXT_ROWS  # uses of such tokens that are looked at, so that a long context costs no more
# `auto` takes this part of the vocabulary, or at least this many, unless that would save under half.
_AUTO_PART, _AUTO_LEAST = 8, 8192


def common_count(config: Config, model: Model) -> int | None:
    """Return how many common tokens a draft scores, or None if it scores all."""
    vocabulary, asked = model.tokens.shape[0], config.draft_vocabulary
    if not model.mtp or asked == "all":
        return None
    if isinstance(asked, int):
        return asked if asked < vocabulary else None
    return max(vocabulary // _AUTO_PART, _AUTO_LEAST) if vocabulary >= 2 * _AUTO_LEAST else None


def _output(model: Model) -> Linear:
    assert model.mtp
    return model.mtp.output or model.head.output


def _padded_rows(output: Linear, ids: Ids, height: int) -> Linear:
    """Gather rows and pad them to one shape, so that they can be an operand. A bias rules out the padding."""
    rows = output.rows(np.pad(ids, (0, height - len(ids))))
    bias = np.where(np.arange(height) < len(ids), 0, -np.inf).astype(np.float32)
    if rows.affine.bias is not None:
        bias += rows.affine.bias
    return rows.replace(affine=rows.affine._replace(bias=bias))


def _context_height(model: Model, count: int) -> int:
    return min(CONTEXT_ROWS, model.tokens.shape[0] - count)


def shapes(model: Model, count: int) -> tuple[Linear, Linear]:
    """Return views with the shapes of the common rows and of one sequence's, for which nothing is read."""
    output, height = _output(model), _context_height(model, count)
    context = output.rows(slice(height))
    return output.rows(slice(count)), context.replace(
        affine=context.affine._replace(bias=np.zeros(height, np.float32))
    )


class Shortlist:
    """The common tokens, and for each sequence the latest of its others."""

    def __init__(self, model: Model, count: int, special: Sequence[int]) -> None:
        """Choose the `count` common tokens.

        `special` tokens come first, up to half of the count: some vocabularies reserve thousands.
        """
        self._output, vocabulary = _output(model), model.tokens.shape[0]
        counted = () if model.common_tokens is None else model.common_tokens
        # Where nothing was counted, the ids tell: BPE makes its tokens in the order of their frequency.
        ranked = np.concatenate([special[: -(-count // 2)], counted, np.arange(count)]).astype(np.int32)
        self.common_ids = np.sort(_first_distinct(ranked, count))
        self.common = self._output.rows(self.common_ids)
        self.context_height = _context_height(model, count)
        self._is_rare = np.ones(vocabulary, bool)
        self._is_rare[self.common_ids] = False

    def rare(self, tokens: Ids) -> Ids:
        """Return the last few thousand of these tokens that are not common, in their order."""
        return tokens[self._is_rare[tokens]][-_REACH:]

    def context_ids(self, rare: Ids) -> Ids:
        return np.sort(_first_distinct(rare[::-1], self.context_height))

    def ids(self, context_ids: Ids) -> Ids:
        """Return the token of each row: the common ones, and then `context`'s."""
        padding = 0, self.context_height - len(context_ids)
        return np.concatenate([self.common_ids, np.pad(context_ids, padding)])

    def context(self, ids: Ids) -> Linear:
        return _padded_rows(self._output, ids, self.context_height)


def on_host(model: Model, shortlist: Shortlist | None) -> Mtp:
    """Return the MTP block as it runs: with a shortlist, its output matrix has just the common rows."""
    assert model.mtp
    return model.mtp.replace(output=shortlist.common) if shortlist else model.mtp


def _first_distinct(ids: Ids, count: int) -> Ids:
    _, first = np.unique(ids, return_index=True)
    return ids[np.sort(first)[:count]]
