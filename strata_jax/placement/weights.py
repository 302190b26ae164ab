"""Putting a stage's weights on its devices."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from strata_jax._errors import StrataError
from strata_jax._report import Notes
from strata_jax.cpu import library
from strata_jax.models.feed_forward import MixtureOfExperts
from strata_jax.models.model import Part
from strata_jax.ops import checks
from strata_jax.ops.experts import AXIS, Experts
from strata_jax.ops.host_experts import HostExperts, Route
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.linear import SwiGLU
from strata_jax.ops.native import NativeKernels
from strata_jax.ops.quantized import QuantizedArray, is_quantized
from strata_jax.placement.devices import Device, sharding

Tree = TypeVar("Tree")


def expert_layers(part: Part) -> dict[int, Experts]:
    return {
        i: block.ffn.experts for i, block in enumerate(part.blocks) if isinstance(block.ffn, MixtureOfExperts)
    }


def with_experts(part: Part, layers: dict[int, Any]) -> Part:
    blocks = (
        b.replace(ffn=b.ffn.replace(experts=layers[i])) if i in layers else b
        for i, b in enumerate(part.blocks)
    )
    return part.replace(blocks=tuple(blocks))


def place(tree: Tree, devices: Sequence[Device], kernels: Kernels) -> Tree:
    """A copy on each device; for native kernels, the mapped file itself."""

    def prepare(leaf: Any) -> Any:
        in_place = is_quantized(leaf) and isinstance(kernels, NativeKernels) and kernels.handles(leaf)
        return leaf.in_place() if in_place else leaf

    return jax.device_put(jax.tree.map(prepare, tree, is_leaf=is_quantized), sharding(devices))


def _slots(weight: QuantizedArray, resident: Sequence[int], devices: Sequence[Device]) -> QuantizedArray:
    experts = np.pad(resident, (0, -len(resident) % len(devices)))
    shape = len(experts), *weight.word_shape[1:]

    def shard(index: Any) -> np.ndarray:
        return weight.data[experts[index[0]]]

    return QuantizedArray(jax.make_array_from_callback(shape, sharding(devices, AXIS), shard), weight.format)


def choose_route(device: Device, native: NativeKernels, notes: Notes) -> Route:
    """How a device hands its missed experts to the CPU."""
    if device.platform == "cpu":
        return "direct"
    return (
        checked_route(device, native, notes) if library.open_driver() else _fall_back("no CUDA driver", notes)
    )


def checked_route(device: Device, native: NativeKernels, notes: Notes) -> Route:
    with jax.default_device(device):
        cause = checks.failure(lambda: checks.hand_over_error(native, "driver"))
    return _fall_back(cause, notes) if cause else "driver"


def _fall_back(cause: str, notes: Notes) -> Route:
    notes.differs(
        f"the hand-over of host experts failed its start-up check ({cause}); a slower callback is used"
    )
    return "callback"


def place_part(
    part: Part,
    resident: Sequence[Sequence[int]],
    devices: Sequence[Device],
    kernels: Kernels,
    host: tuple[NativeKernels, Route] | None,
) -> Part:
    """`resident` has each layer's experts. The caller keeps `part` alive, for the CPU reads the others from it."""

    def experts(stack: SwiGLU, held: Sequence[int]) -> Experts:
        count, sharded = stack.gate.shape[0], len(devices) > 1
        if len(held) == count and not sharded:
            return place(Experts(stack), devices, kernels)
        slots = SwiGLU(*(_slots(weight, held, devices) for weight in stack)) if held else None
        if len(held) == count:
            return Experts(slots, sharded=sharded)
        if host is None:
            raise StrataError(
                f"not every expert is resident, and {library.NOT_BUILT.partition(',')[0]}; install g++ and reinstall"
            )
        if odd := next((weight.format.name for weight in stack if not host[0].handles(weight)), None):
            raise StrataError(
                f"{odd} experts have no native kernel, so they must be resident: set expert_cache to all"
            )
        table = np.full(count, -1, np.int32)
        table[list(held)] = range(len(held))
        placed_table, on_host = jax.device_put((table, HostExperts.of(stack, *host)), sharding(devices))
        return Experts(slots, placed_table, on_host, count - len(held), sharded)

    layers = expert_layers(part)
    rest = place(with_experts(part, dict.fromkeys(layers)), devices, kernels)
    return with_experts(
        rest, {i: experts(layer.resident, resident[i]) for i, layer in layers.items() if layer.resident}
    )
