"""Activations as int8, with a scale for each run of 32."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.launch import Tuning, launch
from pallas_kernels.quant.decoders import QUADS, RUN, Index
from pallas_kernels.work import LiveRows, of_any_length, rows_of

LEAST_SCALE = 1e-30  # so that a row of zeros is not divided by zero
_RUNS = 16  # for one program
_WORDS = QUADS + 4  # of a `RoundedRun`


def to_int8(x: Float[Array, "groups n"]) -> tuple[Float[Array, "groups n"], Float[Array, " groups"]]:
    """Quantize each group to int8. Returns the codes, still as floats, and the scales."""
    scale = jnp.abs(x).max(axis=1) / 127
    return jnp.floor(x / jnp.maximum(scale, LEAST_SCALE)[:, None] + 0.5), scale


class RoundedRun(NamedTuple):
    quads: list[Array]
    scale: Array
    total: Array  # of its values as rounded, which the types that have an offset multiply it by
    halves: list[Array]  # the totals of each


class Rounded(NamedTuple):
    """Rows in int8. A run is the twelve words of `RoundedRun`; a thread loads up to four, next to its neighbour's."""

    words: Any  # (T, 3, runs, 4)

    @classmethod
    def shape(cls, rows: int, width: int) -> Self:
        return cls(jax.ShapeDtypeStruct((rows, _WORDS // 4, width // RUN, 4), jnp.int32))

    def read(self, row: Index, run: Int[Array, "lanes 1"]) -> RoundedRun:
        def load(first: int, count: int) -> tuple[Array, ...]:
            each = first % 4 + lax.broadcasted_iota(jnp.int32, (1, 1, count), 2)
            return jnp.unstack(self.words[row, first // 4, run[..., None], each], axis=-1)

        words = [*load(0, 4), *load(4, 4), *load(8, 2), *load(10, 2)]  # most types do not need the last two
        scale, total, *halves = (lax.bitcast_convert_type(word, jnp.float32) for word in words[QUADS:])
        return RoundedRun(words[:QUADS], scale, total, halves)

    def store(self, row: Index, run: Int[Array, " runs"], x: Float[Array, "runs 32"]) -> None:
        """Round `x` into the ref."""
        codes, scale = to_int8(x)
        shifted = (codes.astype(jnp.int32).reshape(-1, QUADS, 4) & 255) << (8 * lax.iota(jnp.int32, 4))
        halves = codes.reshape(-1, 2, RUN // 2).sum(axis=2)
        floats = [scale[:, None] * each for each in (1, halves.sum(axis=1, keepdims=True), halves)]
        at = 0
        for words in [shifted.sum(axis=2), *(lax.bitcast_convert_type(each, jnp.int32) for each in floats)]:
            word = at + lax.iota(jnp.int32, words.shape[1])[None]
            self.words[row, word >> 2, run[:, None], word & 3] = words
            at += words.shape[1]


@functools.partial(jax.jit, static_argnames="tuning")
def round_rows(x: Float[Array, "T K"], rows: LiveRows, *, tuning: Tuning) -> Rounded:
    runs = x.shape[1] // RUN

    def kernel(x_ref: Any, rows: LiveRows, out: Rounded) -> None:
        run = jnp.minimum(rows_of(pl.program_id(1), _RUNS), runs - 1)
        at = run[:, None] * RUN + lax.iota(jnp.int32, RUN)[None]
        rows.each_row()(lambda row: out.store(row, run, x_ref[row, at]))

    grid = rows.programs, pl.cdiv(runs, _RUNS)
    return launch(
        kernel,
        *(x, of_any_length(rows)),
        name="round_rows",
        grid=grid,
        out_shape=Rounded.shape(*x.shape),
        tuning=tuning,
        any_length=True,
    )
