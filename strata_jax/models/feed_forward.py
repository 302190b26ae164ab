"""The feed-forward sublayer: one network, or routed experts with an optional shared one."""

from typing import Self

import jax
from flax import struct
from jax import Array
from jaxtyping import Float

from strata_jax.models.layers import static
from strata_jax.models.source import Source
from strata_jax.ops.experts import Experts
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.linear import SwiGLU
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import Routing


def _read_network(source: Source, suffix: str, *lead: int) -> SwiGLU:
    d = source.size("embedding_length")
    down = source.matrix(f"ffn_down{suffix}", *lead, d, None)
    heights = dict.fromkeys([f"ffn_gate{suffix}", f"ffn_up{suffix}"], down.shape[-1])
    gate, up = source.matrices(heights, d, *lead)
    return SwiGLU(gate, up, down)


class Dense(struct.PyTreeNode):
    network: SwiGLU

    def __call__(
        self, x: Float[Array, "T d"], rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], None]:
        return kernels.swiglu(x, self.network, rows), None


class MixtureOfExperts(struct.PyTreeNode):
    routers: list[QuantizedArray]  # of the experts, then of the shared expert if it is gated
    experts: Experts
    shared: SwiGLU | None
    used: int = static()
    scale: float = static()

    @classmethod
    def read(cls, source: Source) -> Self:
        d, count, used = (
            source.size(key) for key in ("embedding_length", "expert_count", "expert_used_count")
        )
        if used > count:
            raise source.error(f"uses {used} of its {count} experts")
        routers, shared = [source.matrix("ffn_gate_inp", count, d)], None
        if source.has("ffn_down_shexp"):
            shared = _read_network(source, "_shexp")
            if source.has("ffn_gate_inp_shexp"):
                routers.append(source.matrix("ffn_gate_inp_shexp", d)[None])
        experts = Experts(_read_network(source, "_exps", count))
        return cls(routers, experts, shared, used, source.number("expert_weights_scale", 0) or 1.0)

    def __call__(
        self, x: Float[Array, "T d"], rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], Routing]:
        logits, *gate = kernels.score(x, self.routers, rows)
        routing = kernels.route(logits, self.used, self.scale, rows)
        out = self.experts(x, routing.experts, routing.weights, rows, kernels)
        if self.shared:
            shared = kernels.swiglu(x, self.shared, rows)
            out += jax.nn.sigmoid(gate[0]) * shared if gate else shared
        return out, routing


def read_feed_forward(source: Source) -> Dense | MixtureOfExperts:
    return (
        MixtureOfExperts.read(source)
        if source.number("expert_count", 0)
        else Dense(_read_network(source, ""))
    )
