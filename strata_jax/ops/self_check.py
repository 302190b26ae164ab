"""The start-up check: each Pallas kernel that a model needs, on the card, against the reference."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from pallas_kernels.backend import nvrtc
from pallas_kernels.fingerprint import fingerprint
from strata_jax.base.card_cache import card_key, measured_once
from strata_jax.base.notes import progress
from strata_jax.ops import checks, mixer_checks, product_checks, step_checks
from strata_jax.ops.kernels import Needs
from strata_jax.ops.specs import (
    ActivationSpec,
    AttentionSpec,
    BalancedRouterSpec,
    ByHeadSpec,
    DeltaSpec,
    GateSpec,
    IndexerSpec,
    PoolSpec,
    RopeSpec,
    RouterSpec,
    SamplerSpec,
    Spec,
    StreamsSpec,
)

if TYPE_CHECKING:
    from strata_jax.ops.pallas import PallasKernels


Suite = Callable[[], Iterable[checks.Case]]

_WIDE = 2560  # so that the start-up check splits K among several warps, as real matrices do


def _suites_of(spec: Spec, kv: str) -> list[Suite]:
    match spec:
        case AttentionSpec():
            return [lambda: mixer_checks.attention_cases(spec, kv), lambda: step_checks.store_cases(spec)]
        case ByHeadSpec():
            return [mixer_checks.by_head_cases]
        case IndexerSpec() | PoolSpec():
            return []  # attention's cases choose blocks too
        case RopeSpec(width=width):
            return [lambda: step_checks.rotation_cases(width)]
        case DeltaSpec():
            return [lambda: mixer_checks.delta_cases(spec), lambda: step_checks.delta_window_cases(spec)]
        case GateSpec(width=width):
            return [lambda: step_checks.gating_cases(width)]
        case RouterSpec():
            return [step_checks.routing_cases]
        case BalancedRouterSpec():
            return [lambda: step_checks.balanced_routing_cases(spec)]
        case ActivationSpec():
            return [lambda: product_checks.activation_cases(spec)]
        case StreamsSpec():
            return [step_checks.stream_cases]
        case SamplerSpec():
            return [step_checks.sampling_cases]
    raise NotImplementedError(f"{spec} has no start-up check")


def _joined(suites: Iterable[Suite]) -> Iterable[checks.Case]:
    return (case for suite in suites for case in suite())


def suites_for(kernels: "PallasKernels", needs: Needs) -> dict[str, Suite]:
    """By the names that `PallasKernels.failed` knows."""
    products = functools.partial(
        product_checks.linear_cases, width=_WIDE, heights=[44], int8=kernels.rounds_to_int8
    )
    in_stacks = {weight.format for weight in needs.weights if len(weight.shape) > 2}
    suites: dict[str, Suite] = {
        weight.format.name: functools.partial(products, weight.format, experts=weight.format in in_stacks)
        for weight in needs.weights
    }
    parts: dict[str, dict[str, Suite]] = {}
    for spec in filter(kernels.supports, needs.specs):
        for suite in _suites_of(spec, needs.kv):  # several specs may ask for the same
            parts.setdefault(spec.operation, {})[fingerprint(suite)] = suite
    return suites | {name: functools.partial(_joined, list(own.values())) for name, own in parts.items()}


def failures(kernels: "PallasKernels", needs: Needs, device: Any) -> dict[str, str]:
    """The suites that fail, each with its cause. One runs once for each kind of card, driver and version."""

    def error(suite: Suite) -> float:
        key = card_key(device, "check", kernels, suite, nvrtc.version())
        return measured_once(kernels.cache, key, lambda: checks.worst_error(kernels, suite()))

    suites, causes = dict(sorted(suites_for(kernels, needs).items())), {}
    each = [functools.partial(checks.failure, functools.partial(error, suite)) for suite in suites.values()]
    with progress("checking the kernels", len(suites)) as advance:
        for name, cause in zip(suites, checks.side_by_side(each, device), strict=True):
            if cause:
                causes[name] = cause
            advance(1)
    return causes
