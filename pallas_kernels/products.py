"""What one program of a matvec does: a tile of a matrix times a few rows, with each weight decoded once.

Values have the shape (lanes, tile). A thread holds four rows of the matrix and one lane. The lanes split the
columns among them, so a short matrix gets many lanes and narrow tiles, and needs no second pass to add them.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels import intrinsics
from pallas_kernels.decoders import Index
from pallas_kernels.launch import Tuning
from pallas_kernels.rounding import Rounded
from pallas_kernels.stack import Stack, Tile
from pallas_kernels.work import Share

THREAD_ROWS = 4
_FLOAT_WORDS = 4  # that a thread loads in one step, to have enough bytes on their way
_WARPS = (1, 2, 4, 8)  # with more, a thread could not have 255 registers
_PROGRAMS = 128  # about one for each multiprocessor of a large card

Terms = Callable[[Index], Iterable[tuple[Array, Array]]]  # for a row of x, the factors of what a step adds


class Inputs(NamedTuple):
    """Block types multiply the rounded rows, if there are any. Float types never do."""

    floats: Any  # (T, K)
    rounded: Rounded | None = None


class Tiling(NamedTuple):
    rows: int
    warps: int

    @property
    def lanes(self) -> int:
        return 32 * self.warps * THREAD_ROWS // self.rows

    def steps(self, stack: Stack) -> int:
        return pl.cdiv(stack.units, self.lanes * units_in_step(stack))


def units_in_step(stack: Stack) -> int:
    return _FLOAT_WORDS if stack.format.is_float else 1


def choose_tiling(
    stack: Stack, tuning: Tuning, *, copies: int = 1, rows: int | None = None, warps: int | None = None
) -> Tiling:
    """For `copies` such products in a launch. It depends on shapes alone, so every card rounds alike."""

    def cost(tiling: Tiling) -> tuple[int, ...]:
        programs = copies * pl.cdiv(stack.height, tiling.rows)
        threads = max(tuning.threads, programs * 32 * tiling.warps)  # fewer finish no sooner
        return tiling.steps(stack) * threads, tiling.lanes, -min(programs, _PROGRAMS), -tiling.rows

    # Eight rows of a block type fill a 32-byte sector of a plane.
    sizes = [rows] if rows else [4, 8, 16, 32] if stack.format.is_float else [8, 16, 32]
    return min(itertools.starmap(Tiling, itertools.product(sizes, [warps] if warps else _WARPS)), key=cost)


def _int8_terms(tile: Tile, x: Rounded, run: Array, inside: Callable[[Array], Array]) -> Terms:
    groups, dp4a = tile.groups(run), functools.partial(intrinsics.dp4a, interpret=tile.interpret)
    codes = [group.codes(j) for quads, group in groups for j in quads]

    def terms(row: Index) -> Iterable[tuple[Array, Array]]:
        step = inside(x.scale(row, run))
        for half, (quads, group) in enumerate(groups):
            dot = jnp.int32(0)
            for j in quads:
                dot = dp4a(codes[j], x.quad(row, run, j), dot)
            yield dot.astype(jnp.float32) * group.scale, step
            if group.offset is not None:
                yield group.offset, inside(x.total(row, run, half if len(groups) > 1 else None))

    return terms


def _float_terms(tile: Tile, x: Any, unit: Array, inside: Callable[[Array], Array]) -> Terms:
    weights = tile.floats(unit)
    return lambda row: ((w, inside(x[row, unit * len(weights) + i])) for i, w in enumerate(weights))


def accumulate(tile: Tile, x: Inputs, share: Share, tiling: Tiling) -> list[Float[Array, "lanes tile"]]:
    """The tile times each live input of the share; zero for a negative matrix. The caller sums the lanes."""
    stack, lanes = tile.stack, tiling.lanes
    units, steps = units_in_step(stack), tiling.steps(stack)

    def decode(turn: Array) -> Terms:
        wanted = turn * lanes + lax.broadcasted_iota(jnp.int32, (lanes, 1), 0)
        # Knowing that it is small lets LLVM fold constant offsets into the loads.
        wanted &= pl.next_power_of_2(steps * units * lanes) - 1
        whole = steps * units * lanes == stack.units

        def inside(value: Array) -> Array:
            return value if whole else jnp.where(wanted < stack.units, value, 0)

        unit = wanted if whole else jnp.minimum(wanted, stack.units - 1)
        if x.rounded is None or stack.format.is_float:
            return _float_terms(tile, x.floats, unit, inside)
        return _int8_terms(tile, x.rounded, unit, inside)

    def step(i: Array, totals: list[Array]) -> list[Array]:
        decoded = [decode(i * units + turn) for turn in range(units)]

        def add(index: Index, total: Array) -> Array:
            row = share.input(index)
            for terms in decoded:
                for a, b in terms(row):
                    total = intrinsics.fma(a, b, total, interpret=tile.interpret)
            return total

        if isinstance(share.live, int):
            return [add(0, totals[0])]
        # A branch for each row, as registers cannot be indexed. Nested, they take Triton twenty times as long.
        return [
            lax.cond(index < share.live, functools.partial(add, index), lambda total: total, total)
            for index, total in enumerate(totals)
        ]

    # Triton gives the wrong type to a `where` between two constants.
    count = ((jnp.int32(tile.matrix) >= 0) & (share.live > 0)).astype(jnp.int32) * steps
    return lax.fori_loop(0, count, step, [jnp.zeros((lanes, tiling.rows), jnp.float32)] * share.size)
