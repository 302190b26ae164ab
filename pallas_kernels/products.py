"""What one program of a matvec does: a tile of a matrix times a few rows, with each weight decoded once.

Values have the shape (lanes, tile). A thread holds four rows of the matrix and one lane. The lanes split the
columns among them, so a short matrix gets many lanes and narrow tiles, and needs no second pass to add them.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels import intrinsics
from pallas_kernels.backend.indices import WARP, WARPS
from pallas_kernels.launch import Tuning
from pallas_kernels.quant.decoders import Index
from pallas_kernels.rounding import Rounded
from pallas_kernels.stack import Stack, Tile
from pallas_kernels.work import Share

THREAD_ROWS = 4
_FLOAT_WORDS = 4  # that a thread loads in one step, to have enough bytes on their way
_FLOATS = 8  # of a row in one step, at most: more would spill
_PROGRAMS = 128  # about one for each multiprocessor of a large card

Terms = Callable[[Index], Iterable[tuple[Array, Array]]]  # for a row of x, the factors of what a step adds


class Activations(NamedTuple):
    """The left side of a product: block types multiply the int8 rows if there are any, and float types never do."""

    floats: Any  # (T, K)
    rounded: Rounded | None = None


class Tiling(NamedTuple):
    rows: int
    warps: int

    @property
    def lanes(self) -> int:
        return WARP * self.warps * THREAD_ROWS // self.rows

    def steps(self, stack: Stack) -> int:
        return pl.cdiv(stack.units, self.lanes * units_in_step(stack))


def units_in_step(stack: Stack) -> int:
    return min(_FLOAT_WORDS, _FLOATS // stack.unit) if stack.format.is_float else 1


def choose_tiling(
    stack: Stack, tuning: Tuning, *, copies: int = 1, rows: int | None = None, warps: int | None = None
) -> Tiling:
    """Tile a product, of which a launch has `copies`. The card plays no part, so every card rounds alike."""

    def cost(tiling: Tiling) -> tuple[int, ...]:
        programs = copies * pl.cdiv(stack.height, tiling.rows)
        threads = max(tuning.threads, programs * WARP * tiling.warps)  # fewer finish no sooner
        return tiling.steps(stack) * threads, tiling.lanes, -min(programs, _PROGRAMS), -tiling.rows

    # Four rows of a block type would waste half of each sector that they load.
    usual = [4, 16, 32] if stack.format.is_float else [16, 32]
    sizes = [rows] if rows else usual
    counts = [warps] if warps else WARPS
    return min((Tiling(size, count) for size in sizes for count in counts), key=cost)


def _int8_terms(tile: Tile, x: Rounded, run: Array, inside: Callable[[Array], Array]) -> Terms:
    groups = tile.groups(run)
    dots = [intrinsics.scaled_dot([group.codes(j) for j in quads], group.scale) for quads, group in groups]

    def terms(row: Index) -> Iterable[tuple[Array, Array]]:
        own = x.read(row, run)
        step = inside(own.scale)
        totals = own.halves if len(groups) > 1 else [own.total]
        for (quads, group), dot, total in zip(groups, dots, totals, strict=True):
            yield dot([own.quads[j] for j in quads]), step
            if group.offset is not None:
                yield group.offset, inside(total)

    return terms


def _float_terms(tile: Tile, x: Any, unit: Array, inside: Callable[[Array], Array]) -> Terms:
    weights = tile.floats(unit, inside)
    first = unit * len(weights)

    def terms(row: Index) -> Iterable[tuple[Array, Array]]:
        if len(weights) == 1:
            return [(weights[0], x[row, first])]
        pairs = (x[row, first[..., None] + (i + lax.iota(jnp.int32, 2))] for i in range(0, len(weights), 2))
        values = (value for pair in pairs for value in jnp.unstack(pair, axis=-1))
        return zip(weights, values, strict=True)

    return terms


def _for_each_live(share: Share, add: Callable[[Index, Any], Any], totals: list[Any]) -> list[Any]:
    """Add to each live row's totals. The loop is unrolled, so that a row has a branch and registers of its own."""
    if isinstance(share.live, int):
        return [add(share.input(0), totals[0])]

    def add_and_shift(index: Index, totals: list[Any]) -> list[Any]:
        first, *rest = totals
        return [*rest, lax.cond(index < share.live, lambda: add(share.input(index), first), lambda: first)]

    return lax.fori_loop(0, share.size, add_and_shift, totals, unroll=True)


def accumulate(
    stacks: Sequence[Stack], row: Int[Array, " tile"], x: Activations, share: Share, tiling: Tiling
) -> list[list[Float[Array, "lanes tile"]]]:
    """For each input of the share, its product with these rows of each stack. The caller sums the lanes.

    The stacks have one shape, and as many weights in a unit.
    """
    tiles = [stack.tile(share.matrix, row[None]) for stack in stacks]
    lanes, units = tiling.lanes, stacks[0].units
    turns, steps = units_in_step(stacks[0]), tiling.steps(stacks[0])
    whole = steps * turns * lanes == units

    def decode(tile: Tile, turn: Array) -> Terms:
        wanted = turn * lanes + lax.broadcasted_iota(jnp.int32, (lanes, 1), 0)
        unit = wanted if whole else jnp.minimum(wanted, units - 1)

        def inside(value: Array) -> Array:
            return value if whole else jnp.where(wanted < units, value, 0)

        if x.rounded is None or tile.stack.format.is_float:
            return _float_terms(tile, x.floats, unit if whole else intrinsics.kept(unit), inside)
        return _int8_terms(tile, x.rounded, unit, inside)

    def step(i: Array, totals: list[list[Array]]) -> list[list[Array]]:
        decoded = [[decode(tile, i * turns + turn) for turn in range(turns)] for tile in tiles]

        def add_to(total: Array, row: Index, each_turn: list[Terms]) -> Array:
            for a, b in itertools.chain.from_iterable(terms(row) for terms in each_turn):
                total = intrinsics.fma(a, b, total)
            return total

        def add(row: Index, totals: list[Array]) -> list[Array]:
            return [add_to(total, row, each_turn) for total, each_turn in zip(totals, decoded, strict=True)]

        return _for_each_live(share, add, totals)

    count = jnp.where((share.matrix >= 0) & (share.live > 0), steps, 0)
    zeros = jnp.zeros((lanes, tiling.rows), jnp.float32)
    return lax.fori_loop(0, count, step, [[zeros] * len(stacks)] * share.size)
