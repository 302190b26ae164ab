"""What one program of a matvec does: a tile of a matrix times a few rows, with each weight decoded once.

Values have the shape (lanes, tile). A thread holds four rows of the matrix and one lane. The lanes split the
columns among them, so a short matrix gets many lanes and narrow tiles, and needs no second pass to add them. An
expert's lanes are the partial sums of `docs/exactness.md`, and are added as that says.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels import arithmetic, intrinsics
from pallas_kernels.arithmetic import FLOAT_STRETCH, FLOAT_SUMS
from pallas_kernels.backend.indices import WARP, WARPS, log2
from pallas_kernels.launch import Tuning
from pallas_kernels.quant.decoders import RUN, Index
from pallas_kernels.rounding import Rounded
from pallas_kernels.stack import Stack, Tile
from pallas_kernels.work import Share, Slots, Work

THREAD_ROWS = 4
_FLOAT_WORDS = 4  # that a thread loads in one step, to have enough bytes on their way
_FLOATS = 8  # of a row in one step, at most: more would spill
_PROGRAMS = 128  # about one for each multiprocessor of a large card

Terms = Callable[[Index], Iterable[tuple[Array, Array]]]  # for a row of x, the factors of what a step adds


class Activations(NamedTuple):
    """The left side of a product: block types multiply the int8 rows if there are any, and float types never do."""

    floats: Any  # (T, K)
    rounded: Sequence[Rounded] = ()  # for each size of group

    def rounded_for(self, stack: Stack) -> Rounded | None:
        if stack.format.is_float or not self.rounded:
            return None
        return next(each for each in self.rounded if each.group == stack.format.group)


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


def _expert_lanes(stack: Stack) -> int:
    return FLOAT_SUMS if stack.format.is_float else arithmetic.stretches(stack.width)


def choose_tiling(
    stack: Stack, work: Work, tuning: Tuning, *, rows: int | None = None, warps: int | None = None
) -> Tiling:
    """Tile a product. The card plays no part, so every card rounds alike."""
    if isinstance(work, Slots):
        rows = rows or RUN
        return Tiling(rows, _expert_lanes(stack) * rows // (WARP * THREAD_ROWS))
    copies = work.busy

    def cost(tiling: Tiling) -> tuple[int, ...]:
        programs = copies * pl.cdiv(stack.height, tiling.rows)
        threads = max(tuning.threads, programs * WARP * tiling.warps)  # fewer finish no sooner
        return tiling.steps(stack) * threads, tiling.lanes, -min(programs, _PROGRAMS), -tiling.rows

    # Four rows of a block type would waste half of each sector that they load.
    usual = [4, 16, 32] if stack.format.is_float else [16, 32]
    sizes = [rows] if rows else usual
    counts = [warps] if warps else WARPS
    return min((Tiling(size, count) for size in sizes for count in counts), key=cost)


def _int8_terms(
    tile: Tile, x: Rounded, unit: Array, inside: Callable[[Array], Array], *, of_expert: bool = False
) -> Terms:
    """An expert multiplies the two scales first, as suits a CPU. The other way takes a card one instruction less."""
    runs, groups = tile.runs(unit), tile.groups_of_unit(unit)
    codes = [[group.codes(j) for _, quads, group in parts for j in quads] for parts in groups]
    firsts = [parts[0][2] for parts in groups]
    scalings = [intrinsics.scaling(group.scale) for group in firsts]

    def terms(row: Index) -> Iterable[tuple[Array, Array]]:
        quads = itertools.chain.from_iterable([x.quads(row, run) for run in runs])
        for own, group, scaled, step in zip(codes, firsts, scalings, x.steps(row, runs[0]), strict=True):
            if group.offset is not None:
                yield group.offset, inside(step.total)
            total = jnp.int32(arithmetic.ROUNDER_BITS)
            for word in own:
                total = intrinsics.dp4a(word, next(quads), total)
            scale = inside(step.scale)
            yield (intrinsics.as_float(total), group.scale * scale) if of_expert else (scaled(total), scale)

    return terms


def _float_terms(tile: Tile, x: Any, unit: Array, inside: Callable[[Array], Array]) -> Terms:
    weights = [weight for run in tile.runs(unit) for weight in tile.floats(run, inside)]
    first = unit * len(weights)

    def terms(row: Index) -> Iterable[tuple[Array, Array]]:
        if len(weights) == 1:
            return [(weights[0], x[row, first])]
        pairs = (x[row, first[..., None] + (i + lax.iota(jnp.int32, 2))] for i in range(0, len(weights), 2))
        values = (value for pair in pairs for value in jnp.unstack(pair, axis=-1))
        return zip(weights, values, strict=True)

    return terms


def _column_terms(tile: Tile, x: Any, place: Array, word: Array, inside: Callable[[Array], Array]) -> Terms:
    weight = tile.weight(word, place)
    return lambda row: [(weight, inside(x[row, word * tile.stack.unit + place]))]


def _within(wanted: Array, count: int, *, always: bool) -> tuple[Array, Callable[[Array], Array]]:
    """Hold indices below `count`. Returns them, and a function that gives zero for those that were not."""
    if always:
        return wanted, lambda value: value
    return jnp.minimum(wanted, count - 1), lambda value: jnp.where(wanted < count, value, 0)


def _for_each_live(share: Share, add: Callable[[Index, Any], Any], totals: list[Any]) -> list[Any]:
    """Add to each live row's totals. The loop is unrolled, so that a row has a branch and registers of its own."""

    def add_and_shift(index: Index, totals: list[Any]) -> list[Any]:
        first, *rest = totals
        is_live = (index == 0) | (index < share.live)  # with no row, there is no step
        return [*rest, lax.cond(is_live, lambda: add(share.input(index), first), lambda: first)]

    return lax.fori_loop(0, share.size, add_and_shift, totals, unroll=True)


