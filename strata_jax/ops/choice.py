"""Which kernels a device gets."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import Notes
from strata_jax.base.paths import cache_folder
from strata_jax.cpu import library
from strata_jax.ops import checks, mixer_checks, product_checks, step_checks
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.native import NativeKernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.specs import (
    ActivationSpec,
    AttentionSpec,
    BalancedRouterSpec,
    ByHeadSpec,
    DeltaSpec,
    GateSpec,
    IndexerSpec,
    PoolSpec,
    RotationSpec,
    RouterSpec,
    Spec,
    StreamsSpec,
)

if TYPE_CHECKING:
    from strata_jax.ops.pallas import PallasKernels


Suite = Callable[[], Iterable[checks.Case]]

_WIDE = 2560  # so that the start-up check splits K among several warps, as real matrices do


@dataclasses.dataclass(frozen=True, kw_only=True)
class Needs:
    """What a model asks of its kernels."""

    weights: Sequence[QuantizedArray]
    kv: str
    specs: Sequence[Spec]


def native_kernels(pool_threads: int, stage_threads: int) -> NativeKernels | None:
    sets = library.available()
    return NativeKernels(sets[-1], pool_threads, stage_threads, library.best_streams()) if sets else None


def choose(asked: str, device: Any, native: NativeKernels | None, needs: Needs, notes: Notes) -> Kernels:
    """The kernels for `device`. Whatever falls back to XLA is reported."""
    kernels: Kernels
    if asked == "xla":
        return Kernels()
    if device.platform != "cpu":
        if asked == "native":
            raise StrataError("kernels: native runs on the CPU; set platform: cpu, or kernels: auto")
        kernels = _for_gpu(device, needs, notes, ptx=asked == "ptx")
    elif asked in ("pallas", "ptx"):
        notes.mention("Pallas kernels are interpreted on a CPU, which is slow and meant for tests")
        kernels = pallas_kernels(None, ptx=asked == "ptx")
    elif native is None:
        report = notes.differs if asked == "native" else notes.mention
        report(library.NOT_BUILT)
        return Kernels()
    else:
        kernels = native
    if missing := sorted({weight.format.name for weight in needs.weights if not kernels.handles(weight)}):
        notes.differs(
            f"some {', '.join(missing)} matrices have no {kernels.name} kernel, and run slowly on XLA"
        )
    for spec in needs.specs:
        if not kernels.supports(spec):
            notes.differs(f"{spec} has no {kernels.name} kernel, and runs slowly on XLA")
    return kernels


def all_native(kernels: Kernels, needs: Needs) -> bool:
    """Whether these are the native kernels, and nothing that the model needs falls back to XLA."""
    complete = all(map(kernels.supports, needs.specs)) and all(map(kernels.handles, needs.weights))
    return isinstance(kernels, NativeKernels) and complete


def pallas_kernels(capability: int | None, *, ptx: bool = False) -> "PallasKernels":
    """For a card, or with None for the interpreter. `ptx` gives a new card what an old one gets."""
    # Importing Pallas takes time that a CPU run need not spend.
    from pallas_kernels.launch import Tuning
    from pallas_kernels.ptx import OLDEST_FOR_TRITON
    from strata_jax.ops.pallas import PallasKernels

    if capability is None:
        return PallasKernels(Tuning(interpret=True, ptx=ptx))
    if ptx or capability < OLDEST_FOR_TRITON:
        cache = None
        with contextlib.suppress(StrataError):  # the user heard of it when JAX started
            cache = cache_folder("ptx")
        return PallasKernels(Tuning(ptx=True, ptx_cache=cache, prepare_thread=jax_settings.pin_thread))
    return PallasKernels()


def capability_of(device: Any) -> int | None:
    """Such as 86, if the device is a card that the Pallas kernels run on."""
    from pallas_kernels.retarget import OLDEST_CARD

    digits = str(getattr(device, "compute_capability", "")).replace(".", "")
    return int(digits) if digits.isdigit() and int(digits) >= OLDEST_CARD else None


def _for_gpu(device: Any, needs: Needs, notes: Notes, *, ptx: bool) -> Kernels:
    capability = capability_of(device)
    if not capability:
        notes.differs(
            f"the GPU kernels need an NVIDIA card of sm_61 or later, so the {device.device_kind} runs on XLA"
        )
        return Kernels()
    with jax.default_device(device):
        return self_check(pallas_kernels(capability, ptx=ptx), needs, notes)


def _suites_of(spec: Spec, kv: str) -> list[Suite]:
    match spec:
        case AttentionSpec():
            return [lambda: mixer_checks.attention_cases(spec, kv), lambda: step_checks.store_cases(spec)]
        case ByHeadSpec():
            return [mixer_checks.by_head_cases]
        case IndexerSpec() | PoolSpec():
            return []  # attention's cases choose blocks too
        case RotationSpec(width=width):
            return [lambda: step_checks.rotation_cases(width)]
        case DeltaSpec():
            return [lambda: mixer_checks.delta_cases(spec), lambda: step_checks.delta_window_cases(spec)]
        case GateSpec():
            return [step_checks.gating_cases]
        case RouterSpec():
            return [step_checks.routing_cases]
        case BalancedRouterSpec():
            return [lambda: step_checks.balanced_routing_cases(spec)]
        case ActivationSpec():
            return [lambda: product_checks.activation_cases(spec)]
        case StreamsSpec():
            return [step_checks.stream_cases]
    raise NotImplementedError(f"{spec} has no start-up check")


def _joined(suites: Iterable[Suite]) -> Iterable[checks.Case]:
    return (case for suite in suites for case in suite())


def suites_for(kernels: "PallasKernels", needs: Needs) -> dict[str, Suite]:
    """By the names that `PallasKernels.failed` knows."""
    suites: dict[str, Suite] = {
        weight.format.name: functools.partial(
            product_checks.linear_cases, weight.format, width=_WIDE, heights=[44], int8=kernels.rounds_to_int8
        )
        for weight in needs.weights
    }
    parts: dict[str, list[Suite]] = {}
    for spec in filter(kernels.supports, needs.specs):
        own = parts.setdefault(spec.operation, [])
        own += [suite for suite in _suites_of(spec, needs.kv) if suite not in own]
    return suites | {name: functools.partial(_joined, own) for name, own in parts.items() if own}


def self_check(kernels: "PallasKernels", needs: Needs, notes: Notes) -> Kernels:
    """Run each Pallas kernel that the model needs against the reference, and turn off those that fail."""
    failed = set()
    for name, cases in sorted(suites_for(kernels, needs).items()):
        if cause := checks.failure(functools.partial(checks.worst_error, kernels, cases())):
            notes.differs(
                f"the Pallas {name} kernel failed its start-up check ({cause}); XLA takes its place"
            )
            failed.add(name)
    return dataclasses.replace(kernels, failed=frozenset(failed))
