"""Hyper-connections: a residual of several streams, which gates decide how to read and write."""

from typing import Self

import jax
from flax import struct
from jax import Array
from jaxtyping import Float

from strata_jax.models.layers import Norm, WriteBack
from strata_jax.models.source import TensorReader
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows
from strata_jax.ops.specs import Spec, StreamsSpec


class HyperConnection(struct.PyTreeNode):
    norm: Norm
    inward: list[QuantizedArray]  # `down`, then `inject` unless nothing is written back
    up: QuantizedArray

    @classmethod
    def read(cls, source: TensorReader, name: str, *, writes: bool = True) -> Self:
        streams, width = source.size("hyper_connection.count"), source.size("embedding_length")
        rank = source.size("hyper_connection.low_rank")
        heights = {f"{name}_down": rank}
        if writes:
            heights[f"{name}_inject"] = streams
        return cls(
            Norm.read(source, f"{name}_norm", streams, width),
            source.matrices(heights, streams * width),
            source.matrix(f"{name}_up", streams * width, rank),
        )

    def specs(self) -> list[Spec]:
        streams, width = self.norm.weight.shape
        return [StreamsSpec(streams=streams, width=width)]

    def __call__(
        self, h: Float[Array, "T C d"], rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], WriteBack]:
        x, inject = kernels.mix_streams(self.norm(h, rows, kernels), self.inward, self.up, rows)

        def write_back(out: Float[Array, "T d"]) -> Float[Array, "T C d"]:
            weights = 2 * jax.nn.sigmoid(inject[0] / h.shape[1])
            return h + weights[:, :, None] * out[:, None]

        return x, write_back
