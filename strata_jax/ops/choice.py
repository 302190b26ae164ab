"""Which kernels a device gets."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from pallas_kernels.formats import Format
from strata_jax._errors import StrataError
from strata_jax._report import Notes
from strata_jax.cpu import library
from strata_jax.ops import checks
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.native import NativeKernels
from strata_jax.ops.quantized import QuantizedArray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Needs:
    """What a model asks of its kernels."""

    weights: Sequence[QuantizedArray]
    kv: str
    head_width: int | None
    delta_width: int | None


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
        kernels = _for_gpu(device, needs, notes)
    elif asked == "pallas":
        notes.mention("Pallas kernels are interpreted on a CPU, which is slow and meant for tests")
        kernels = _pallas(interpret=True)
    elif native is None:
        (notes.differs if asked == "native" else notes.mention)(library.NOT_BUILT)
        return Kernels()
    else:
        kernels = native
    if missing := sorted({weight.format.name for weight in needs.weights if not kernels.handles(weight)}):
        notes.differs(
            f"some {', '.join(missing)} matrices have no {kernels.name} kernel, and run slowly on XLA"
        )
    return kernels


def _pallas(*, interpret: bool) -> Kernels:
    # Importing Pallas takes time that a CPU run need not spend.
    from pallas_kernels.launch import Tuning
    from strata_jax.ops.pallas import PallasKernels

    return PallasKernels(Tuning(interpret=interpret))


def supports_pallas(device: Any) -> bool:
    from pallas_kernels.launch import MIN_COMPUTE_CAPABILITY

    capability = str(getattr(device, "compute_capability", "")).replace(".", "")
    return capability.isdigit() and int(capability) >= MIN_COMPUTE_CAPABILITY


def _for_gpu(device: Any, needs: Needs, notes: Notes) -> Kernels:
    if not supports_pallas(device):
        notes.differs(
            f"Pallas needs an NVIDIA card of sm_80 or later, so the {device.device_kind} runs on XLA"
        )
        return Kernels()
    with jax.default_device(device):
        return self_check(_pallas(interpret=False), needs, notes)


def self_check(kernels: Any, needs: Needs, notes: Notes) -> Kernels:
    """Run each Pallas kernel that the model needs against the reference, and turn off those that fail."""
    formats: set[Format] = {weight.format for weight in needs.weights}
    suites: dict[str, Callable[[], Iterator[checks.Case]]] = {
        format.name: functools.partial(checks.linear_cases, format) for format in formats
    }
    if needs.head_width:
        suites["attention"] = functools.partial(checks.attention_cases, needs.kv, width=needs.head_width)
    if needs.delta_width:
        suites["delta net"] = functools.partial(checks.delta_cases, size=needs.delta_width)
    failed = set()
    for name, cases in sorted(suites.items()):
        if cause := checks.failure(functools.partial(checks.worst_error, kernels, cases())):
            notes.differs(
                f"the Pallas {name} kernel failed its start-up check ({cause}); XLA takes its place"
            )
            failed.add(name)
    return dataclasses.replace(kernels, failed=frozenset(failed))
