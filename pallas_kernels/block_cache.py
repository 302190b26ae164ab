"""A sparse layer's KV in the host's pinned memory, with a cache of its blocks on the card.

A write goes through to the host and to any cached copy, so a copy is never stale and an eviction writes nothing.
Attention itself is unchanged: it reads the cache as a pool whose pages are one block long.

The host's arrays are (positions, G, D), by a position's place in the pool of pages. The card's are (frames, G, S, D).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float, Int

from pallas_kernels import attention
from pallas_kernels.attention import Cached, Sight
from pallas_kernels.backend.host import InHostMemory, arrays_on_host
from pallas_kernels.directory import COUNTS, DIGIT, Directory
from pallas_kernels.launch import Tuning, launch
from pallas_kernels.work import GROUP, rows_of

_PROGRAMS = 512  # each has one position on the bus at a time, and together they fill it
_STEP = 1024  # blocks or frames in one step of claiming, at most
_EVICTED, _CLAIMED = -1, -2  # in place of a block's frame
# A frame's mark. The last, which keeps it from eviction, lasts for one kernel.
_IDLE, _USED, _WANTED = range(3)


class Tiers(NamedTuple):
    """One layer's keys and values, on the host and on the card."""

    host: list[Cached]  # of `InHostMemory`
    card: list[Cached]
    directory: Directory
    counts: InHostMemory

    @property
    def block(self) -> int:
        return self.card[0].items.shape[2]


def _like(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _in_place(tree: Any) -> dict[int, int]:
    """Alias a kernel's first operand to the start of its result."""
    return {i: i for i in range(len(jax.tree.leaves(tree)))}


def _heads_and_channels(pool: Any) -> tuple[Int[Array, "G 1"], Int[Array, "1 D"]]:
    """Index all of one position, in any of the arrays. The padding repeats what comes before it."""

    def padded(size: int) -> Array:
        if size % attention.GRAIN == 0:
            return attention.channels(size)
        return jnp.minimum(lax.iota(jnp.int32, pl.next_power_of_2(size)), size - 1)

    return padded(pool.shape[1])[:, None], padded(pool.shape[-1])[None]


def _from_host(host: list[Cached], place: Array) -> list[Array]:
    return [each.ref[place, *_heads_and_channels(each.ref)] for each in arrays_on_host(host)]


def _at(pool: Any, page: Array | int, offset: Array) -> tuple[Any, ...]:
    heads, channels = _heads_and_channels(pool)
    return page, heads, offset, channels


def _to_card(pools: list[Cached], page: Array, offset: Array, position: list[Array]) -> None:
    for pool, x in zip(jax.tree.leaves(pools), position, strict=True):
        pool[_at(pool, page, offset)] = x


def _in_turns(count: Array | int, programs: int) -> Callable[[Callable[[Array], None]], None]:
    """Decorates a loop over this program's share of `count` items, which go round the grid's first axis."""
    first = pl.program_id(0)
    turns = pl.loop(0, lax.div(count - first + programs - 1, programs))
    return lambda body: turns(lambda turn: body(turn * programs + first))


def _grid(blocks: int, size: int) -> tuple[int, int]:
    """The grid that copies blocks of `size` positions: a program has the same offset in each of its blocks."""
    return min(blocks, pl.cdiv(_PROGRAMS, size)), size


@functools.partial(jax.jit, static_argnames="tuning")
def write(tiers: Tiers, fresh: list[Cached], places: Int[Array, " T"], *, tuning: Tuning) -> Tiers:
    """Write the T positions of a pool of one page to their places, unless those are negative."""
    programs, block = min(len(places), _PROGRAMS), tiers.block

    def kernel(_: Any, host: list[Cached], frames: Any, fresh: Any, places: Any, card: list[Cached]) -> None:
        @_in_turns(places.shape[0], programs)
        def _row(row: Array) -> None:
            place = places[row]

            @pl.when(place >= 0)
            def _() -> None:
                position = [pool[_at(pool, 0, row)] for pool in jax.tree.leaves(fresh)]
                for each, x in zip(arrays_on_host(host), position, strict=True):
                    each.ref[place, *_heads_and_channels(each.ref)] = x
                frame = frames[lax.div(place, block)]
                pl.when(frame > 0)(lambda: _to_card(card, frame - 1, lax.rem(place, block), position))

    card = launch(
        kernel,
        *(tiers.card, tiers.host, tiers.directory.frame, fresh, places),
        name="write_through",
        grid=(programs,),
        out_shape=_like(tiers.card),
        tuning=tuning,
        warps=1,
        aliases=_in_place(tiers.card),
    )
    return tiers._replace(card=card)


@functools.partial(jax.jit, static_argnames=("size", "tuning"))
def read(tiers: Tiers, pages: Int[Array, " n"], *, size: int, tuning: Tuning) -> list[Cached]:
    """Copy the host's pages of `size` positions into a new pool. For a negative one, that holds anything."""
    grid = _grid(len(pages), size)

    def kernel(host: list[Cached], pages: Any, _written: Any, out: list[Cached]) -> None:
        offset = pl.program_id(1)

        @_in_turns(pages.shape[0], grid[0])
        def _(i: Array) -> None:
            page = pages[i]
            pl.when(page >= 0)(lambda: _to_card(out, i, offset, _from_host(host, page * size + offset)))

    def pool(like: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(pages), like.shape[1], size, like.shape[3]), like.dtype)

    args = tiers.host, pages, tiers.card[0].items  # the last comes from `write`, which must have ended
    shape = jax.tree.map(pool, tiers.card)
    return launch(kernel, *args, name="read_host", grid=grid, out_shape=shape, tuning=tuning, warps=1)


