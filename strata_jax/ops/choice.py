"""Which kernels a device gets."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax

from pallas_kernels import backend
from pallas_kernels.backend import nvrtc
from strata_jax.base.card_cache import open_cache
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import Notices
from strata_jax.cpu import library
from strata_jax.ops import checks, self_check
from strata_jax.ops.kernels import Kernels, Needs
from strata_jax.ops.native import NativeKernels

if TYPE_CHECKING:
    from strata_jax.ops.pallas import PallasKernels


def native_kernels(pool_threads: int, stage_threads: int) -> NativeKernels | None:
    sets = library.available()
    return NativeKernels(sets[-1], pool_threads, stage_threads, library.best_streams()) if sets else None


def choose(asked: str, device: Any, native: NativeKernels | None, needs: Needs, notes: Notices) -> Kernels:
    """The kernels for `device`. Whatever falls back to XLA is reported."""
    kernels: Kernels
    if device.platform != "cpu":
        if not gets_gpu_kernels(asked, device, notes):
            return Kernels()
        return _for_gpu(device, needs, notes, ptx=asked == "ptx")
    if asked == "xla":
        return Kernels()
    if asked in ("pallas", "ptx"):
        notes.mention("Pallas kernels are interpreted on a CPU, which is slow and meant for tests")
        kernels = pallas_kernels(None, ptx=asked == "ptx")
    elif native is None:
        report = notes.differs if asked == "native" else notes.mention
        report(library.NOT_BUILT)
        return Kernels()
    else:
        kernels = native
    _report_gaps(kernels, needs, notes)
    return kernels


def _report_gaps(kernels: Kernels, needs: Needs, notes: Notices) -> None:
    if missing := sorted({weight.format.name for weight in needs.weights if not kernels.handles(weight)}):
        notes.differs(
            f"some {', '.join(missing)} matrices have no {kernels.name} kernel, and run slowly on XLA"
        )
    for spec in needs.specs:
        if not kernels.supports(spec):
            notes.differs(f"{spec} has no {kernels.name} kernel, and runs slowly on XLA")


def all_native(kernels: Kernels, needs: Needs) -> bool:
    """Whether these are the native kernels, and nothing that the model needs falls back to XLA."""
    complete = all(map(kernels.supports, needs.specs)) and all(map(kernels.handles, needs.weights))
    return isinstance(kernels, NativeKernels) and complete


def pallas_kernels(capability: int | None, *, ptx: bool = False) -> "PallasKernels":
    """For a card, or with None for the interpreter. `ptx` gives a new card what an old one gets."""
    # Only here, so that a CPU run neither waits for Pallas nor depends on it.
    from pallas_kernels.backend.card import Card
    from pallas_kernels.launch import Tuning, interpreter
    from strata_jax.ops.pallas import PallasKernels

    if capability is None:
        return PallasKernels(Tuning.of(interpreter, tensor_cores=not ptx))
    tensor_cores, cache = not ptx and capability >= backend.OLDEST_WITH_TENSOR_CORES, open_cache()
    return PallasKernels(Tuning.of(Card(cache), tensor_cores=tensor_cores), cache=cache)


def capability_of(device: Any) -> int | None:
    """Such as 86, if the device is a card that the Pallas kernels run on."""
    digits = str(getattr(device, "compute_capability", "")).replace(".", "")
    return int(digits) if digits.isdigit() and int(digits) >= backend.OLDEST_CARD else None


def tested_jax(device: Any) -> str | None:
    """How to install a JAX that the back end works with, if this one is later than any that it was tested with."""
    if jax.__version_info__ <= backend.NEWEST_JAX:
        return None
    is_cuda_12 = "cuda 12" in device.client.platform_version
    extra, version = (
        ("cuda12", backend.NEWEST_JAX_FOR_CUDA_12) if is_cuda_12 else ("cuda13", backend.NEWEST_JAX)
    )
    return f"pip install 'jax[{extra}]=={'.'.join(map(str, version))}'"


def _blame_jax(device: Any, cause: str, notes: Notices) -> None:
    notes.differs(
        f"GPU kernels fail with jax {jax.__version__} ({cause}), so XLA's slow ones take their place; "
        f"{tested_jax(device)}"
    )


def wants_gpu_kernels(asked: str) -> bool:
    """Whether a card is to get our kernels, and not XLA's. The CPU's are refused."""
    if asked == "native":
        raise StrataError("kernels: native runs on the CPU; set platform: cpu, or kernels: auto")
    return asked != "xla"


def takes_gpu_kernels(card: Any, notes: Notices) -> bool:
    """Whether they run on a card of this kind. If not, that is reported."""
    if not (capability := capability_of(card)):
        notes.differs(
            f"the GPU kernels need an NVIDIA card of sm_61 or later, so the {card.device_kind} runs on XLA"
        )
    return bool(capability)


def gets_gpu_kernels(asked: str, card: Any, notes: Notices) -> bool:
    """Whether one of this machine's cards gets them, as far as can be told before they are compiled."""
    if not (wants_gpu_kernels(asked) and takes_gpu_kernels(card, notes)):
        return False
    try:
        nvrtc.version()
    except nvrtc.Missing as missing:
        notes.differs(f"the card runs on XLA, slowly, since {missing}")
        return False
    return True


def _for_gpu(device: Any, needs: Needs, notes: Notices, *, ptx: bool) -> Kernels:
    try:
        kernels = pallas_kernels(capability_of(device), ptx=ptx)
    except Exception as error:  # importing what a later JAX has changed can raise anything
        if not tested_jax(device):
            raise
        _blame_jax(device, checks.cause_of(error), notes)
        return Kernels()
    _report_gaps(kernels, needs, notes)
    return _checked(kernels, device, needs, notes)


def _checked(kernels: "PallasKernels", device: Any, needs: Needs, notes: Notices) -> Kernels:
    """Without those that fail their start-up check."""
    causes = self_check.failures(kernels, needs, device)
    if causes and tested_jax(device):
        _blame_jax(device, next(iter(causes.values())), notes)
    else:
        for name, cause in causes.items():
            notes.differs(
                f"the Pallas {name} kernel failed its start-up check ({cause}); XLA takes its place"
            )
    return dataclasses.replace(kernels, failed=frozenset(causes))
