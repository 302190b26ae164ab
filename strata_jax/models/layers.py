"""Norms, rotary positions, and the plain residual connection."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from strata_jax.models.source import Source
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.rows import Rows

Floats = Array | np.ndarray  # on the host until the model is placed


def static(**options: Any) -> Any:
    """A field that is part of the program, not of its inputs."""
    return struct.field(pytree_node=False, **options)


class Norm(struct.PyTreeNode):
    """RMS norm over the last axis. Weights with two axes norm each residual stream alone."""

    weight: Float[Floats, "*streams d"]
    epsilon: float = static()

    @classmethod
    def read(cls, source: Source, name: str, *shape: int) -> Self:
        weight = source.floats(name, int(np.prod(shape))).reshape(shape)
        return cls(weight, source.number("attention.layer_norm_rms_epsilon"))

    def __call__(self, x: Float[Array, "... d"]) -> Float[Array, "... d"]:
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * self.weight


class Rope(struct.PyTreeNode):
    """Turns the first `2 * len(frequencies)` channels of each head, in pairs."""

    frequencies: tuple[float, ...] = static()  # constants, so that XLA shares the angles among layers
    adjacent: bool = static()  # pairs are (2j, 2j + 1), not (j, j + R/2)

    @classmethod
    def read(cls, source: Source, width: int, *, adjacent: bool) -> Self:
        scaling = source.setting("rope.scaling.type", "linear")
        factor = source.number("rope.scaling.factor", source.number("rope.scale_linear", 0))
        if scaling not in ("none", "linear") or (scaling == "linear" and factor not in (0, 1)):
            raise source.error(f"uses {scaling} rope scaling, which is not supported")
        turned = source.size("rope.dimension_count", width)
        if turned % 2 or turned > width:
            raise source.error(f"turns {turned} channels of heads that have {width}")
        frequencies = source.number("rope.freq_base", 10000.0) ** (-np.arange(0, turned, 2) / turned)
        if (model := source.block(None)).has("rope_freqs"):
            frequencies /= model.floats("rope_freqs", turned // 2)
        return cls(tuple(frequencies.tolist()), adjacent)

    def __call__(self, x: Float[Array, "T heads D"], position: Int[Array, " T"]) -> Float[Array, "T heads D"]:
        half = len(self.frequencies)
        angle = position[:, None, None].astype(jnp.float32) * np.float32(self.frequencies)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        if self.adjacent:
            u, v = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
        else:
            u, v = x[..., :half], x[..., half : 2 * half]
        turned = jnp.stack([u * cos - v * sin, u * sin + v * cos], axis=-1 if self.adjacent else -2)
        return jnp.concatenate([turned.reshape(*x.shape[:-1], -1), x[..., 2 * half :]], axis=-1)


class PreNorm(struct.PyTreeNode):
    """A sublayer reads the normed residual, and its scaled output is added back."""

    norm: Norm
    scale: float = static(default=1.0)

    def __call__(
        self, h: Float[Array, "T d"], rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], None]:
        return self.norm(h), None

    def add(self, h: Float[Array, "T d"], out: Float[Array, "T d"], _: Any) -> Float[Array, "T d"]:
        return h + self.scale * out
