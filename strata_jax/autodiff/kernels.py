"""The kernel set that JAX can differentiate. Only a piece of a matrix exists as floats at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from strata_jax.autodiff.matrices import FloatMatrix
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.reference.attention import CachedRows, KVCache, Sparsity
from strata_jax.kernels.reference.linear import GLU, group_by_expert
from strata_jax.kernels.reference.rowwise import Floats
from strata_jax.kernels.rows import Rows
from strata_jax.kernels.specs import AttentionSpec

# Products that JAX can differentiate, and for which only a piece of a matrix exists as floats at a time.
#
# Each is a loop of fixed length whose body decodes its piece, and decodes it again for the gradient. So no rule of
# ours is needed, and forward mode and higher orders work too.

_PIECE = 1 << 20  # weights, whose floats stay in a cache
_LEAST_PIECES = 2  # XLA unrolls a loop of one, and may then decode every layer's matrices at the start


def _each(body: Callable[..., Array], *operands: Any) -> Array:
    return lax.map(jax.checkpoint(lambda own: body(*own), prevent_cse=False), operands)


def _product(x: Float[Array, "T K"], weight: QuantizedArray) -> Float[Array, "T N"]:
    return jnp.dot(x, weight.transposed(), precision="highest")


def dense(x: Float[Array, "T K"], weight: QuantizedArray) -> Float[Array, "T N"]:
    if isinstance(weight, FloatMatrix):
        return _product(x, weight)
    height = weight.shape[0]
    pieces = max(_LEAST_PIECES, math.ceil(math.prod(weight.shape) / _PIECE))
    rows = jnp.arange(pieces * math.ceil(height / pieces)).reshape(pieces, -1)
    products = _each(lambda own: _product(x, weight.take(own)), rows)
    return products.swapaxes(0, 1).reshape(len(x), -1)[:, :height]


def by_head(x: Float[Array, "T H K"], stack: QuantizedArray) -> Float[Array, "T H N"]:
    heads = jnp.arange(stack.shape[0])
    products = _each(lambda own, head: _product(own, stack.take(head)), x.swapaxes(0, 1), heads)
    return products.swapaxes(0, 1)


def experts(x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: GLU) -> Float[Array, "T k d"]:
    """Each slot's expert on its row; zero where the id is negative."""
    count = stack.gate.shape[0]
    # Twice a fair share, so that few experts are decoded more than once.
    size = min(len(x), math.ceil(2 * ids.size / count))
    groups = group_by_expert(ids, count, size)

    def network(members: Float[Array, "M d"], expert: Int[Array, ""]) -> Float[Array, "M d"]:
        gate, up, down = (weight.take(expert) for weight in stack)
        return _product(stack.hidden(_product(members, gate), _product(members, up), expert), down)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def group(members: Int[Array, " M"], expert: Int[Array, ""]) -> Float[Array, "M d"]:
        return lax.cond(expert >= 0, network, lambda own, _: jnp.zeros_like(own), x[members], expert)

    def add_group(each: Array, own: tuple[Array, Array, Array]) -> tuple[Array, None]:
        members, expert, slots = own
        return each.at[slots].add(group(members, expert), mode="drop"), None

    unused = jnp.full(groups.members.size, ids.size)
    slots = unused.at[groups.place.ravel()].set(jnp.arange(ids.size), mode="drop")
    # Made of `x`, since XLA would make every layer's plain zeros at the start, and hold them all.
    zeros = jnp.broadcast_to(0 * lax.stop_gradient(x[0]), (ids.size, x.shape[1]))
    each, _ = lax.scan(add_group, zeros, (groups.members, groups.expert, slots.reshape(-1, size)))
    return stack.finish(each.reshape(*ids.shape, -1), ids)


_QUERIES = 256  # rows whose scores exist at one time


def _visible(
    spec: AttentionSpec, length: int, position: Int[Array, ""], sparsity: Sparsity | None
) -> Bool[Array, " T"]:
    """For one row, whose own blocks `sparsity` has."""
    at = jnp.arange(length)
    seen = (at <= position) & (at > position - (spec.window or length))
    if sparsity is None:
        return seen
    chosen, block = sparsity
    in_unfinished_block = at // block == (position + 1) // block
    return seen & (jnp.isin(at // block, chosen) | in_unfinished_block)


@dataclasses.dataclass(frozen=True)
class Differentiable(Kernels):
    """Exact F32, for one whole sequence as a single chunk. Its cache is just the chunk's own keys and values."""

    def dense(
        self, x: Float[Array, "T K"], weights: Sequence[QuantizedArray], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        return [dense(x, weight) for weight in weights]

    def by_head(self, x: Float[Array, "T H K"], stack: QuantizedArray, rows: Rows) -> Float[Array, "T H N"]:
        return by_head(x, stack)

    def experts(
        self, x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: GLU, rows: Rows
    ) -> Float[Array, "T k d"]:
        return experts(x, ids, stack)

    def enter(
        self,
        spec: AttentionSpec,
        cache: KVCache,
        k: Float[Array, "T G D"],
        v: Float[Array, "T G D"],
        rows: Rows,
    ) -> KVCache:
        return KVCache(*(CachedRows(x.swapaxes(0, 1)[None], None) for x in (k, v)))

    def attend(
        self,
        spec: AttentionSpec,
        q: Float[Array, "T H D"],
        cache: KVCache,
        rows: Rows,
        sparsity: Sparsity | None = None,
        sinks: Float[Floats, " H"] | None = None,
    ) -> Float[Array, "T H Dv"]:
        (keys,), (values,) = cache.keys.items, cache.values.items
        if spec.latent:
            keys = jnp.concatenate([keys, values], axis=-1)

        def one_row(row: tuple[Array, Array, Array | None]) -> Float[Array, "H Dv"]:
            query, position, chosen = row
            own = Sparsity(chosen, sparsity.block) if sparsity and chosen is not None else None
            heads = query.reshape(len(keys), -1, query.shape[-1])
            scores = jnp.einsum("ghd,gtd->ght", heads, keys, precision="highest")
            scores = jnp.where(_visible(spec, len(q), position, own), scores, -jnp.inf)
            if sinks is not None:
                scores = jnp.concatenate([scores, sinks.reshape(len(keys), -1, 1)], axis=-1)
            weights = jax.nn.softmax(scores)[..., : len(q)]
            return jnp.einsum("ght,gtd->ghd", weights, values, precision="highest").reshape(len(query), -1)

        each = (q, rows.position, sparsity.chosen if sparsity else None)
        if len(q) <= _QUERIES:
            return jax.vmap(one_row)(each)
        return lax.map(jax.checkpoint(one_row), each, batch_size=_QUERIES)
