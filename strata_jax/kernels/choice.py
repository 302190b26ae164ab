"""Which kernel set a device gets, after checking a GPU's kernels against the reference."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from pallas_kernels import backend
from pallas_kernels.backend import nvrtc
from pallas_kernels.fingerprint import fingerprint
from pallas_kernels.quant.formats import Format
from strata_jax.base import cuda_driver
from strata_jax.base.errors import StrataError
from strata_jax.base.notices import Notices, progress
from strata_jax.kernels import cases, checks
from strata_jax.kernels.cache import ProgramCache, device_key, measured_once, open_cache
from strata_jax.kernels.cases import Suite
from strata_jax.kernels.host_kv_check import host_kv_error
from strata_jax.kernels.interface import Kernels, Needs
from strata_jax.kernels.native import library
from strata_jax.kernels.native.kernels import NativeKernels
from strata_jax.kernels.specs import AttentionSpec

if TYPE_CHECKING:
    from strata_jax.kernels.gpu.kernels import PallasKernels


_WIDE = 2560  # so that the start-up check splits K among several warps, as real matrices do


def _joined(suites: Iterable[Suite]) -> Iterable[checks.Case]:
    return (case for suite in suites for case in suite())


def _products(format: Format, *, experts: bool, is_exact: bool) -> Iterable[checks.Case]:
    yield from cases.linear_cases(format, _WIDE, heights=[44])
    if experts:
        yield from (case._replace(is_exact=is_exact) for case in cases.expert_cases(format, _WIDE))


def suites_for(kernels: "PallasKernels", needs: Needs) -> dict[str, Suite]:
    """Return the start-up checks for a model, by the names that `PallasKernels.failed` knows."""
    in_stacks = {weight.format for weight in needs.weights if len(weight.shape) > 2}
    suites: dict[str, Suite] = {
        weight.format.name: functools.partial(
            _products, weight.format, experts=weight.format in in_stacks, is_exact=kernels.is_compiled
        )
        for weight in needs.weights
    }
    parts: dict[str, dict[str, Suite]] = {}
    for spec in filter(kernels.supports, needs.specs):
        for suite in cases.suites_of(spec, needs.kv):  # several specs may ask for the same
            parts.setdefault(spec.operation, {})[fingerprint(suite)] = suite
    return suites | {name: functools.partial(_joined, list(own.values())) for name, own in parts.items()}


def failures(kernels: "PallasKernels", needs: Needs, device: Any) -> dict[str, str]:
    """Return the suites that fail, each with its cause. One runs once for each kind of card, driver and version."""

    def error(suite: Suite) -> float:
        key = device_key(device, "check", kernels, suite)
        return measured_once(kernels.cache, key, lambda: checks.worst_error(kernels, suite()))

    suites, causes = dict(sorted(suites_for(kernels, needs).items())), {}
    each = [functools.partial(checks.failure, functools.partial(error, suite)) for suite in suites.values()]
    with progress("checking the kernels", len(suites)) as advance:
        for name, cause in zip(suites, checks.side_by_side(each, device), strict=True):
            if cause:
                causes[name] = cause
            advance(1)
    return causes


def _of_attention(needs: Needs) -> Needs:
    specs = [spec for spec in needs.specs if spec.operation == AttentionSpec.operation]
    return dataclasses.replace(needs, weights=[], specs=specs)


def has_gpu_attention(needs: Needs) -> bool:
    """Whether cards that get our kernels leave no part of a model's attention to XLA."""
    with contextlib.suppress(Exception):  # `choose` reports a Pallas that a later JAX has broken
        return is_complete(pallas_kernels(None), _of_attention(needs))
    return False


