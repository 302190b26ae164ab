"""Which rows a program runs on."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Int

# XLA's rounding depends on shapes, so every decode window has this width and a count of live rows.
WINDOW = 8


class Run(NamedTuple):
    """Consecutive positions of one sequence. Those before `settled` will never be rolled back."""

    start: int
    length: int
    settled: int
    sequence: int = 0


class Rows(struct.PyTreeNode):
    """The live rows come first, run by run. A prefill chunk is one run, and is final."""

    table: Int[Array | np.ndarray, "4 T"]  # one array, for one transfer
    prefill: bool = struct.field(pytree_node=False)

    @classmethod
    def of(cls, runs: Sequence[Run], width: int = WINDOW, *, prefill: bool = False) -> Self:
        table, row = np.zeros((4, width), np.int32), 0
        for run in runs:
            table[0, row:] = np.arange(run.start, run.start + width - row)
            table[1, row:], table[2, row:] = run.sequence, run.settled
            row += run.length
        table[3] = row
        return cls(table, prefill)

    @property
    def position(self) -> Int[Array, " T"]:
        return jnp.asarray(self.table)[0]

    @property
    def sequence(self) -> Int[Array, " T"]:
        return jnp.asarray(self.table)[1]

    @property
    def settled(self) -> Int[Array, " T"]:
        return jnp.asarray(self.table)[2]

    @property
    def count(self) -> Int[Array, ""]:
        return jnp.asarray(self.table)[3, 0]

    @property
    def live(self) -> Bool[Array, " T"]:
        return jnp.arange(self.table.shape[1]) < self.count

    @property
    def length(self) -> Int[Array, " T"]:
        """How many positions each row can see: none for a dead row."""
        return jnp.where(self.live, self.position + 1, 0)
