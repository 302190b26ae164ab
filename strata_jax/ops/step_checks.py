"""Random cases for the fused steps of a window."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.formats import FORMATS
from strata_jax.ops.checks import Case
from strata_jax.ops.delta import Steps
from strata_jax.ops.delta_window import Intake, Logged, Projected
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.kv_cache import CachedRows, KVCache
from strata_jax.ops.random_operands import normal, random_weights, scrambled_pages
from strata_jax.ops.rows import PAGE, WINDOW, Rows, Run
from strata_jax.ops.rowwise import Heads, Rope
from strata_jax.ops.sampling import Draw, SamplerSettings, open_masks
from strata_jax.ops.specs import AttentionSpec, BalancedRouterSpec, DeltaSpec, GateSpec, RouterSpec

# One sequence at its very start, and one whose rings have wrapped round.
_ROWS = Rows.of([Run(0, 2, 0, 1), Run(21, 4, 20, 0)])
_LIVE = 6


class _Norm(NamedTuple):
    weight: Any
    epsilon: float = 1e-2


def rotation_cases(width: int = 32) -> Iterator[Case]:
    """Normed and plain heads; a few of their channels turned, and all of them in adjacent pairs."""
    rng = np.random.default_rng(0)

    def run(rotation: Rope, kernels: Kernels, q: Any, k: Any, weight: Any, rows: Rows) -> Any:
        parts = Heads(q, _Norm(weight), rows.position, 0.3), Heads(k, None, rows.position - 3)
        return kernels.norm_and_rotate(parts, rotation, rows)

    for pairs, adjacent in [(3, False), (width // 2, True)]:
        rotation = Rope(tuple(0.7 ** np.arange(pairs)), adjacent, magnitude=1.2)
        args = normal(rng, WINDOW, 3, width), normal(rng, WINDOW, 2, width), normal(rng, width), _ROWS
        yield Case(functools.partial(run, rotation), args, _LIVE)


def routing_cases() -> Iterator[Case]:
    """With ties, and with dead rows, whose experts must be -1."""

    def run(kernels: Kernels, logits: Any, rows: Rows) -> Any:
        experts, weights = kernels.route(RouterSpec(used=5, scale=1.5), logits, rows)
        return experts.reshape(1, -1), weights

    logits = np.round(2 * normal(np.random.default_rng(0), WINDOW, 40))
    yield Case(run, (logits + 0.0, _ROWS), _LIVE)  # the sum turns -0 into 0, so that the two tie


def balanced_routing_cases(spec: BalancedRouterSpec) -> Iterator[Case]:
    """Many merits are negative, so an expert of an unused group would win with a merit of zero."""

    def run(kernels: Kernels, logits: Any, bias: Any, rows: Rows) -> Any:
        experts, weights = kernels.route_balanced(spec, logits, bias, rows)
        return experts.reshape(1, -1), weights

    rng, experts = np.random.default_rng(0), spec.groups * (spec.used + 3)
    yield Case(run, (2 * normal(rng, WINDOW, experts), normal(rng, experts) / 4 - 1, _ROWS), _LIVE)


def gating_cases(width: int = 64) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    matrix = random_weights(rng, FORMATS["Q4_0"], 96, 6 * width)

    def run(kernels: Kernels, x: Any, gate: Any, matrix: Any, weight: Any, rows: Rows) -> Any:
        norm = None if weight is None else _Norm(weight)
        spec = GateSpec(width=width, silu=norm is not None)
        return kernels.gated_dense(spec, x, gate, matrix, rows, norm=norm)

    def even(*shape: int) -> np.ndarray:  # no outliers, which would make the int8 steps coarse
        return rng.uniform(0.7, 1.3, shape).astype(np.float32)

    for weight in (even(width), None):
        x = 3 * even(WINDOW, 6, width) * np.sign(normal(rng, WINDOW, 6, width))
        yield Case(run, (x, even(WINDOW, 6, width), matrix, weight, _ROWS), _LIVE)


def stream_cases(name: str = "BF16") -> Iterator[Case]:
    rng, format = np.random.default_rng(0), FORMATS[name]
    down, inject, up = (random_weights(rng, format, *shape) for shape in [(32, 256), (4, 256), (256, 32)])
    args = 4 * normal(rng, WINDOW, 4, 64), [down, inject], up, _ROWS
    yield Case(lambda kernels, *args: kernels.mix_streams(*args), args, _LIVE)


def store_cases(spec: AttentionSpec) -> Iterator[Case]:
    """Into an int8 cache and across the edge of a page. Its other positions must stay as they are."""
    rng, pool = np.random.default_rng(0), 4
    pages = scrambled_pages(rng, [PAGE + 2, 2], 3, pool)
    keys, values = (
        CachedRows.zeros((pool, 3, PAGE, width), "int8") for width in (spec.width, spec.value_width)
    )
    everywhere = Rows.of([Run(0, pool * PAGE, 0)], pool * PAGE, pages=np.arange(pool)[None])
    keys = keys.write(jnp.asarray(normal(rng, pool * PAGE, 3, spec.width)), everywhere)
    rows = Rows.of([Run(0, 2, 0, 1), Run(PAGE - 2, 4, 0, 0)], pages=pages)
    args = (
        KVCache(keys, values),
        normal(rng, WINDOW, 3, spec.width),
        normal(rng, WINDOW, 3, spec.value_width),
        rows,
    )
    yield Case(lambda kernels, *args: kernels.enter(spec, *args), args, pool)


def delta_window_cases(spec: DeltaSpec, key_heads: int = 2, heads: int = 4) -> Iterator[Case]:
    size = spec.width
    rng, channels = np.random.default_rng(0), (2 * key_heads + heads) * size
    beta, decay = rng.uniform(0, 1, (2, 2, 16, heads)).astype(np.float32)
    k, v = normal(rng, 2, 16, key_heads, size) / size**0.5, normal(rng, 2, 16, heads, size)
    log = Steps._make([k, v, beta, -decay])
    memory, inputs = normal(rng, 2, heads, size, size), normal(rng, 2, 19, channels)
    state = Logged._make([memory, np.array([18, 5], np.int32), log, inputs])
    x = Projected._make([normal(rng, WINDOW, channels), *normal(rng, 2, WINDOW, heads)])
    intake = Intake(
        normal(rng, 4, channels), -np.abs(normal(rng, heads)), normal(rng, heads), key_heads, 1e-2
    )
    yield Case(lambda kernels, *args: kernels.delta_window(spec, *args), (x, intake, state, _ROWS), _LIVE)


def sampling_cases() -> Iterator[Case]:
    """Greedy, and with every setting. Each draw is of one row, so that the choices need no right drafts."""
    rng, size = np.random.default_rng(0), 1000

    def run(kernels: Kernels, logits: Any, draws: Draw) -> Any:
        tokens, logprobs = jnp.unstack(
            lax.map(lambda draw: kernels.sample(logits, logits, draw), draws), axis=1
        )
        return [jnp.cos(tokens), logprobs]  # so that a neighbouring token is no small error

    seen = rng.integers(0, 4, size, np.int32)
    allowed = rng.integers(-(2**31), 2**31, open_masks(size).shape, np.int32)
    draws = [
        Draw.of(settings, seen, allowed, seed=row << 31, first=row, start=9, window=[3], is_masked=row > 3)
        for row, settings in enumerate(
            2 * [SamplerSettings(), SamplerSettings(1.5), SamplerSettings(3, 40, 0.8, 0.01, 1.3, 0.5, 0.2)]
        )
    ]
    yield Case(run, (3 * normal(rng, WINDOW, size), jax.tree.map(lambda *x: np.stack(x), *draws)), len(draws))
