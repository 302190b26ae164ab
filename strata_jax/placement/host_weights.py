"""The weights that the CPU of this process multiplies where they are mapped."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from strata_jax.base.config import Config
from strata_jax.models.model import Model
from strata_jax.models.mtp import Mtp
from strata_jax.ops.experts import Experts
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.linear import GLU
from strata_jax.ops.native import NativeKernels
from strata_jax.ops.quantized import QuantizedArray, is_quantized
from strata_jax.placement.memory_plan import StagePlan
from strata_jax.placement.profile import ExpertProfile
from strata_jax.placement.weights import expert_layers


class HostLayer(NamedTuple):
    """A layer's experts in the mapped file."""

    stack: GLU
    on_cpu: Bool[np.ndarray, " E"]  # the others start in a device's slots
    profile: Float[np.ndarray, " E"]  # how often each was chosen before, as far as that is known


class HostWeights(NamedTuple):
    """What the CPU of this process multiplies."""

    dense: Sequence[QuantizedArray]
    layers: Sequence[HostLayer]
    other_bytes: int  # the memory that a run needs besides: tables that are read in place, and scratch

    @property
    def needed_bytes(self) -> int:
        experts = (sum(w.nbytes for w in layer.stack) * layer.on_cpu.mean() for layer in self.layers)
        return int(self.other_bytes + sum(weight.nbytes for weight in self.dense) + sum(experts))


def _nodes(tree: Any) -> list[Any]:
    return list(jax.tree.leaves(tree, is_leaf=lambda node: is_quantized(node) or isinstance(node, Experts)))


def host_weights(
    model: Model, stages: Sequence[tuple[StagePlan, Kernels]], config: Config, mtp: Mtp | None
) -> HostWeights:
    """`stages` are this process's. The last of them also runs `mtp`."""
    profile = ExpertProfile.read(config.expert_profile).counts if config.expert_profile else None
    dense: list[QuantizedArray] = []
    layers: list[HostLayer] = []
    other_bytes = model.tokens.nbytes + (model.ngrams.table.nbytes if model.ngrams else 0)
    for plan, kernels in stages:
        part = model.part(plan.layers)
        native = isinstance(kernels, NativeKernels)
        for i, experts in expert_layers(part).items():
            assert experts.resident
            count = experts.resident.gate.shape[0]
            on_cpu = np.isin(np.arange(count), plan.resident[i], invert=True)
            if native and config.expert_shards == 1 and not on_cpu.any():
                on_cpu[:] = True  # with no slots, a stage on the CPU reads them all from the mapping
            if on_cpu.any():
                row = model.expert_layers.index(plan.layers[i])
                counts = np.zeros(count) if profile is None else profile[row, :count]
                layers.append(HostLayer(experts.resident, on_cpu, counts))
        if native:
            drafter = _nodes(mtp) if part.head else []
            dense += filter(is_quantized, _nodes(part) + drafter)
            for stack in (node.resident for node in drafter if isinstance(node, Experts) and node.resident):
                count = stack.gate.shape[0]
                layers.append(HostLayer(stack, on_cpu=np.ones(count, bool), profile=np.zeros(count)))
            other_bytes += plan.bytes["scratch"] + plan.bytes["buffers"]
    return HostWeights(dense, layers, other_bytes)
