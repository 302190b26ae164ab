"""What a head learns from: tokens, and the rows from which the model chose what follows each."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float16, Int


class Role(enum.IntEnum):
    FIRST = 0  # the row before it is another sequence's, so it cannot be predicted
    READ = 1
    WRITTEN = 2  # by the model itself


class Trace(NamedTuple):
    """Sequences end to end. A hidden row is the input of the output matrix, so it has one stream."""

    tokens: Int[np.ndarray, "*B T"]
    hidden: Float16[np.ndarray, "*B T d"]
    roles: Int[np.ndarray, "*B T"]

    @classmethod
    def joined(cls, traces: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*traces, strict=True)))

    @property
    def length(self) -> int:
        return self.tokens.shape[-1]

    def take(self, index: Int[np.ndarray, "*B T"] | slice) -> Self:
        return type(self)(*(array[index] for array in self))

    def ranked_tokens(self) -> Int[np.ndarray, " n"]:
        """Those that occur, the commonest first."""
        tokens, counts = np.unique(self.tokens, return_counts=True)
        return tokens[np.argsort(-counts, kind="stable")]
