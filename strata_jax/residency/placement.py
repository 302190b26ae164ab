"""Putting a stage's weights on its row of the mesh, and showing where they are."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from strata_jax.base.errors import StrataError
from strata_jax.base.notices import Notices
from strata_jax.kernels import checks
from strata_jax.kernels.experts import AXIS, Experts, HostExperts, Route, hand_over_error
from strata_jax.kernels.interface import Kernels, Tree
from strata_jax.kernels.native import library
from strata_jax.kernels.native.kernels import NativeKernels
from strata_jax.kernels.quantized import ALIGNMENT, is_matrix, is_quantized
from strata_jax.kernels.reference.linear import GLU, is_matrices
from strata_jax.models.layers.block import Block
from strata_jax.models.model import ModelSlice
from strata_jax.planning.devices import Device, sharding


def heat_to_beat(heat: Float[np.ndarray, "*experts"]) -> Float[np.ndarray, "*experts"]:
    """Return how hot an expert must be to take a slot or a repacked copy from one that is this hot.

    It must win clearly, or the two would keep trading places.
    """
    return 1.5 * heat + 2.0


def expert_layers(part: ModelSlice) -> dict[int, Experts]:
    return {i: block.ffn.experts for i, block in enumerate(part.blocks) if block.ffn.experts}


def with_experts(part: ModelSlice, layers: dict[int, Any]) -> ModelSlice:
    blocks = (
        b.replace(ffn=b.ffn.with_experts(layers[i])) if i in layers else b for i, b in enumerate(part.blocks)
    )
    return part.replace(blocks=tuple(blocks))


def shard_specs(part: ModelSlice) -> Any:
    """Return a stage's partition specs: slots are sharded, and everything else is replicated."""
    specs = jax.tree.map(lambda _: jax.P(), part)
    layers = expert_layers(specs).items()
    return with_experts(
        specs, {i: e.replace(resident=jax.tree.map(lambda _: jax.P(AXIS), e.resident)) for i, e in layers}
    )


def place(tree: Tree, devices: Sequence[Device], kernels: Kernels) -> Tree:
    """Put a copy on each device, in the kernels' form. Kernels that map weights get no copy of any matrix."""
    where = sharding(devices)
    if kernels.maps_weights:
        return _upload(kernels.in_place(tree), where)
    return jax.tree.map(lambda node: _upload(kernels.arrange(node), where), tree, is_leaf=is_matrices)


def _upload(tree: Tree, where: jax.sharding.Sharding) -> Tree:
    """Upload each distinct array, one at a time: XLA stages it in pinned memory, and never gives that back."""
    distinct = {id(array): array for array in jax.tree.leaves(tree)}
    placed = {key: jax.device_put(array, where).block_until_ready() for key, array in distinct.items()}
    return jax.tree.map(lambda array: placed[id(array)], tree)


def _slots(stack: GLU, resident: Sequence[int], devices: Sequence[Device], kernels: Kernels) -> GLU:
    experts = np.pad(resident, (0, -len(resident) % len(devices)))
    return _upload(kernels.arrange(stack.take(experts)), sharding(devices, AXIS))


def choose_route(device: Device, native: NativeKernels, notes: Notices) -> Route:
    """Choose how a device hands its missed experts to the CPU."""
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
    """Place a stage, with each layer's `resident` experts. Keep `part` alive: the CPU reads the others from it."""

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
    blocks = tuple(place(block, devices, kernels) for block in rest.blocks)
    rest = place(rest.replace(blocks=()), devices, kernels).replace(blocks=blocks)
    return with_experts(rest, {i: experts(stack, resident[i]) for i, stack in in_slots.items()})


def shown(host: Tree, placed: Tree) -> Tree:
    """Return `host` as `engine.params` shows it, copying nothing: in JAX arrays wherever a device has the values.

    A matrix that the kernels have in a form of their own keeps the file's blocks, with a note of that form.
    """

    def one(original: Any, own: Any) -> Any:
        if not is_matrix(own) or is_quantized(own):
            return own
        noted, words = original.placed_as(own), original.data
        if not own.holds_blocks and words.flags.c_contiguous and words.ctypes.data % ALIGNMENT == 0:
            return jax.device_put(original, noted.sharding)  # a CPU device shares the mapped file's memory
        return noted

    return jax.tree.map(one, host, placed, is_leaf=is_quantized)


def left_on_host(tree: Tree, where: jax.sharding.Sharding) -> Tree:
    """Return the tree with its small arrays on devices, and its matrices where they are."""
    return jax.tree.map(
        lambda leaf: leaf if is_quantized(leaf) else jax.device_put(leaf, where), tree, is_leaf=is_quantized
    )


def shown_block(host: Block, placed: Block, where: jax.sharding.Sharding) -> Block:
    """Do what `shown` does. Experts are shown on the host unless slot e holds expert e for good."""
    original, experts = host.ffn.experts, placed.ffn.experts
    if original and original.resident and experts:
        stack = experts.resident if experts.slots is None else None
        if not stack or stack.gate.shape != original.resident.gate.shape:  # shards may have been padded
            stack = left_on_host(original.resident, where)
        placed = placed.replace(ffn=placed.ffn.with_experts(Experts(stack)))
    return shown(host, placed)
