"""Putting a stage's weights on its row of the mesh, and showing where they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from strata_jax.base import cuda_driver
from strata_jax.base.errors import StrataError
from strata_jax.base.notices import Notices
from strata_jax.kernels import checks, choice
from strata_jax.kernels.cache import device_key, measured_once
from strata_jax.kernels.experts import AXIS, Experts, HostExperts, Route
from strata_jax.kernels.hand_over_checks import hand_over_error, mailbox_error
from strata_jax.kernels.interface import Kernels, Tree
from strata_jax.kernels.mailbox import Mailbox, door_to
from strata_jax.kernels.native import library
from strata_jax.kernels.native.kernels import NativeKernels
from strata_jax.kernels.quantized import ALIGNMENT, is_matrix, is_quantized
from strata_jax.kernels.reference.linear import GLU, is_matrices
from strata_jax.models.layers.block import Block
from strata_jax.models.model import ModelSlice
from strata_jax.planning.devices import Device, sharding
from strata_jax.planning.footprint import nbytes
from strata_jax.residency.slots import Slots


def expert_layers(part: ModelSlice) -> dict[int, Experts]:
    return {i: block.ffn.experts for i, block in enumerate(part.blocks) if block.ffn.experts}


def expert_stacks(part: ModelSlice) -> dict[int, GLU]:
    """Return each routing layer's experts, of a part that is on the host."""
    return {i: layer.resident for i, layer in expert_layers(part).items() if layer.resident}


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


def open_mailbox(
    part: ModelSlice,
    window: int,
    devices: Sequence[Device],
    kernels: Kernels,
    native: NativeKernels,
    notes: Notices,
) -> Mailbox | None:
    """Open a mailbox for a stage's windows, if they run on one card with kernels that can post to it."""
    stacks, device = expert_stacks(part), devices[0]
    is_one_card = len(devices) == 1 and choice.capability_of(device)
    if not (is_one_card and all(map(kernels.posts_misses, stacks.values()))):
        return None

    def of_size(words: int) -> Mailbox:
        return Mailbox(cuda_driver.pinned_zeros(device.local_hardware_id, words), native)

    def error() -> float:
        key = device_key(device, "mailbox", kernels)
        return measured_once(kernels.cache, key, lambda: mailbox_error(kernels, native, of_size))

    with jax.default_device(device):
        if cause := checks.failure(error):
            notes.differs(f"the mailbox failed its start-up check ({cause}); each layer waits for the host")
            return None
    used, width = max(block.ffn.used for block in part.blocks), next(iter(stacks.values())).gate.shape[-1]
    return of_size(kernels.mailbox_words(window, used, width))


class Offload(NamedTuple):
    """How a stage reaches the experts that it does not hold."""

    native: NativeKernels
    route: Route
    mailbox: Mailbox | None = None


def place_part(
    part: ModelSlice,
    resident: Sequence[Sequence[int]],
    devices: Sequence[Device],
    kernels: Kernels,
    offload: Offload | None,
    shared: Slots | None = None,
) -> ModelSlice:
    """Place a stage, with each layer's `resident` experts, or in the `shared` slots if it has a part in them.

    Keep `part` alive: the CPU reads the other experts from it.
    """
    stacks, where, sharded = expert_stacks(part), sharding(devices), len(devices) > 1
    sizes = {i: nbytes(stack.take(0)) for i, stack in stacks.items()}
    # What the plan has reserved for a chunk's uploads.
    room = max(((stacks[i].gate.shape[0] - len(resident[i])) * size for i, size in sizes.items()), default=0)
    door = jax.device_put(door_to(offload.mailbox.memory), where) if offload and offload.mailbox else None
    pooled = {i: own for i in stacks if shared and (own := shared.of_layer(i))}

    def own_slots(layer: int) -> tuple[GLU | None, Any]:
        stack, held = stacks[layer], resident[layer]
        slots = _slots(stack, held, devices, kernels) if held else None
        table = np.full(stack.gate.shape[0], -1, np.int32)
        table[list(held)] = range(len(held))
        return slots, jax.device_put(table, where) if len(held) < len(table) else None

    def experts(layer: int) -> Experts:
        stack, (slots, table) = stacks[layer], pooled.get(layer) or own_slots(layer)
        if table is None:
            return Experts(slots, sharded=sharded)
        if offload is None:
            raise StrataError(
                "not every expert is resident, and the native CPU kernels were not built; "
                "install g++ and reinstall"
            )
        host = HostExperts.of(stack, offload.native, offload.route, is_exact=kernels.has_exact_experts(stack))
        host = jax.device_put(host, where).replace(mailbox=door)
        return Experts(slots, table, host, min(room // sizes[layer], len(table)), sharded)

    in_slots = [
        i for i, stack in stacks.items() if sharded or i in pooled or len(resident[i]) < stack.gate.shape[0]
    ]
    rest = with_experts(part, dict.fromkeys(in_slots))
    blocks = tuple(place(block, devices, kernels) for block in rest.blocks)
    rest = place(rest.replace(blocks=()), devices, kernels).replace(blocks=blocks)
    return with_experts(rest, {i: experts(i) for i in in_slots})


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