def _host_kv_failure(kernels: "PallasKernels", needs: Needs, card: Any) -> str | None:
    allocate = functools.partial(cuda_driver.pinned_zeros, card.local_hardware_id)

    def error(spec: AttentionSpec) -> float:
        key = device_key(card, "KV on the host", kernels, spec, needs.kv)
        return measured_once(kernels.cache, key, lambda: host_kv_error(kernels, spec, needs.kv, allocate))

    if causes := failures(kernels, _of_attention(needs), card):
        return next(iter(causes.values()))
    sparse = [spec for spec in needs.specs if isinstance(spec, AttentionSpec) and spec.may_be_sparse]
    with jax.default_device(card):
        return checks.failure(lambda: max(map(error, sparse)))


def host_kv_failure(asked: str, cards: Sequence[Any], needs: Needs) -> str | None:
    """Say why a card fails the start-up check of attention, or that of KV on the host, if any does."""
    for card in cards:
        if cause := _host_kv_failure(pallas_kernels(capability_of(card), ptx=asked == "ptx"), needs, card):
            return cause
    return None


def native_kernels(pool_threads: int, stage_threads: int) -> NativeKernels | None:
    sets = library.available()
    return NativeKernels(sets[-1], pool_threads, stage_threads, library.best_streams()) if sets else None


def cpu_cache() -> ProgramCache | None:
    """Return where the programs of a stage on the CPU are kept."""
    return open_cache()


def choose(asked: str, device: Any, native: NativeKernels | None, needs: Needs, notes: Notices) -> Kernels:
    """Return the kernels for `device`. Whatever falls back to XLA is reported."""
    kernels = Kernels()
    if device.platform != "cpu":
        if gets_gpu_kernels(asked, device, notes):
            return _for_gpu(device, needs, notes, ptx=asked == "ptx")
    elif asked in ("pallas", "ptx"):
        notes.mention("Pallas kernels are interpreted on a CPU, which is slow and meant for tests")
        kernels = pallas_kernels(None, ptx=asked == "ptx")
    elif asked != "xla" and native:
        library.prepare(native.instruction_set)  # which only tracing would do
        kernels = dataclasses.replace(native, cache=cpu_cache())
    elif asked != "xla":
        report = notes.differs if asked == "native" else notes.mention
        report(library.why_unavailable())
    check_needs(kernels, needs, notes)
    return kernels


def check_needs(kernels: Kernels, needs: Needs, notes: Notices) -> None:
    """Refuse what the set cannot run at all, and report what it leaves to XLA."""
    if needs.kv not in kernels.kv_formats:
        raise StrataError(
            f"the {kernels.name} kernels take kv: {', '.join(kernels.kv_formats)}, not {needs.kv}"
        )
    if needs.window > kernels.windows[-1]:
        raise StrataError(
            f"the {kernels.name} kernels take windows of up to {kernels.windows[-1]} rows, not {needs.window}"
        )
    if missing := sorted({weight.format.name for weight in needs.weights if not kernels.handles(weight)}):
        notes.differs(
            f"some {', '.join(missing)} matrices have no {kernels.name} kernel, and run slowly on XLA"
        )
    for spec in needs.specs:
        if not kernels.supports(spec):
            notes.differs(f"{spec} has no {kernels.name} kernel, and runs slowly on XLA")


def is_complete(kernels: Kernels, needs: Needs) -> bool:
    """Whether nothing falls back to XLA, whose rounding depends on shapes."""
    return all(map(kernels.supports, needs.specs)) and all(map(kernels.handles, needs.weights))


def rounds_alike(kernels: Kernels, needs: Needs) -> bool:
    """Whether a row gets the same bits in a window and in a chunk of any width."""
    return kernels.rounds_alike and is_complete(kernels, needs)


def _windows(kernels: Kernels, needs: Needs) -> tuple[int, ...]:
    return kernels.windows if is_complete(kernels, needs) else Kernels.windows


def gpu_windows(needs: Needs) -> tuple[int, ...]:
    """The widths of the windows that give a model equal bits on cards that get our kernels."""
    with contextlib.suppress(Exception):  # `choose` reports a Pallas that a later JAX has broken
        return _windows(pallas_kernels(None), needs)
    return Kernels.windows


