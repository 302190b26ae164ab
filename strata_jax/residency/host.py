"""The weights that the CPU of this process multiplies, and the record of their experts' use."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool, Float

from strata_jax.config import Config
from strata_jax.kernels.experts import Experts, Routing
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import QuantizedArray, is_quantized
from strata_jax.kernels.reference.linear import GLU
from strata_jax.models.layers.block import Block
from strata_jax.models.layers.mtp import Mtp
from strata_jax.models.model import Model
from strata_jax.planning.plan import IN_RAM, StagePlan
from strata_jax.residency.heat import Heat
from strata_jax.residency.remembered import Remembered
from strata_jax.residency.slots import Slots


class HostLayer(NamedTuple):
    """A layer's experts in the mapped file."""

    number: int  # the MTP block's is one past the last layer's
    stack: GLU
    routing: Routing
    on_cpu: Bool[np.ndarray, " E"]  # the plan puts the others in a device's slots
    is_drafter: bool = False

    @classmethod
    def of(cls, number: int, block: Block, in_slots: Sequence[int] = ()) -> Self:
        assert block.ffn.experts and block.ffn.experts.resident and block.ffn.routing
        stack = block.ffn.experts.resident
        on_cpu = np.isin(np.arange(stack.gate.shape[0]), in_slots, invert=True)
        return cls(number, stack, block.ffn.routing, on_cpu)

    @property
    def expert_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.stack) // len(self.on_cpu)


class HostWeights(NamedTuple):
    """What the CPU multiplies, and what else needs RAM."""

    dense: Sequence[QuantizedArray]
    layers: Sequence[HostLayer]  # all that route, of each stage in which the CPU has any experts
    table_bytes: int  # that are read in place
    working_bytes: int  # state and scratch, which take their memory only as they are used
    scratch_bytes: int  # as much of that as one step may take

    @property
    def dense_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.dense)

    @property
    def expert_bytes(self) -> int:
        return sum(layer.expert_bytes * int(layer.on_cpu.sum()) for layer in self.layers)

    @property
    def needed_bytes(self) -> int:
        return self.table_bytes + self.working_bytes + self.dense_bytes + self.expert_bytes


def dense_matrices(tree: Any) -> list[QuantizedArray]:
    """List a tree's matrices, but for the routed experts."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: is_quantized(node) or isinstance(node, Experts))
    return list(filter(is_quantized, nodes))


def host_weights(
    model: Model, stages: Sequence[tuple[StagePlan, Kernels]], config: Config, mtp: Mtp | None
) -> HostWeights:
    """List what the CPU multiplies for this process's `stages`. The last of them also runs `mtp`."""
    dense: list[QuantizedArray] = []
    layers: list[HostLayer] = []
    for plan, kernels in stages:
        part, is_partial = model.part(plan.layers), plan.resident_experts < plan.experts
        if is_partial or (kernels.maps_weights and config.expert_shards == 1):
            for number, block, resident in zip(plan.layers, part.blocks, plan.resident, strict=True):
                if block.ffn.experts:
                    layer = HostLayer.of(number, block, resident)
                    # With no slots, a stage on the CPU reads them all from the mapping.
                    has_slots = layer.on_cpu.any() or not kernels.maps_weights or config.expert_shards > 1
                    layers.append(layer if has_slots else HostLayer.of(number, block))
        if kernels.maps_weights:
            drafter = mtp if part.head else None
            dense += dense_matrices((part, drafter))
            if drafter and drafter.block.ffn.experts:
                layers.append(HostLayer.of(len(model.blocks), drafter.block)._replace(is_drafter=True))
    on_cpu = [plan.bytes for plan, kernels in stages if kernels.maps_weights]
    return HostWeights(
        dense,
        layers,
        table_bytes=model.tokens.nbytes + (model.ngrams.table.nbytes if model.ngrams else 0),
        working_bytes=sum(sizes[kind] for sizes in on_cpu for kind in IN_RAM),
        scratch_bytes=sum(sizes["scratch"] + sizes["buffers"] for sizes in on_cpu),
    )


class Usage:
    """How hot the host layers' experts are, and which the CPU has now. They are numbered layer by layer.

    A stage that swaps shows its routing to its lines of `heat`. The other lines go by what the kernels count.
    """

    def __init__(self, layers: Sequence[HostLayer], counts: Float[np.ndarray, "L E"]) -> None:
        self._numbers = [layer.number for layer in layers]
        sizes = np.array([len(layer.on_cpu) for layer in layers])
        self._exists: np.ndarray = np.arange(max(counts.shape[1], *sizes)) < sizes[:, None]
        self._used = layers[0].routing.used
        self.start_from(counts)
        self.uses = np.zeros(self._exists.shape, np.int64)  # the rows that the CPU has computed with each
        self._seen, self._lock = self.uses.copy(), threading.Lock()
        self._on_cpu: np.ndarray = np.zeros_like(self._exists)
        self._on_cpu[self._exists] = np.concatenate([layer.on_cpu for layer in layers])
        self._swapping: list[tuple[slice, Slots]] = []

    def start_from(self, counts: Float[np.ndarray, "L E"]) -> None:
        """Begin with what earlier runs know, which has a line for each of the model's layers."""
        padded = np.pad(counts, [(0, 1), (0, self._exists.shape[1] - counts.shape[1])])
        self.heat = Heat(self._used, padded[self._numbers])

    def hand_to(self, layers: range, slots: Slots) -> Heat:
        """Return the lines of a stage that swaps, which it keeps up from now on."""
        lines = slice(*np.searchsorted(self._numbers, [layers.start, layers.stop]).tolist())
        self._swapping.append((lines, slots))
        return self.heat[lines]

    def catch_up(self) -> None:
        """Add to the heat what the kernels have counted since the last call."""
        with self._lock:
            before, self._seen = self._seen, self.uses.copy()
            ends = [0, *(end for lines, _ in self._swapping for end in (lines.start, lines.stop)), None]
            for lines in map(slice, ends[::2], ends[1::2]):
                if (uses := self._seen[lines] - before[lines]).any():
                    self.heat[lines].observe_uses(uses)

    def flat(self, values: np.ndarray) -> np.ndarray:
        """Take an array with a line for each layer to one value for each expert."""
        return values[self._exists]

    @property
    def on_cpu(self) -> Bool[np.ndarray, " experts"]:
        on_cpu = self._on_cpu.copy()
        for lines, slots in self._swapping:
            places: np.ndarray = slots.places
            on_cpu[lines, : places.shape[-1]] = places < 0
        return self.flat(on_cpu)

    def remember(self, remembered: Remembered) -> None:
        """Keep the heat for the next start, if anything has run."""
        self.catch_up()
        if self.heat.has_observed:
            remembered.save(self._numbers, self.heat.lasting)
