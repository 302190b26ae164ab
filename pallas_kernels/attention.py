"""Attention of single rows over the filled part of a cache, which is widened in registers.

Shapes: T rows, B sequences, G key/value heads, H query heads, S positions, D channels.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int, Shaped

from pallas_kernels.launch import Tuning, launch

_SPAN = 16
_NOTHING = -1e30  # not -inf, whose difference from itself is NaN


def attend(
    q: Float[Array, "T H D"],
    keys: tuple[Shaped[Array, "B G S D"], Float[Array, "B G S groups"] | None],
    values: tuple[Shaped[Array, "B G S D"], Float[Array, "B G S groups"] | None],
    sequence: Int[Array, " T"],
    length: Int[Array, " T"],
    chosen: Int[Array, "T budget"] | None,
    *,
    block: int,
    splits: int,
    tuning: Tuning,
) -> Float[Array, "T H D"]:
    """Row t sees `length[t]` positions or, given `chosen`, those blocks and its unfinished one.

    Spans of positions go round `splits` programs, which fills the card when there are few rows.
    """
    rows, all_heads, width = q.shape
    kv_heads = keys[0].shape[1]
    heads = all_heads // kv_heads
    padded = max(16, pl.next_power_of_2(heads))  # the tensor cores' least

    def kernel(
        q_ref: Any, keys_ref: Any, values_ref: Any, rows_ref: Any, out_ref: Any, stats_ref: Any
    ) -> None:
        row, g, split = (pl.program_id(axis) for axis in range(3))
        sequence_ref, length_ref, chosen_ref = rows_ref
        own, visible = sequence_ref[row], length_ref[row]
        channel = lax.broadcasted_iota(jnp.int32, (1, width), 1)
        head = jnp.minimum(lax.broadcasted_iota(jnp.int32, (padded, 1), 0), heads - 1)
        queries = q_ref[row, g * heads + head, channel]
        if chosen_ref is not None:
            complete = lax.div(visible, block)
            in_blocks = jnp.minimum(complete, chosen_ref.shape[1]) * block
            dropped = complete * block - in_blocks
            visible -= dropped

        def read(refs: Any, position: Array) -> Array:
            items, scales = refs
            wide = items[own, g, position, channel].astype(jnp.float32)
            if scales is None:
                return wide
            return wide * scales[own, g, position, lax.div(channel, width // scales.shape[3])]

        def step(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, mixed = carry
            first = (i * splits + split) * _SPAN
            at = jnp.minimum(first + lax.broadcasted_iota(jnp.int32, (_SPAN, 1), 0), visible - 1)
            if chosen_ref is not None:
                start = chosen_ref[row, jnp.minimum(lax.div(at, block), chosen_ref.shape[1] - 1)] * block
                at = jnp.where(at < in_blocks, start + lax.rem(at, block), at + dropped)
            scores = lax.dot_general(queries, read(keys_ref, at), (((1,), (1,)), ((), ())))
            inside = first + lax.broadcasted_iota(jnp.int32, (1, _SPAN), 1) < visible
            scores = jnp.where(inside, scores, _NOTHING)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            keep, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak[:, None])
            mixed = mixed * keep[:, None] + jnp.dot(weights, read(values_ref, at))
            return new_peak, total * keep + weights.sum(axis=1), mixed

        steps = lax.div(visible + (splits - split) * _SPAN - 1, splits * _SPAN)
        start = (
            jnp.full(padded, _NOTHING, jnp.float32),
            jnp.zeros(padded, jnp.float32),
            jnp.zeros_like(queries),
        )
        stats_ref[0, :], stats_ref[1, :], out_ref[...] = lax.fori_loop(0, steps, step, start)

    grid = (rows, kv_heads, splits)
    shapes = [(padded, width), (2, padded)]
    mixed, stats = launch(
        kernel,
        q,
        keys,
        values,
        (sequence, length, chosen),
        name="attend",
        tuning=tuning,
        grid=grid,
        out_shape=[jax.ShapeDtypeStruct(grid + shape, jnp.float32) for shape in shapes],
        out_specs=[pl.BlockSpec((None, None, None, *shape), lambda *at: (*at, 0, 0)) for shape in shapes],
    )
    peak, total = stats[..., 0, :heads, None], stats[..., 1, :heads, None]
    share = jnp.exp(peak - peak.max(axis=2, keepdims=True))
    divisor = jnp.maximum((total * share).sum(axis=2), 1)  # at least 1 anyway, unless the row is dead
    return ((mixed[..., :heads, :] * share).sum(axis=2) / divisor).reshape(q.shape)
