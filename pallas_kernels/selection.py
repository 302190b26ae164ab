"""Sparse attention's choice of blocks. It reads only the filled keys, and sorts nothing."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels import SCORED_ROWS, WIDE_WINDOW
from pallas_kernels.backend.indices import log2
from pallas_kernels.launch import Tuning, launch
from pallas_kernels.work import rows_of

_SCORED = 16  # blocks in one step of scoring
_PROGRAMS = 128  # that score a window's rows, or a chunk's if it has fewer
_COMPARED = 512  # scores in one step of choosing
_BITS = 31  # of a float, but for its sign
_MAGNITUDE = (1 << _BITS) - 1
_INFINITY = 0x7F800000  # its bits. A NaN has greater ones
_TIE = 1 << 16  # marks a tie, where 1 marks a better score, so that one sum counts both
_DIGIT = 3  # bits of the lowest winning score that one pass finds


def _score(
    q: Array,
    keys: Array,
    pages: Array,
    sequence: Array,
    complete: Array,
    count: Array,
    budget: int,
    tuning: Tuning,
) -> Array:
    """Score each row's blocks, as bits that rise with the scores. A row that keeps all its blocks is skipped."""
    rows, heads, width = q.shape
    per_page = keys.shape[1]
    blocks = pages.shape[1] * per_page
    # A window's rows share one, so that a dead row launches nothing.
    teams = 1 if rows <= WIDE_WINDOW else rows
    programs = min(pl.cdiv(_PROGRAMS, teams), pl.cdiv(blocks, _SCORED))

    def kernel(q: Any, keys: Any, pages: Any, sequence: Any, complete: Any, count: Any, out: Any) -> None:
        team, program = pl.program_id(0), pl.program_id(1)

        @pl.loop(team, jnp.minimum(count[0], team + rows // teams))
        def _(row: Array) -> None:
            filled = complete[row] * (complete[row] > budget).astype(jnp.int32)

            @pl.loop(0, lax.div(filled + (programs - program) * _SCORED - 1, programs * _SCORED))
            def _(i: Array) -> None:
                block = jnp.minimum(rows_of(i * programs + program, _SCORED), filled - 1)
                page = pages[sequence[row], lax.div(block, per_page)]
                channel = lax.broadcasted_iota(jnp.int32, (1, width), 1)
                tile = keys[page[:, None], lax.rem(block, per_page)[:, None], channel]
                dots = [(tile * q[row, head, :][None]).sum(axis=1) for head in range(heads)]
                total = functools.reduce(jnp.add, (jnp.maximum(dot, 0) for dot in dots))
                bits = lax.bitcast_convert_type(total, jnp.int32) & _MAGNITUDE
                out[row, block] = jnp.minimum(bits, _INFINITY)

    args = q, keys, pages, sequence, complete, count
    shape = jax.ShapeDtypeStruct((rows, blocks), jnp.int32)
    return launch(kernel, *args, name="score_blocks", grid=(teams, programs), out_shape=shape, tuning=tuning)


def _tally(before: tuple[Array, Array], marks: Array) -> tuple[Array, Array]:
    """Add a sum of marks to the counts of blocks that beat the lowest winning score, and that tie with it."""
    better, ties = before
    return better + (marks & (_TIE - 1)), ties + (marks >> log2(_TIE))


def _choose(scores: Array, complete: Array, budget: int, tuning: Tuning) -> Array:
    padded = pl.next_power_of_2(budget)

    def kernel(scores: Any, complete: Any, out: Any) -> None:
        row = pl.program_id(0)
        filled = complete[row]
        steps = lax.div(filled + _COMPARED - 1, _COMPARED)

        def read(i: Array) -> tuple[Array, Array]:
            block = rows_of(i, _COMPARED)
            return block, jnp.where(block < filled, scores[row, jnp.minimum(block, filled - 1)], -1)

        def reaching(floors: Array) -> Array:
            """How many scores reach each floor."""

            def add(i: Array, counts: Array) -> Array:
                return counts + (read(i)[1][None] >= floors[:, None]).astype(jnp.int32)

            return lax.fori_loop(0, steps, add, jnp.zeros((len(floors), _COMPARED), jnp.int32)).sum(axis=1)

        def refine(i: Array, floor: Array) -> Array:
            floors = floor | (lax.iota(jnp.int32, 1 << _DIGIT) << jnp.maximum(_BITS - _DIGIT * (i + 1), 0))
            return jnp.where(reaching(floors) >= budget, floors, floor).max()

        @pl.when(filled <= budget)
        def _all() -> None:
            place = lax.iota(jnp.int32, padded)
            out[row, place] = jnp.where(place < filled, place, -1)

        @pl.when(filled > budget)
        def _best() -> None:
            floor = lax.fori_loop(0, pl.cdiv(_BITS, _DIGIT), refine, jnp.int32(0))
            places_for_ties = budget - reaching(floor + lax.iota(jnp.int32, 1) + 1).sum()

            def write(i: Array, before: tuple[Array, Array]) -> tuple[Array, Array]:
                block, score = read(i)
                marks = jnp.where(score == floor, _TIE, (score > floor).astype(jnp.int32))
                better, ties = _tally(before, marks.cumsum())
                wins = (score > floor) | ((score == floor) & (ties <= places_for_ties))
                place = better + jnp.minimum(ties, places_for_ties) - 1
                out[row, jnp.where(wins, place, budget)] = block  # past the end, a loser is dropped
                return _tally(before, marks.sum())

            lax.fori_loop(0, steps, write, (jnp.int32(0), jnp.int32(0)))

    shape = jax.ShapeDtypeStruct((len(scores), budget), jnp.int32)
    return launch(
        kernel, scores, complete, name="choose_blocks", grid=(len(scores),), out_shape=shape, tuning=tuning
    )


@functools.partial(jax.jit, static_argnames=("budget", "tuning"))
def select_blocks(
    q: Float[Array, "T heads D"],
    keys: Float[Array, "P blocks D"],
    pages: Int[Array, "B pages"],
    sequence: Int[Array, " T"],
    complete: Int[Array, " T"],
    count: Int[Array, " 1"],
    *,
    budget: int,
    tuning: Tuning,
) -> Int[Array, "T budget"]:
    """Choose the best of each row's `complete` blocks, in rising order and then -1. The earlier wins a tie."""

    def piece(first: int) -> Array:
        own = slice(first, first + SCORED_ROWS)
        scores = _score(q[own], keys, pages, sequence[own], complete[own], count - first, budget, tuning)
        return _choose(scores, complete[own], budget, tuning)

    return jnp.concatenate([piece(first) for first in range(0, len(q), SCORED_ROWS)])
