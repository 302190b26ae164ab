"""Putting a stage's weights on its devices."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from strata_jax.base.errors import StrataError
from strata_jax.base.notices import Notices
from strata_jax.kernels import checks
from strata_jax.kernels.experts import AXIS, Experts, HostExperts, Route, hand_over_error
from strata_jax.kernels.interface import Kernels, Tree
from strata_jax.kernels.native import library
from strata_jax.kernels.native.kernels import NativeKernels
from strata_jax.kernels.quantized import QuantizedArray, address_table, is_quantized
from strata_jax.kernels.reference.linear import GLU, is_matrices
from strata_jax.models.model import ModelSlice
from strata_jax.planning.devices import Device, sharding


def expert_layers(part: ModelSlice) -> dict[int, Experts]:
    return {i: block.ffn.experts for i, block in enumerate(part.blocks) if block.ffn.experts}


def with_experts(part: ModelSlice, layers: dict[int, Any]) -> ModelSlice:
    blocks = (
        b.replace(ffn=b.ffn.with_experts(layers[i])) if i in layers else b for i, b in enumerate(part.blocks)
    )
    return part.replace(blocks=tuple(blocks))


def shard_specs(part: ModelSlice) -> Any:
    """Slots are sharded, and everything else is replicated."""
    specs = jax.tree.map(lambda _: jax.P(), part)
    layers = expert_layers(specs).items()
    return with_experts(
        specs, {i: e.replace(resident=jax.tree.map(lambda _: jax.P(AXIS), e.resident)) for i, e in layers}
    )


def place(tree: Tree, devices: Sequence[Device], kernels: Kernels) -> Tree:
    """A copy on each device, in the kernels' order; for native kernels, the mapped file itself."""

    def placed(node: Any) -> Any:
        if is_matrices(node) and isinstance(kernels, NativeKernels):
            node = jax.tree.map(QuantizedArray.in_place, node, is_leaf=is_quantized)
        return _upload(kernels.arrange(node), sharding(devices))

    return jax.tree.map(placed, tree, is_leaf=is_matrices)


def _upload(tree: Tree, where: jax.sharding.Sharding) -> Tree:
    """One array at a time: XLA stages each upload in pinned memory, and never gives that back."""
    return jax.tree.map(lambda array: jax.device_put(array, where).block_until_ready(), tree)


def place_layer(layer: Tree, devices: Sequence[Device], kernels: Kernels) -> Tree:
    """For native kernels, one table stands for a layer's matrices: each operand costs microseconds in every step."""
    if not isinstance(kernels, NativeKernels):
        return place(layer, devices, kernels)
    leaves, structure = jax.tree.flatten(layer, is_leaf=is_quantized)
    table = jax.device_put(address_table(list(filter(is_quantized, leaves))), sharding(devices))
    slots = itertools.count()

    def placed(leaf: Any) -> Any:
        if not is_quantized(leaf):
            return jax.device_put(leaf, sharding(devices))
        return QuantizedArray(table, leaf.format, leaf.in_place().span._replace(offset=0, slot=next(slots)))

    return jax.tree.unflatten(structure, map(placed, leaves))


def _slots(stack: GLU, resident: Sequence[int], devices: Sequence[Device], kernels: Kernels) -> GLU:
    experts = np.pad(resident, (0, -len(resident) % len(devices)))
    return _upload(kernels.arrange(stack.take(experts)), sharding(devices, AXIS))


def choose_route(device: Device, native: NativeKernels, notes: Notices) -> Route:
    """How a device hands its missed experts to the CPU."""
    if device.platform == "cpu":
        return "direct"
    if not library.open_driver():
        return _fall_back("no CUDA driver", notes)
    return checked_route(device, native, notes)


def checked_route(device: Device, native: NativeKernels, notes: Notices) -> Route:
    with jax.default_device(device):
        cause = checks.failure(lambda: hand_over_error(native, "driver"))
    return _fall_back(cause, notes) if cause else "driver"


def _fall_back(cause: str, notes: Notices) -> Route:
    notes.differs(
        f"the hand-over of host experts failed its start-up check ({cause}); a slower callback is used"
    )
    return "callback"


def place_part(
    part: ModelSlice,
    resident: Sequence[Sequence[int]],
    devices: Sequence[Device],
    kernels: Kernels,
    host: tuple[NativeKernels, Route] | None,
) -> ModelSlice:
    """`resident` has each layer's experts. The caller keeps `part` alive, for the CPU reads the others from it."""

    def experts(stack: GLU, held: Sequence[int]) -> Experts:
        count, sharded = stack.gate.shape[0], len(devices) > 1
        slots = _slots(stack, held, devices, kernels) if held else None
        if len(held) == count:
            return Experts(slots, sharded=sharded)
        if host is None:
            raise StrataError(
                "not every expert is resident, and the native CPU kernels were not built; "
                "install g++ and reinstall"
            )
        table = np.full(count, -1, np.int32)
        table[list(held)] = range(len(held))
        placed_table, on_host = jax.device_put((table, HostExperts.of(stack, *host)), sharding(devices))
        return Experts(slots, placed_table, on_host, count - len(held), sharded)

    in_slots = {
        i: layer.resident
        for i, layer in expert_layers(part).items()
        if layer.resident and (len(devices) > 1 or len(resident[i]) < layer.resident.gate.shape[0])
    }
    rest = with_experts(part, dict.fromkeys(in_slots))
    blocks = tuple(place_layer(block, devices, kernels) for block in rest.blocks)
    rest = place(rest.replace(blocks=()), devices, kernels).replace(blocks=blocks)
    return with_experts(rest, {i: experts(stack, resident[i]) for i, stack in in_slots.items()})