class _Claim(NamedTuple):
    """Frames for all that some rows see."""

    frames: Any  # (T, budget + 1): of each row's blocks, in order
    visible: Any  # (T,): the positions in those
    missed: Any  # (T * (budget + 1),): the blocks whose frames are still to be filled
    misses: Any  # (1,)


def _put(ref: Any, index: Int[Array, " n"], value: Array | int, where: Bool[Array, " n"]) -> None:
    ref[jnp.where(where, index, ref.shape[0])] = jnp.broadcast_to(value, index.shape)


def _count(flags: Bool[Array, " n"]) -> Array:
    return flags.astype(jnp.int32).sum()


def _before(flags: Bool[Array, " n"]) -> Int[Array, " n"]:
    """Count the flags that are set before each."""
    ones = flags.astype(jnp.int32)
    return ones.cumsum() - ones


def _over_blocks(sight: Sight, step: Callable[[Array, Array, Array, Any], Any], start: Any) -> Any:
    """Fold `step(row, index, is_seen, carry)` over pieces of each live row's blocks. Padding repeats the last."""
    size = min(_STEP, pl.next_power_of_2(sight.chosen.shape[1] + 1))

    def of_row(row: Array, carry: Any) -> Any:
        seen = lax.div(sight.visible(row) + sight.block - 1, sight.block)

        def piece(i: Array, carry: Any) -> Any:
            return step(row, jnp.minimum(rows_of(i, size), seen - 1), rows_of(i, size) < seen, carry)

        return lax.fori_loop(0, lax.div(seen + size - 1, size), piece, carry)

    return lax.fori_loop(0, sight.count[0], of_row, start)


def _list_misses(directory: Directory, sight: Sight, per_page: int, out: _Claim) -> tuple[Array, Array]:
    """Mark the cached blocks that rows want, and list each of the others once. Count those, and the evicted ones."""

    def step(row: Array, index: Array, is_seen: Array, counts: tuple[Array, Array]) -> tuple[Array, Array]:
        misses, again = counts
        own = sight.block_at(row, index)
        block = sight.pages[sight.sequence[row], lax.div(own, per_page)] * per_page + lax.rem(own, per_page)
        frame = directory.frame[block]
        is_missed = is_seen & (frame <= 0) & (frame != _CLAIMED)
        out.frames[row, index] = block  # until each has a frame
        _put(directory.mark, frame - 1, _WANTED, frame > 0)
        _put(directory.frame, block, _CLAIMED, is_missed)
        _put(out.missed, misses + _before(is_missed), block, is_missed)
        return misses + _count(is_missed), again + _count(is_seen & (frame == _EVICTED))

    return _over_blocks(sight, step, (jnp.int32(0), jnp.int32(0)))


