"""Norms, rotary positions, and the plain residual connection."""

from typing import Any, Self

import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float

from strata_jax.models.source import Source
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import Floats, Rotation
from strata_jax.ops.specs import (
    Spec,
)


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

    def __call__(self, x: Float[Array, "T ... d"], rows: Rows, kernels: Kernels) -> Float[Array, "T ... d"]:
        return kernels.norm(x, self.weight, self.epsilon, rows)


def read_rotation(source: Source, width: int, *, adjacent: bool) -> Rotation:
    scaling = source.setting("rope.scaling.type", "linear")
    factor = source.number("rope.scaling.factor", source.number("rope.scale_linear", 0))
    if scaling not in ("none", "linear") or (scaling == "linear" and factor not in (0, 1)):
        raise source.error(f"uses {scaling} rope scaling, which is not supported")
    turned = source.size("rope.dimension_count", width)
    if turned % 2 or turned > width:
        raise source.error(f"turns {turned} channels of heads that have {width}")
    frequencies = (source.number("rope.freq_base", 0) or 10000.0) ** (-np.arange(0, turned, 2) / turned)
    if (model := source.block(None)).has("rope_freqs"):
        frequencies /= model.floats("rope_freqs", turned // 2)
    return Rotation(tuple(frequencies.tolist()), adjacent)


class PreNorm(struct.PyTreeNode):
    """A sublayer reads the normed residual, and its scaled output is added back."""

    norm: Norm
    scale: float = static(default=1.0)

    def specs(self) -> list[Spec]:
        return []

    def __call__(
        self, h: Float[Array, "T d"], rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], None]:
        return self.norm(h, rows, kernels), None

    def add(self, h: Float[Array, "T d"], out: Float[Array, "T d"], _: Any) -> Float[Array, "T d"]:
        return h + self.scale * out
