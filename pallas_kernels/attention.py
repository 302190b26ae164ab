"""Attention over the filled part of a paged cache, which is widened in registers.

In a window, spans of positions go round several programs, which fills the card, and a second kernel merges their
softmaxes. How many take part depends on a row's own length alone, so neither the other rows nor the cache's size
change a bit.

Shapes: T rows, B sequences, P pages of S positions, G key/value heads, H query heads, D channels.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.backend.indices import log2
from pallas_kernels.launch import Tuning, launch
from pallas_kernels.stack import static
from pallas_kernels.work import GROUP, rows_of

GRAIN = 16  # channels: the shortest side that the tensor cores take. A head has a whole number of these
_LEAST = 32  # positions that are worth a program
_PROGRAMS = 256  # for one row
_HEADS = 16  # of one program, at most
_SPAN = 16  # positions in one step, at most
_WARP_VALUES = 1024  # of the cache in one step, where a single warp holds them
_MERGED = 16  # partial results in one step of the merge
_WIDE = 256  # channels of a head, beyond which a program takes more threads or fewer heads
_NOTHING = -1e30  # not -inf, whose difference from itself is NaN


def channels(width: int) -> Int[Array, " padded"]:
    """Index a head's channels, padded to a power of two. Padding repeats the last `GRAIN`, so loads stay wide."""
    each = lax.iota(jnp.int32, pl.next_power_of_2(width))
    if len(each) == width:
        return each
    return jnp.minimum(each >> log2(GRAIN), width // GRAIN - 1) * GRAIN + (each & (GRAIN - 1))


class Cached(NamedTuple):
    """One layer's paged keys or values, with their scales if they are int8."""

    items: Any  # (P, G, S, D)
    scales: Any  # (P, G, S, groups), or None

    def read(self, page: Array, head: Array, offset: Array) -> Float[Array, "span padded"]:
        width = self.items.shape[3]
        channel = channels(width)[None]
        wide = self.items[page, head, offset, channel].astype(jnp.float32)
        if self.scales is None:
            return wide
        group = width // self.scales.shape[3]
        return wide * self.scales[page, head, offset, channel >> log2(group)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sight:
    """Row t sees `length[t]` positions; or the last `window` of them; or its `chosen` blocks and its unfinished one."""

    count: Any  # (1,): the live rows
    length: Any  # (T,)
    sequence: Any  # (T,)
    pages: Any  # (B, pages): for each sequence, the page of each S positions
    chosen: Any = None  # (T, budget)
    block: int = static(default=0)
    window: int = static(default=0)

    def of_rows(self, first: int, most: int) -> "Sight":
        length, sequence, chosen = jax.tree.map(
            lambda x: x[first : first + most], (self.length, self.sequence, self.chosen)
        )
        count = jnp.clip(self.count - first, 0, most)
        return dataclasses.replace(self, count=count, length=length, sequence=sequence, chosen=chosen)

    def _in_blocks(self, row: Array) -> Array:
        """Count the positions in a row's chosen blocks."""
        return jnp.minimum(lax.div(self.length[row], self.block), self.chosen.shape[1]) * self.block

    def visible(self, row: Array) -> Array:
        length = self.length[row]
        if self.window:
            return jnp.minimum(length, self.window)
        return length if self.chosen is None else self._in_blocks(row) + lax.rem(length, self.block)

    def block_at(self, row: Array, index: Array) -> Array:
        """Return the numbers in their sequence of some of the blocks that a row sees."""
        complete, budget = lax.div(self.length[row], self.block), self.chosen.shape[1]
        is_chosen = index < jnp.minimum(complete, budget)
        return jnp.where(is_chosen, self.chosen[row, jnp.minimum(index, budget - 1)], complete)

    def locator(self, row: Array, page_size: int) -> Callable[[Array, int], tuple[Array, Array]]:
        """Return a function from a span of the row's visible positions to their pages and offsets.

        Those past the last repeat it.
        """
        visible, sequence = self.visible(row), self.sequence[row]
        hidden = self.length[row] - visible
        in_blocks = None if self.window or self.chosen is None else self._in_blocks(row)

        def position(at: Array) -> Array:
            if in_blocks is None:
                return at + hidden if self.window else at
            block = self.chosen[row, jnp.minimum(lax.div(at, self.block), self.chosen.shape[1] - 1)]
            return jnp.where(at < in_blocks, block * self.block + lax.rem(at, self.block), at + hidden)

        def locate(first: Array, span: int) -> tuple[Array, Array]:
            together = 1 if self.window else math.gcd(span, page_size, self.block)  # so they share a look-up
            step = lax.broadcasted_iota(jnp.int32, (span, 1), 0)
            leader = jnp.minimum(first + (step & -together), (visible - 1) & -together)
            at, behind = position(leader), jnp.minimum(first + step, visible - 1) - leader
            return self.pages[sequence, lax.div(at, page_size)], lax.rem(at, page_size) + behind

        return locate


class _Partial(NamedTuple):
    """A softmax in progress: its greatest score, its sum of weights, and its weighted values."""

    peak: Any
    total: Any
    mixed: Any

    @classmethod
    def shapes(cls, *sizes: int) -> "_Partial":
        """Return the shapes of a kernel's partial results. The last of `sizes` is the channels."""
        return cls(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [sizes[:-1], sizes[:-1], sizes]))

    @classmethod
    def empty(cls, queries: int, width: int) -> "_Partial":
        zeros = jnp.zeros(queries, jnp.float32)
        return cls(zeros + _NOTHING, zeros, jnp.zeros((queries, pl.next_power_of_2(width)), jnp.float32))

    def add(self, scores: Float[Array, "queries span"], values: Float[Array, "span padded"]) -> "_Partial":
        peak = jnp.maximum(self.peak, scores.max(axis=1))
        keep, weights = jnp.exp(self.peak - peak), jnp.exp(scores - peak[:, None])
        mixed = self.mixed * keep[:, None] + jnp.dot(weights, values)
        return _Partial(peak, self.total * keep + weights.sum(axis=1), mixed)


class _Method(NamedTuple):
    heads: int  # of one program
    span: int  # positions in one step
    warps: int


def _method(width: int, tuning: Tuning) -> _Method:
    is_wide = width > _WIDE
    if tuning.tensor_cores:
        return _Method(heads=_HEADS, span=_SPAN, warps=8 if is_wide else 4)
    # These products fit the registers of one warp.
    return _Method(heads=2 if is_wide else 4, span=max(1, min(_SPAN, _WARP_VALUES // width)), warps=1)


def _chunk_method(width: int, tuning: Tuning) -> _Method:
    """A chunk has programs to spare, so each is a single warp if its registers allow: that waits at no barrier."""
    if width <= _WIDE // 2:
        return _Method(heads=_HEADS, span=min(2 * _SPAN, 2 * _WARP_VALUES // width), warps=1)
    return _method(width, tuning)


def _reader(
    q: Any, row: Array, head: Int[Array, " queries"], keys: Cached, values: Cached, g: Array
) -> Callable[[Array, Array], tuple[Float[Array, "queries span"], Float[Array, "span padded"]]]:
    """Return a function from a span's pages and offsets to these queries' scores there, and the values."""
    key_width, value_width = keys.items.shape[3], values.items.shape[3]

    def query(first: int, width: int) -> Float[Array, "queries padded"]:
        own = q[row, head[:, None], first + channels(width)[None]]
        if own.shape[1] == width:
            return own
        return jnp.where(lax.broadcasted_iota(jnp.int32, own.shape, 1) < width, own, 0)

    score = functools.partial(lax.dot_general, dimension_numbers=(((1,), (1,)), ((), ())))
    for_keys = query(0, key_width)
    for_values = query(key_width, value_width) if q.shape[2] > key_width else None

    def read(page: Array, offset: Array) -> tuple[Array, Array]:
        scores, seen = score(for_keys, keys.read(page, g, offset)), values.read(page, g, offset)
        return scores if for_values is None else scores + score(for_values, seen), seen

    return read


def _active(visible: Array, splits: int) -> Array:
    return jnp.minimum(lax.div(visible + _LEAST - 1, _LEAST), splits)


def _each_row(sight: Sight, programs: int) -> Callable[[Callable[[Array], None]], None]:
    """Decorates a loop over this program's live rows: all of them, or its own on the grid's first axis."""
    if programs == 1:
        return pl.loop(0, sight.count[0])
    return pl.loop(pl.program_id(0), jnp.minimum(sight.count[0], pl.program_id(0) + 1))


def _partials(
    q: Array, keys: Cached, values: Cached, sight: Sight, programs: int, splits: int, tuning: Tuning
) -> _Partial:
    rows, all_heads, _ = q.shape
    _, kv_heads, page_size, width = values.items.shape
    heads, method = all_heads // kv_heads, _method(pl.next_power_of_2(width), tuning)
    span, tiles = method.span, pl.cdiv(heads, method.heads)

    def kernel(q_ref: Any, keys: Cached, values: Cached, sight: Sight, out: _Partial) -> None:
        split = pl.program_id(1)
        g, tile = lax.div(pl.program_id(2), tiles), lax.rem(pl.program_id(2), tiles)
        head = g * heads + jnp.minimum(tile * method.heads + lax.iota(jnp.int32, method.heads), heads - 1)

        @_each_row(sight, programs)
        def _(row: Array) -> None:
            visible = sight.visible(row)
            active = _active(visible, splits)

            @pl.when(split < active)
            def _() -> None:
                read, locate = _reader(q_ref, row, head, keys, values, g), sight.locator(row, page_size)

                def step(i: Array, before: _Partial) -> _Partial:
                    first = (i * active + split) * span
                    scores, seen = read(*locate(first, span))
                    inside = first + lax.broadcasted_iota(jnp.int32, (1, span), 1) < visible
                    return before.add(jnp.where(inside, scores, _NOTHING), seen)

                steps = lax.div(visible + (active - split) * span - 1, active * span)
                done = lax.fori_loop(0, steps, step, _Partial.empty(method.heads, width))
                # The padding repeats the last head or channels, and stores what those do.
                out.peak[row, head, split] = done.peak
                out.total[row, head, split] = done.total
                out.mixed[row, head[:, None], split, channels(width)[None]] = done.mixed

    return launch(
        kernel,
        *(q, keys, values, sight),
        name="attend",
        grid=(programs, splits, kv_heads * tiles),
        out_shape=_Partial.shapes(rows, all_heads, splits, width),
        tuning=tuning,
        warps=method.warps,
    )


def _merge(partials: _Partial, sight: Sight, sinks: Array | None, tuning: Tuning) -> Float[Array, "T H D"]:
    rows, heads, splits, width = partials.mixed.shape

    def kernel(partials: _Partial, sight: Sight, sinks: Any, out: Any) -> None:
        head, channel = pl.program_id(1), channels(width)

        @_each_row(sight, 1)
        def _(row: Array) -> None:
            active = _active(sight.visible(row), splits)

            def step(i: Array, before: _Partial) -> _Partial:
                wanted = i * _MERGED + lax.iota(jnp.int32, _MERGED)
                split = jnp.minimum(wanted, active - 1)
                peaks = jnp.where(wanted < active, partials.peak[row, head, split], _NOTHING)
                peak = jnp.maximum(before.peak, peaks.max())
                keep, shares = jnp.exp(before.peak - peak), jnp.exp(peaks - peak)
                total = before.total * keep + (shares * partials.total[row, head, split]).sum()
                parts = partials.mixed[row, head, split[:, None], channel[None]]
                mixed = before.mixed * keep + (shares[:, None] * parts).sum(axis=0)
                return _Partial(peak, total, mixed)

            peak, total = (jnp.float32(_NOTHING), 0) if sinks is None else (sinks[head], 1)
            start = _Partial(peak, jnp.float32(total), jnp.zeros(len(channel), jnp.float32))
            done = lax.fori_loop(0, lax.div(active + _MERGED - 1, _MERGED), step, start)
            out[row, head, channel] = done.mixed / done.total

    shape = jax.ShapeDtypeStruct((rows, heads, width), jnp.float32)
    return launch(
        kernel, partials, sight, sinks, name="merge_spans", grid=(1, heads), out_shape=shape, tuning=tuning
    )


def _together(q: Array, keys: Cached, values: Cached, sight: Sight, tuning: Tuning) -> _Partial:
    """Attend for a dense prefill chunk. Its rows are of one sequence, so a program takes queries of several rows.

    Spans begin at multiples of their length, and one that a query cannot see changes no bit of it. So a row's result
    does not depend on where its chunk began.
    """
    rows, all_heads, _ = q.shape
    _, kv_heads, page_size, width = values.items.shape
    heads, method = all_heads // kv_heads, _chunk_method(pl.next_power_of_2(width), tuning)
    span, tiles = method.span, pl.cdiv(rows * heads, method.heads)

    def kernel(q: Any, keys: Cached, values: Cached, sight: Sight, out: _Partial) -> None:
        tile, g = tiles - 1 - pl.program_id(0), pl.program_id(1)  # the longest first, so that none ends late
        live = sight.count[0] * heads

        @pl.when(tile * method.heads < live)
        def _() -> None:
            def row_of(query: Array) -> Array:
                return lax.div(jnp.minimum(tile * method.heads + query, live - 1), heads)

            def bounds(query: Array) -> tuple[Array, Array]:
                stop = sight.length[row_of(query)]
                return jnp.maximum(stop - sight.window, 0) if sight.window else jnp.zeros_like(stop), stop

            each = lax.iota(jnp.int32, method.heads)
            row, head = row_of(each)[:, None], g * heads + lax.rem(tile * method.heads + each, heads)
            read, (begins, stops) = _reader(q, row, head, keys, values, g), bounds(each[:, None])
            (oldest, _), (_, stop) = bounds(jnp.int32(0)), bounds(jnp.int32(method.heads - 1))

            def step(i: Array, before: _Partial) -> _Partial:
                position = rows_of(i, span)
                inside = jnp.clip(position, oldest, stop - 1)[:, None]  # outside, the cache may hold anything
                page = sight.pages[sight.sequence[0], lax.div(inside, page_size)]
                scores, seen = read(page, lax.rem(inside, page_size))
                is_seen = (position[None] >= begins) & (position[None] < stops)
                return before.add(jnp.where(is_seen, scores, _NOTHING), seen)

            steps = lax.div(oldest, span), lax.div(stop + span - 1, span)
            done = lax.fori_loop(*steps, step, _Partial.empty(method.heads, width))
            # A query past the live ones repeats one of the last row's, and stores what that does.
            out.peak[row_of(each), head, 0] = done.peak
            out.total[row_of(each), head, 0] = done.total
            out.mixed[row, head[:, None], 0, channels(width)[None]] = done.mixed

    return launch(
        kernel,
        *(q, keys, values, sight),
        name="attend_together",
        grid=(tiles, kv_heads),
        out_shape=_Partial.shapes(rows, all_heads, 1, width),
        tuning=tuning,
        warps=method.warps,
    )


@functools.partial(jax.jit, static_argnames=("many", "tuning"))
def attend(
    q: Float[Array, "T H D"],
    keys: Cached,
    values: Cached,
    sight: Sight,
    sinks: Float[Array, " H"] | None,
    *,
    many: bool,
    tuning: Tuning,
) -> Float[Array, "T H Dv"]:
    """Attend over the cache. In latent attention, a query's channels past the keys' width multiply the values.

    With `many`, the rows are a prefill chunk, and are enough to fill the card.
    """
    if many:
        if sight.chosen is None:
            peak, total, mixed = _together(q, keys, values, sight, tuning)
        else:
            peak, total, mixed = _partials(q, keys, values, sight, len(q), 1, tuning)
        if sinks is not None:
            total += jnp.exp(sinks[:, None] - peak)
        return mixed[:, :, 0] / total
    splits = max(1, _PROGRAMS // max(keys.items.shape[1], pl.cdiv(q.shape[1], _HEADS)))

    def some_rows(first: int) -> Array:
        own = sight.of_rows(first, GROUP) if len(q) > GROUP else sight
        return _merge(
            _partials(q[first : first + GROUP], keys, values, own, 1, splits, tuning), own, sinks, tuning
        )

    # A row has a partial sum for each split, which is megabytes, so a wide window's rows take turns.
    return jnp.concatenate(list(map(some_rows, range(0, len(q), GROUP))))