def _evict(directory: Directory, missed: Any, misses: Array) -> Array:
    """Give each missed block a frame, by CLOCK, and count those that held another. Two turns of the hand suffice."""
    frames = directory.block.shape[0]
    size = min(_STEP, pl.next_power_of_2(frames + 1) // 2)

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        hand, placed, evicted = carry
        frame = lax.rem(hand + lax.iota(jnp.int32, size), frames)
        mark, old = directory.mark[frame], directory.block[frame]
        turn = placed + _before(mark == _IDLE)
        is_passed = turn < misses
        is_taken, new = is_passed & (mark == _IDLE), missed[jnp.minimum(turn, misses - 1)]
        evicts = is_taken & (old > 0)
        _put(directory.frame, old - 1, _EVICTED, evicts)
        _put(directory.frame, new, frame + 1, is_taken)
        _put(directory.block, frame, new + 1, is_taken)
        _put(directory.mark, frame, jnp.where(is_taken, _WANTED, _IDLE), is_passed & (mark != _WANTED))
        return hand + _count(is_passed), placed + _count(is_taken), evicted + _count(evicts)

    start = directory.hand[0], jnp.int32(0), jnp.int32(0)
    hand, _, evicted = lax.while_loop(lambda carry: carry[1] < misses, step, start)
    directory.hand[0] = lax.rem(hand, frames)
    return evicted


def _add(counts: Any, *amounts: Array) -> None:
    which = lax.iota(jnp.int32, COUNTS[1])
    low = counts[0, :] + sum(jnp.where(which == i, amount, 0) for i, amount in enumerate(amounts))
    counts[0, :], counts[1, :] = low & ((1 << DIGIT) - 1), counts[1, :] + (low >> DIGIT)


def _claim(tiers: Tiers, sight: Sight, page_size: int, tuning: Tuning) -> tuple[Directory, _Claim]:
    """Find or free a frame for each block that the rows see. One program does it, so it needs no atomics."""
    rows, seen = sight.chosen.shape[0], sight.chosen.shape[1] + 1
    assert len(tiers.directory.block) >= rows * seen, "or the hand could go round for ever"

    def kernel(_: Any, counts: InHostMemory, sight: Sight, results: tuple[Directory, _Claim]) -> None:
        directory, out = results
        misses, again = _list_misses(directory, sight, page_size // sight.block, out)
        out.misses[0] = misses
        pl.when(misses > 0)(lambda: _add(counts.ref, misses, _evict(directory, out.missed, misses), again))

        def hand_out(row: Array, index: Array, is_seen: Array, _: None) -> None:
            frame = directory.frame[out.frames[row, index]] - 1
            _put(directory.mark, frame, _USED, is_seen)
            out.frames[row, index] = frame
            out.visible[row] = sight.visible(row)

        _over_blocks(sight, hand_out, None)

    shapes = [(rows, seen), (rows,), (rows * seen,), (1,)]
    return launch(
        kernel,
        *(tiers.directory, tiers.counts, sight),
        name="claim_frames",
        grid=(1,),
        out_shape=(_like(tiers.directory), _Claim(*(jax.ShapeDtypeStruct(x, jnp.int32) for x in shapes))),
        tuning=tuning,
        warps=8,
        aliases=_in_place(tiers.directory),
    )


def _fetch(tiers: Tiers, claim: _Claim, tuning: Tuning) -> list[Cached]:
    """Fill the frames of the missed blocks."""
    size = tiers.block
    grid = _grid(len(claim.missed), size)

    def kernel(_: Any, host: list[Cached], frames: Any, missed: Any, misses: Any, card: list[Cached]) -> None:
        offset = pl.program_id(1)

        @_in_turns(misses[0], grid[0])
        def _block(i: Array) -> None:
            block = missed[i]
            _to_card(card, frames[block] - 1, offset, _from_host(host, block * size + offset))

    return launch(
        kernel,
        *(tiers.card, tiers.host, tiers.directory.frame, claim.missed, claim.misses),
        name="fetch_blocks",
        grid=grid,
        out_shape=_like(tiers.card),
        tuning=tuning,
        warps=1,
        aliases=_in_place(tiers.card),
    )


@functools.partial(jax.jit, static_argnames=("page_size", "tuning"))
def attend_window(
    q: Float[Array, "T H D"],
    tiers: Tiers,
    sight: Sight,
    sinks: Float[Array, " H"] | None,
    *,
    page_size: int,
    tuning: Tuning,
) -> tuple[Float[Array, "T H Dv"], Tiers]:
    """Attend through the cache. A wide window's rows take turns, so it need only hold what `GROUP` rows see."""
    results: list[Array] = []
    for first in range(0, len(q), GROUP):
        # Or XLA would copy the directory, and maybe the cache, to keep them for the kernels before.
        results, card, directory = lax.optimization_barrier((results, tiers.card, tiers.directory))
        tiers = tiers._replace(card=card, directory=directory)
        own = sight.of_rows(first, GROUP) if len(q) > GROUP else sight
        directory, claim = _claim(tiers, own, page_size, tuning)
        tiers = tiers._replace(directory=directory)
        tiers = tiers._replace(card=_fetch(tiers, claim, tuning))
        # Each row becomes a sequence of its own, of just the positions that it sees, in the same order.
        packed = Sight(own.count, claim.visible, np.arange(len(claim.frames), dtype=np.int32), claim.frames)
        rows = q[first : first + GROUP]
        results.append(attention.attend(rows, *tiers.card, packed, sinks, many=False, tuning=tuning))
    return jnp.concatenate(results), tiers


@functools.partial(jax.jit, static_argnames=("page_size", "tuning"))
def attend_chunk(
    q: Float[Array, "T H D"],
    tiers: Tiers,
    sight: Sight,
    sinks: Float[Array, " H"] | None,
    *,
    page_size: int,
    tuning: Tuning,
) -> Float[Array, "T H Dv"]:
    """Attend for a chunk, which could see more than the cache holds. Each block that a row sees is staged, once."""
    per_page = page_size // sight.block
    blocks = (sight.pages[sight.sequence[0], :, None] * per_page + jnp.arange(per_page)).ravel()
    seen = jnp.concatenate([sight.chosen, (sight.length[:, None] - 1) // sight.block], axis=1)
    is_seen = jnp.zeros_like(blocks).at[seen].set(1, mode="drop", wrap_negative_indices=False)
    staged = read(tiers, jnp.where(is_seen, blocks, -1), size=sight.block, tuning=tuning)
    in_order = dataclasses.replace(
        sight, sequence=jnp.zeros_like(sight.sequence), pages=jnp.arange(len(blocks))[None]
    )
    return attention.attend(q, *staged, in_order, sinks, many=True, tuning=tuning)
