"""Activations as int8, with a scale for as many as share one in the weights that they meet."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels import arithmetic
from pallas_kernels.arithmetic import Activation
from pallas_kernels.intrinsics import EXACT
from pallas_kernels.launch import Tuning, launch
from pallas_kernels.quant.decoders import QUADS, RUN, Index
from pallas_kernels.stack import static
from pallas_kernels.work import LiveRows, of_any_length, rows_of

LEAST_SCALE = 1e-30  # so that a row of zeros is not divided by zero
RUNS = 16  # for one program
_WORDS = QUADS + 4  # of a run: its quads, and then a scale and a total for each of up to two groups


def to_int8(x: Float[Array, "groups n"]) -> tuple[Float[Array, "groups n"], Float[Array, " groups"]]:
    """Quantize keys or values to int8. Returns the codes, still as floats, and each group's scale."""
    scale = jnp.abs(x).max(axis=1) / 127
    return jnp.floor(x / jnp.maximum(scale, LEAST_SCALE)[:, None] + 0.5), scale


class Step(NamedTuple):
    """What the codes of a group of activations stand for."""

    scale: Array
    total: Array  # of its values as rounded, which the types that have an offset multiply it by


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rounded:
    """Rows in int8. A thread loads up to four words of a run, next to its neighbour's."""

    words: Any  # (T, 3, runs, 4)
    group: int = static()  # values that share a scale

    @classmethod
    def shape(cls, rows: int, width: int, group: int) -> Self:
        return cls(jax.ShapeDtypeStruct((rows, _WORDS // 4, width // RUN, 4), jnp.int32), group)

    def _load(self, row: Index, run: Index, first: int, count: int) -> tuple[Array, ...]:
        row, run = (jnp.expand_dims(index, -1) for index in (row, run))
        return jnp.unstack(self.words[row, first // 4, run, lax.iota(jnp.int32, count)], axis=-1)

    def quads(self, row: Index, run: Index) -> list[Array]:
        return [quad for first in range(0, QUADS, 4) for quad in self._load(row, run, first, 4)]

    def quad(self, row: Index, run: Index, j: Array) -> Array:
        return self.words[row, j >> 2, run, j & 3]

    def steps(self, row: Index, run: Index) -> list[Step]:
        """Read those of each group that has a part in the run."""
        words = self._load(row, run, QUADS, 2 * pl.cdiv(RUN, self.group))
        floats = [lax.bitcast_convert_type(word, jnp.float32) for word in words]
        return list(map(Step, floats[::2], floats[1::2]))

    def store(self, row: Index, run: Int[Array, " runs"], x: Float[Array, "runs 32"]) -> None:
        """Round `x`, which is whole groups, into the ref. Runs past the row's end are dropped."""
        codes, scale = arithmetic.round_groups(EXACT, x.reshape(-1, self.group))
        quads = ((codes.reshape(-1, QUADS, 4) & 255) << (8 * lax.iota(jnp.int32, 4))).sum(axis=2)
        step = jnp.stack([scale, scale * codes.sum(axis=1).astype(jnp.float32)], axis=1)
        steps = jnp.broadcast_to(step[:, None], (len(step), pl.cdiv(self.group, RUN), 2)).reshape(
            len(run), -1
        )
        for first, words in [(0, quads), (QUADS, lax.bitcast_convert_type(steps, jnp.int32))]:
            word = first + lax.iota(jnp.int32, words.shape[1])[None]
            self.words[row, word >> 2, run[:, None], word & 3] = words


def round_part(outs: Sequence[Rounded], row: Array, part: Array, values: Callable[[Array], Array]) -> None:
    """Round one program's part of a row into each ref. `values` reads the row's columns."""
    run = rows_of(part, RUNS)
    x = values(jnp.minimum(run, outs[0].words.shape[2] - 1)[:, None] * RUN + lax.iota(jnp.int32, RUN)[None])
    for out in outs:
        out.store(row, run, x)


@functools.partial(jax.jit, static_argnames=("groups", "activation", "tuning"))
def round_rows(
    x: Float[Array, "T K"],
    rows: LiveRows,
    up: Float[Array, "T K"] | None = None,
    *,
    groups: tuple[int, ...],
    activation: Activation | None = None,
    tuning: Tuning,
) -> list[Rounded]:
    """Round `x`, or with an activation that of `x` and `up`, once for each size of group."""

    def kernel(x: Any, up: Any, rows: LiveRows, outs: list[Rounded]) -> None:
        part = pl.program_id(1)

        def values(row: Array, at: Array) -> Array:
            return (
                arithmetic.activate(EXACT, activation, x[row, at], up[row, at]) if activation else x[row, at]
            )

        rows.each_row()(lambda row: round_part(outs, row, part, functools.partial(values, row)))

    return launch(
        kernel,
        *(x, up, of_any_length(rows)),
        name="activate_rows" if activation else "round_rows",
        grid=(rows.programs, pl.cdiv(x.shape[1], RUNS * RUN)),
        out_shape=[Rounded.shape(len(x), x.shape[1], group) for group in groups],
        tuning=tuning,
        any_length=True,
    )
