"""The key/value cache, a pool of pages. Rolling it back is only a matter of writing those positions again."""

import math
from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Int, Shaped

from strata_jax.ops.rows import Rows

_GROUP = 32  # int8 values that share a scale
_LEAST_SCALE = 1e-30  # so that a group of zeros is not divided by zero
_DTYPES = {"int8": jnp.int8, "f16": jnp.float16, "f32": jnp.float32}


class CachedRows(struct.PyTreeNode):
    """Keys or values. Scales are F32, since F16 would overflow or vanish on extreme rows."""

    items: Shaped[Array, "P G S D"]
    scales: Float[Array, "P G S groups"] | None

    @classmethod
    def zeros(cls, shape: tuple[int, int, int, int], kind: str) -> Self:
        groups = shape[-1] // math.gcd(shape[-1], _GROUP)
        scales = jnp.zeros((*shape[:-1], groups), jnp.float32) if kind == "int8" else None
        return cls(jnp.zeros(shape, _DTYPES[kind]), scales)

    def write(self, x: Float[Array, "T G D"], rows: Rows) -> Self:
        _, heads, size, _ = self.items.shape
        page, offset = rows.place(size)
        at = page[:, None], jnp.arange(heads), offset[:, None]
        scales = self.scales
        if scales is None:
            largest = float(jnp.finfo(self.items.dtype).max)
            items = jnp.clip(x, -largest, largest)
        else:
            groups = x.reshape(*x.shape[:-1], scales.shape[-1], -1)
            scale = jnp.abs(groups).max(axis=-1) / 127
            items = jnp.round(groups / jnp.maximum(scale, _LEAST_SCALE)[..., None]).reshape(x.shape)
            scales = scales.at[at].set(scale, mode="drop")
        return type(self)(self.items.at[at].set(items.astype(self.items.dtype), mode="drop"), scales)

    def read(self, pages: Int[Array, " pages"], positions: Int[Array, " n"]) -> Float[Array, "G n D"]:
        """Of the sequence that has these pages."""
        _, heads, size, _ = self.items.shape
        at = pages.at[positions // size].get(mode="clip"), jnp.arange(heads)[:, None], positions % size
        items = self.items.at[at].get(mode="clip").astype(jnp.float32)
        if self.scales is None:
            return items
        scales = self.scales.at[at].get(mode="clip")
        return (items.reshape(*scales.shape, -1) * scales[..., None]).reshape(items.shape)


class KVCache(struct.PyTreeNode):
    keys: CachedRows
    values: CachedRows
