"""The kernel set of the forward pass."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from strata_jax.ops.attention import Sparsity
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.kv_cache import CachedRows, KVCache
from strata_jax.ops.linear import GLU
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import Floats
from strata_jax.ops.specs import AttentionSpec
from strata_jax.training import products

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
        return [products.dense(x, weight) for weight in weights]

    def by_head(self, x: Float[Array, "T H K"], stack: QuantizedArray, rows: Rows) -> Float[Array, "T H N"]:
        return products.by_head(x, stack)

    def experts(
        self, x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: GLU, rows: Rows
    ) -> Float[Array, "T k d"]:
        return products.experts(x, ids, stack)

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
