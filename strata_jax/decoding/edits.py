"""What a request's interventions come to, as plain data that can cross to another host."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from strata_jax.models.block import LayerEdit


class Edits(NamedTuple):
    digest: str  # equal for those that change the model alike, in any process
    steered: Sequence[int]  # the layers that have a shift. Only those travel with each batch
    shifts: Float[np.ndarray, "steered *C d"]
    muted: Bool[np.ndarray, "layers E"]

    @classmethod
    def of(
        cls,
        shifts: Mapping[int, Float[np.ndarray, "*C d"]],
        muted: Bool[np.ndarray, "layers E"],
        residual: tuple[int, ...],
    ) -> Self:
        """`shifts` is by layer, and `residual` is the shape of each."""
        steered = sorted(shifts)
        stacked = np.array([shifts[layer] for layer in steered], np.float32).reshape(-1, *residual)
        digest = hashlib.sha256(repr(steered).encode() + stacked.tobytes() + muted.tobytes()).hexdigest()
        return cls(digest, steered, stacked, muted)

    def for_layers(self, layers: range) -> LayerEdit:
        """One for every layer, stacked, so that a program's operands do not show which layers are named."""
        shifts = np.zeros((len(self.muted), *self.shifts.shape[1:]), np.float32)
        shifts[list(self.steered)] = self.shifts
        return LayerEdit(shifts[layers], self.muted[layers])
