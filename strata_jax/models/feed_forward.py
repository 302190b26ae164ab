"""The feed-forward sublayer: one network, or routed experts with an optional shared one."""

import math
from typing import Self

import jax
from flax import struct
from jax import Array
from jaxtyping import Float

from strata_jax.models.layers import static
from strata_jax.models.source import Source
from strata_jax.models.sublayers import FLOAT, FeedForward, Scratch
from strata_jax.ops.experts import Experts
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.linear import SwiGLU, group_shape
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import Routing
from strata_jax.ops.specs import (
    RouterSpec,
    Spec,
)

_HIDDEN_COPIES = 4  # gate, up, activation and product


def _read_network(source: Source, suffix: str, *lead: int) -> SwiGLU:
    d = source.size("embedding_length")
    down = source.matrix(f"ffn_down{suffix}", *lead, d, None)
    heights = dict.fromkeys([f"ffn_gate{suffix}", f"ffn_up{suffix}"], down.shape[-1])
    gate, up = source.matrices(heights, d, *lead)
    return SwiGLU(gate, up, down)


class Dense(struct.PyTreeNode):
    network: SwiGLU

    @property
    def experts(self) -> None:
        return None

    @property
    def used(self) -> int:
        return 0

    def with_experts(self, experts: Experts) -> Self:
        raise TypeError("a dense layer has no experts")

    def specs(self) -> list[Spec]:
        return []

    def scratch(self, rows: int) -> Scratch:
        hidden, d = self.network.gate.shape
        return Scratch(FLOAT * _HIDDEN_COPIES * rows * hidden, FLOAT * hidden * d)

    def __call__(
        self, x: Float[Array, "T d"], rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], None]:
        return kernels.swiglu(x, self.network, rows), None


class MixtureOfExperts(struct.PyTreeNode):
    routers: list[QuantizedArray]  # of the experts, then of the shared expert if it is gated
    experts: Experts
    shared: SwiGLU | None
    spec: RouterSpec = static()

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
        spec = RouterSpec(used=used, scale=source.number("expert_weights_scale", 0) or 1.0)
        return cls(routers, experts, shared, spec)

    @property
    def used(self) -> int:
        return self.spec.used

    def with_experts(self, experts: Experts) -> Self:
        return self.replace(experts=experts)

    def specs(self) -> list[Spec]:
        return [self.spec]

    def scratch(self, rows: int) -> Scratch:
        assert self.experts.resident, "sizes are taken before the experts are placed"
        experts, hidden, d = self.experts.resident.gate.shape
        slots = rows * self.used
        members = math.prod(group_shape(slots, experts))
        # A member of a group has an input, an output, a gate and an up; a slot is sorted, and then collected.
        floats = members * (2 * d + 2 * hidden) + 2 * slots * (experts + d)
        return Scratch(FLOAT * floats, FLOAT * self.used * hidden * d)

    def __call__(
        self, x: Float[Array, "T d"], rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], Routing]:
        logits, *gate = kernels.score(x, self.routers, rows)
        routing = kernels.route(self.spec, logits, rows)
        out = self.experts(x, routing.experts, routing.weights, rows, kernels)
        if self.shared:
            shared = kernels.swiglu(x, self.shared, rows)
            out += jax.nn.sigmoid(gate[0]) * shared if gate else shared
        return out, routing


def read_feed_forward(source: Source) -> FeedForward:
    return (
        MixtureOfExperts.read(source) if source.count("expert_count", 0) else Dense(_read_network(source, ""))
    )
