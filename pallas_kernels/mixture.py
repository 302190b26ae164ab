"""The two launches round a window's experts: one sends each slot where its expert is, and one adds them up."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.intrinsics import fma
from pallas_kernels.launch import Tuning, launch
from pallas_kernels.mailbox import LINE, Mailbox
from pallas_kernels.quant.decoders import RUN
from pallas_kernels.rounding import RUNS, Rounded, round_part
from pallas_kernels.work import GROUP, LiveRows, Slots, SortedSlots, rows_of

NOWHERE, ON_HOST = -1, -2  # the places of slots that no matrix of the stack takes
_COLUMNS = 128  # of a program that adds: one for each thread


class Dispatched(NamedTuple):
    slots: Slots
    rounded: list[Rounded]
    places: Any  # (T * k,): each slot's matrix, NOWHERE or ON_HOST
    misses: Any  # (1,): how many are ON_HOST


def _sort(
    place_of: Callable[[Array], Array], places: Int[Array, " n"], rows: Array, used: int, out: SortedSlots
) -> None:
    """Sort the slots by their matrix, by counting, and cut each matrix's into groups."""
    slot, dropped = lax.iota(jnp.int32, len(places)), len(places)

    def count_row(row: Array, counts: list[Array]) -> list[Array]:
        for other in (row * used + i for i in range(used)):
            place = place_of(other)
            tests = (place >= 0) & (place < places), (place == places) & (other < slot), place == places
            counts = [count + test for count, test in zip(counts, tests, strict=True)]
        return counts

    lower, earlier, equal = lax.fori_loop(0, rows, count_row, [jnp.zeros_like(slot)] * 3)
    out.order[jnp.where(places >= 0, lower + earlier, dropped)] = slot
    leads = ((places >= 0) & (earlier & (GROUP - 1) == 0)).astype(jnp.int32)
    group = jnp.where(leads > 0, leads.cumsum() - 1, dropped)
    out.ids[group] = places
    out.starts[group] = lower + earlier
    out.sizes[group] = jnp.minimum(equal - earlier, GROUP)
    out.count[0] = leads.sum()


@functools.partial(jax.jit, static_argnames=("groups", "tuning"))
def dispatch(
    x: Float[Array, "T d"],
    ids: Int[Array, "T k"],
    table: Int[Array, " E"] | None,
    rows: LiveRows,
    mailbox: Mailbox | None,
    *,
    groups: tuple[int, ...],
    tuning: Tuning,
) -> Dispatched:
    """Look each expert up in `table`, post those that it lacks, and group the others so that each is read once.

    That is one program's work. The others round `x` for each size of group.
    """
    width, used = ids.shape
    size, parts = pl.next_power_of_2(max(ids.size, LINE)), pl.cdiv(x.shape[1], RUNS * RUN) * bool(groups)
    programs = used * rows.programs

    def kernel(
        x: Any, lines: Any, ids: Any, table: Any, rows: LiveRows, mailbox: Mailbox | None, outs: Any
    ) -> None:
        sorted_slots, rounded, places_out, misses_out = outs
        part, is_first, each_row = pl.program_id(1), pl.program_id(0) == 0, rows.each_row()

        def place_of(slot: Array) -> Array:
            expert = ids[slot]
            if table is None:
                return jnp.maximum(expert, NOWHERE)
            place = table[jnp.maximum(expert, 0)]
            return jnp.where(expert < 0, NOWHERE, jnp.where(place < 0, ON_HOST, place))

        @pl.when(is_first & (part == 0))
        def _() -> None:
            live, wanted = rows.count[0], lax.iota(jnp.int32, size)
            slot = jnp.minimum(wanted, len(ids) - 1)
            places = jnp.where(wanted < live * used, place_of(slot), NOWHERE)
            misses = (places == ON_HOST).astype(jnp.int32).sum()
            if mailbox:
                pl.when(misses > 0)(
                    lambda: mailbox.post(lines, jnp.where(places == ON_HOST, ids[slot], -1), live)
                )
            places_out[wanted], misses_out[0], sorted_slots.count[1] = places, misses, jnp.int32(programs)
            _sort(place_of, places, live, used, sorted_slots)

        if rounded:
            pl.when(part > 0)(
                lambda: each_row(lambda row: round_part(rounded, row, part - 1, lambda at: x[row, at]))
            )

    def numbers(count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count,), jnp.int32)

    shapes = (
        SortedSlots(numbers(2), *[numbers(ids.size)] * 4),
        [Rounded.shape(len(x), x.shape[1], group) for group in groups],
        numbers(ids.size),
        numbers(1),
    )
    sorted_slots, *rest = launch(
        kernel,
        *(x, x.reshape(-1, LINE) if mailbox else None, ids.ravel(), table, rows, mailbox),
        name="dispatch",
        grid=(rows.programs, 1 + parts),
        out_shape=shapes,
        tuning=tuning,
    )
    return Dispatched(Slots(sorted_slots, width * used, used, GROUP, programs), *rest)


@functools.partial(jax.jit, static_argnames="tuning")
def combine(
    each: Float[Array, "slots d"] | None,
    weights: Float[Array, "T k"],
    places: Int[Array, " slots"] | None,
    rows: LiveRows,
    awaited: tuple[Mailbox, Int[Array, " 1"]] | None = None,
    *,
    tuning: Tuning,
) -> Float[Array, "T d"]:
    """Add up each row's slots by their weights, in their order, wherever `places` says that they were computed.

    `awaited` has the mailbox and the count of misses. With no slot on the card, `each` is None.
    """
    used = weights.shape[1]
    assert awaited or each is not None
    width = awaited[0].layout.width if awaited else jax.typeof(each).shape[1]

    def kernel(each: Any, weights: Any, places: Any, rows: LiveRows, awaited: Any, out: Any) -> None:
        wanted, each_row = rows_of(pl.program_id(1), _COLUMNS), rows.each_row()
        column, zeros = jnp.minimum(wanted, width - 1), jnp.zeros(_COLUMNS, jnp.float32)
        if awaited:
            mailbox, misses = awaited
            has_to_wait = (misses[0] > 0) & (pl.program_id(0) * GROUP < rows.count[0])
            is_answered = lax.cond(has_to_wait, mailbox.wait, lambda: False)

        def result(slot: Array) -> Array:
            own = zeros if each is None else each[slot, column]
            if places is None:
                return own
            own = jnp.where(places[slot] < 0, 0, own)
            if not awaited:
                return own
            is_missed = places[slot] == ON_HOST
            unanswered = jnp.where(is_missed, jnp.nan, own)
            return lax.cond(is_answered & is_missed, lambda: mailbox.answer(slot, column), lambda: unanswered)

        @each_row
        def _(row: Array) -> None:
            total = zeros
            # All are asked for before any is used, so that the reads over the bus overlap.
            for i, value in enumerate([result(row * used + i) for i in range(used)]):
                total = fma(value, weights[row, i], total)
            out[row, wanted] = total

    return launch(
        kernel,
        *(each, weights, places, rows, awaited),
        name="combine",
        grid=(rows.programs, pl.cdiv(width, _COLUMNS)),
        out_shape=jax.ShapeDtypeStruct((len(weights), width), jnp.float32),
        tuning=tuning,
    )
