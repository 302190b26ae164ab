"""Activations as int8, with a scale for each run of 32."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.decoders import QUADS, RUN, Index
from pallas_kernels.launch import Tuning, launch
from pallas_kernels.work import Dense, rows_of

_RUNS = 16  # for one program
_SCALE, _SUM, _HALVES = QUADS, QUADS + 1, QUADS + 2


def to_int8(x: Float[Array, "groups n"]) -> tuple[Float[Array, "groups n"], Float[Array, " groups"]]:
    """The codes, still as floats, and each group's scale."""
    scale = jnp.abs(x).max(axis=1) / 127 + 0 * x.sum(axis=1)  # the maximum alone would hide a NaN
    return jnp.floor(x / jnp.maximum(scale, 1e-30)[:, None] + 0.5), scale


class Rounded(NamedTuple):
    """Each run's eight words of codes, its scale, and the sums of its values as rounded: of all, and of each half.

    Runs are the last axis, since neighbouring threads take neighbouring runs. One array needs one address.
    """

    words: Any  # (T, 12, runs)

    @classmethod
    def shape(cls, rows: int, width: int) -> Self:
        return cls(jax.ShapeDtypeStruct((rows, _HALVES + 2, width // RUN), jnp.int32))

    def quad(self, row: Index, run: Array, j: int) -> Array:
        return self.words[row, j, run]

    def scale(self, row: Index, run: Array) -> Array:
        return lax.bitcast_convert_type(self.words[row, _SCALE, run], jnp.float32)

    def total(self, row: Index, run: Array, half: int | None) -> Array:
        """What the types that have an offset multiply it by."""
        return lax.bitcast_convert_type(
            self.words[row, _SUM if half is None else _HALVES + half, run], jnp.float32
        )

    def store(self, row: Index, run: Int[Array, " runs"], x: Float[Array, "runs 32"]) -> None:
        """Round `x` into the ref."""
        codes, scale = to_int8(x)
        shifted = (codes.astype(jnp.int32).reshape(-1, QUADS, 4) & 255) << (8 * lax.iota(jnp.int32, 4))
        halves = codes.reshape(-1, 2, RUN // 2).sum(axis=2)
        floats = {_SCALE: jnp.float32(1), _SUM: halves.sum(axis=1, keepdims=True), _HALVES: halves}
        planes = {
            at: lax.bitcast_convert_type(scale[:, None] * value, jnp.int32) for at, value in floats.items()
        }
        for at, words in ({0: shifted.sum(axis=2)} | planes).items():
            self.words[row, at + lax.iota(jnp.int32, words.shape[1])[None], run[:, None]] = words


@functools.partial(jax.jit, static_argnames="tuning")
def round_rows(x: Float[Array, "T K"], rows: Dense, *, tuning: Tuning) -> Rounded:
    runs = x.shape[1] // RUN

    def kernel(x_ref: Any, rows: Dense, out: Rounded) -> None:
        run = jnp.minimum(rows_of(pl.program_id(1), _RUNS), runs - 1)
        at = run[:, None] * RUN + lax.iota(jnp.int32, RUN)[None]
        rows.each_row(lambda row: out.store(row, run, x_ref[row, at]))

    grid = rows.programs, pl.cdiv(runs, _RUNS)
    return launch(
        kernel, x, rows, name="round_rows", grid=grid, out_shape=Rounded.shape(*x.shape), tuning=tuning
    )