def _add_steps(
    share: Share, steps: Index, decode: Callable[[Array], list[list[Terms]]], zeros: list[Array]
) -> list[list[Array]]:
    """Add up each input's terms with each matrix. `decode` gives a step's: for each matrix, those of each turn."""

    def step(i: Array, totals: list[list[Array]]) -> list[list[Array]]:
        decoded = decode(i)

        def add_to(total: Array, row: Index, each_turn: list[Terms]) -> Array:
            for a, b in itertools.chain.from_iterable(terms(row) for terms in each_turn):
                total = intrinsics.fma(a, b, total)
            return total

        def add(row: Index, totals: list[Array]) -> list[Array]:
            return [add_to(total, row, each_turn) for total, each_turn in zip(totals, decoded, strict=True)]

        return _for_each_live(share, add, totals)

    return lax.fori_loop(0, jnp.where(share.live > 0, steps, 0), step, [zeros] * share.size)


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
        unit, inside = _within(
            turn * lanes + lax.broadcasted_iota(jnp.int32, (lanes, 1), 0), units, always=whole
        )
        if rounded := x.rounded_for(tile.stack):
            return _int8_terms(tile, rounded, unit, inside)
        return _float_terms(tile, x.floats, unit if whole else intrinsics.kept(unit), inside)

    def decode_step(i: Array) -> list[list[Terms]]:
        return [[decode(tile, i * turns + turn) for turn in range(turns)] for tile in tiles]

    return _add_steps(share, steps, decode_step, [jnp.zeros((lanes, tiling.rows), jnp.float32)] * len(stacks))


def _add_lanes(
    share: Share,
    fold: Callable[[Sequence[Array]], Array],
    partials: list[list[Array]],
    totals: Array,
    part: int,
) -> Float[Array, "stacks inputs tile"]:
    """Add to each live input's total with one stack what `fold` makes of its lanes. One copy of the code serves all."""
    stack, row = (lax.broadcasted_iota(jnp.int32, (*totals.shape[:2], 1), axis) for axis in (0, 1))

    def first_then_shift(index: Array, carried: tuple[Any, Array]) -> tuple[Any, Array]:
        partials, totals = carried
        added = totals + fold(jnp.unstack(partials[0][0]))
        return partials[1:] + partials[-1:], jnp.where((stack == part) & (row == index), added, totals)

    return lax.fori_loop(0, share.live, first_then_shift, (partials, totals))[1]


def _add_expert(
    tile: Tile, x: Activations, share: Share, totals: Array, part: int
) -> Float[Array, "stacks inputs tile"]:
    stack, lanes = tile.stack, _expert_lanes(tile.stack)
    lane, zeros = (
        lax.broadcasted_iota(jnp.int32, (lanes, 1), 0),
        [jnp.zeros((lanes, totals.shape[2]), jnp.float32)],
    )

    if rounded := x.rounded_for(stack):
        stretch = pl.cdiv(stack.units, lanes)

        def decode_unit(i: Array) -> list[list[Terms]]:
            held = _within(lane * stretch + i, stack.units, always=stretch * lanes == stack.units)
            return [[_int8_terms(tile, rounded, *held, of_expert=True)]]

        in_order = functools.partial(functools.reduce, jnp.add)
        return _add_lanes(share, in_order, _add_steps(share, stretch, decode_unit, zeros), totals, part)

    def add_stretch(number: Array, totals: Array) -> Array:
        first, step = number * FLOAT_STRETCH, _FLOATS * lanes

        def decode_columns(i: Array) -> list[list[Terms]]:
            own = (first + i * step + lane) >> log2(stack.unit)
            words = (own + turn * lanes // stack.unit for turn in range(_FLOATS))
            held = (_within(word, stack.units, always=stack.width % step == 0) for word in words)
            return [[_column_terms(tile, x.floats, lane & (stack.unit - 1), *each) for each in held]]

        steps = lax.div(jnp.minimum(stack.width - first, FLOAT_STRETCH) + step - 1, step)
        return _add_lanes(
            share, arithmetic.sum_by_halves, _add_steps(share, steps, decode_columns, zeros), totals, part
        )

    return lax.fori_loop(0, pl.cdiv(stack.width, FLOAT_STRETCH), add_stretch, totals)


def expert_products(
    stacks: Sequence[Stack], row: Int[Array, " tile"], x: Activations, share: Share
) -> list[list[Float[Array, "1 tile"]]]:
    """Do what `accumulate` does for one or two of an expert's matrices, and sum the lanes in the one order."""
    # As one value, the totals are shared out among the threads, and leave their registers to the next matrix.
    totals = jnp.zeros((len(stacks), share.size, len(row)), jnp.float32)
    for part, stack in enumerate(stacks):
        totals = _add_expert(stack.tile(share.matrix, row[None]), x, share, totals, part)
    return [[total[None] for total in jnp.unstack(own)] for own in jnp.unstack(totals, axis=1)]