def all_get_gpu_kernels(asked: str, devices: Sequence[Any]) -> bool:
    """Whether `choose` is known to give them to all these. A host cannot know if another's card passes its checks."""
    are_cards = devices[0].platform != "cpu" and all(map(capability_of, devices))
    return are_cards and jax.process_count() == 1 and asked != "xla" and nvrtc.is_installed()


def windows_for(asked: str, devices: Sequence[Any], needs: Needs) -> tuple[int, ...]:
    """The widths of the windows that give a model equal bits, with the kernels that `choose` gives these devices."""
    if devices[0].platform != "cpu":
        return gpu_windows(needs) if all_get_gpu_kernels(asked, devices) else Kernels.windows
    # Hosts must agree on them, so there `check_needs` refuses one that lacks the library.
    is_native = asked in ("auto", "native") and (jax.process_count() > 1 or library.available())
    # Every instruction set declares the same.
    native = NativeKernels(library.INSTRUCTION_SETS[0], pool_threads=1, stage_threads=1)
    return _windows(native, needs) if is_native else Kernels.windows


def pallas_kernels(capability: int | None, *, ptx: bool = False) -> "PallasKernels":
    """Make the set for a card, or with None for the interpreter. `ptx` gives a new card what an old one gets."""
    # Only here, so that a CPU run neither waits for Pallas nor depends on it.
    from pallas_kernels.backend.card import Card
    from pallas_kernels.launch import Tuning, interpreter
    from strata_jax.kernels.gpu.kernels import PallasKernels

    if capability is None:
        return PallasKernels(Tuning.of(interpreter, tensor_cores=not ptx))
    tensor_cores, cache = not ptx and capability >= backend.OLDEST_WITH_TENSOR_CORES, open_cache()
    return PallasKernels(Tuning.of(Card(cache), tensor_cores=tensor_cores), cache=cache)


def capability_of(device: Any) -> int | None:
    """Return a compute capability such as 86, or None if the Pallas kernels do not run on the device."""
    digits = str(getattr(device, "compute_capability", "")).replace(".", "")
    return int(digits) if digits.isdigit() and int(digits) >= backend.OLDEST_CARD else None


def tested_jax(device: Any) -> str | None:
    """Say how to install a JAX that the back end works with, if this one is later than any that it was tested with."""
    if jax.__version_info__ <= backend.NEWEST_JAX:
        return None
    is_cuda_12 = "cuda 12" in device.client.platform_version
    extra, version = (
        ("cuda12", backend.NEWEST_JAX_FOR_CUDA_12) if is_cuda_12 else ("cuda13", backend.NEWEST_JAX)
    )
    return f"pip install 'jax[{extra}]=={'.'.join(map(str, version))}'"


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
    except nvrtc.NotInstalled as missing:
        notes.differs(f"the card runs on XLA, slowly, since {missing}")
        return False
    return True


def _for_gpu(device: Any, needs: Needs, notes: Notices, *, ptx: bool) -> Kernels:
    """Return a card's kernels, with XLA in place of those that fail their start-up check."""

    def blame_jax(cause: str) -> None:
        notes.differs(
            f"GPU kernels fail with jax {jax.__version__} ({cause}), so XLA's slow ones take their place; "
            f"{tested_jax(device)}"
        )

    try:
        kernels = pallas_kernels(capability_of(device), ptx=ptx)
    except Exception as error:  # importing what a later JAX has changed can raise anything
        if not tested_jax(device):
            raise
        blame_jax(checks.cause_of(error))
        return Kernels()
    check_needs(kernels, needs, notes)
    causes = failures(kernels, needs, device)
    if causes and tested_jax(device):
        blame_jax(next(iter(causes.values())))
    else:
        for name, cause in causes.items():
            notes.differs(
                f"the Pallas {name} kernel failed its start-up check ({cause}); XLA takes its place"
            )
    return dataclasses.replace(kernels, failed=frozenset(causes))
