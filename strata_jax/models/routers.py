"""How a row's experts are chosen and weighted, given the router's logits."""

from typing import Self

import numpy as np
from flax import struct
from gguf import ExpertGatingFuncType as Gating
from jax import Array
from jaxtyping import Float

from strata_jax.models.layers import static
from strata_jax.models.source import TensorReader
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import ExpertChoice, Floats
from strata_jax.ops.specs import BalancedRouterSpec, RouterSpec

_MOST_GROUPS = 64  # a GPU's kernel holds every group's view of the experts at once


def _used_and_scale(source: TensorReader) -> tuple[int, float]:
    count, used = source.size("expert_count"), source.size("expert_used_count")
    if used > count:
        raise source.error(f"uses {used} of its {count} experts")
    return used, source.number("expert_weights_scale", 0) or 1.0


class SoftmaxRouter(struct.PyTreeNode):
    spec: RouterSpec = static()

    @classmethod
    def read(cls, source: TensorReader) -> Self:
        used, scale = _used_and_scale(source)
        return cls(RouterSpec(used=used, scale=scale))

    def __call__(self, logits: Float[Array, "T E"], rows: Rows, kernels: Kernels) -> ExpertChoice:
        return kernels.route(self.spec, logits, rows)


class BalancedRouter(struct.PyTreeNode):
    bias: Float[Floats, " E"]
    spec: BalancedRouterSpec = static()

    @classmethod
    def read(cls, source: TensorReader, usual: Gating) -> Self:
        """`usual` is for a file that names no gating function."""
        count = source.size("expert_count")
        used, scale = _used_and_scale(source)
        gating = source.count("expert_gating_func", 0) or usual
        if gating not in (Gating.SOFTMAX, Gating.SIGMOID):
            raise source.error(
                f"has the expert_gating_func {gating}; supported are 1 (softmax) and 2 (sigmoid)"
            )
        groups = source.count("expert_group_count", 1, most=_MOST_GROUPS) or 1
        used_groups = source.size("expert_group_used_count", most=groups) if groups > 1 else 1
        size, left_over = divmod(count, groups)
        if groups > 1 and (left_over or size < 2 or used > used_groups * size):
            raise source.error(
                f"cannot use {used} of {count} experts from {used_groups} of {groups} equal groups"
            )
        spec = BalancedRouterSpec(
            used=used,
            scale=scale,
            sigmoid=gating == Gating.SIGMOID,
            normalized=source.flag("expert_weights_norm", False),
            groups=groups,
            used_groups=used_groups,
        )
        has_bias = source.has("exp_probs_b.bias")
        bias = source.floats("exp_probs_b.bias", count) if has_bias else np.zeros(count, np.float32)
        return cls(bias, spec)

    def __call__(self, logits: Float[Array, "T E"], rows: Rows, kernels: Kernels) -> ExpertChoice:
        return kernels.route_balanced(self.spec, logits, self.bias, rows)


Router = SoftmaxRouter | BalancedRouter
