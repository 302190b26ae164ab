"""The random cases on which `checks.py` compares a kernel set with the reference."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.quant.formats import FORMATS, Format
from strata_jax.kernels.checks import Case, exact_rows, first_rows, normal, random_weights, scrambled_pages
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.reference import expert
from strata_jax.kernels.reference.attention import CachedRows, KVCache, Sparsity
from strata_jax.kernels.reference.delta import Intake, Logged, Projected, Replay, Steps
from strata_jax.kernels.reference.linear import GLU, Affine, Affines
from strata_jax.kernels.reference.rowwise import Heads, Rope
from strata_jax.kernels.reference.sampling import Draw, SamplerSettings, open_masks
from strata_jax.kernels.rows import PAGE, WINDOW, Rows, Run
from strata_jax.kernels.specs import (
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
    SumSpec,
)

Suite = Callable[[], Iterable[Case]]

_WINDOW_AND_CHUNK = [(WINDOW, 3), (24, 21)]  # their rows, and how many of those are live

dequantize = jax.jit(QuantizedArray.dequantize)


def linear_cases(format: Format, width: int = 512, heights: Sequence[int] = (44, 3)) -> Iterator[Case]:
    """Check a window and a prefill chunk, each through matrices of these heights."""
    rng = np.random.default_rng(format.type_id)
    matrices = [random_weights(rng, format, height, width) for height in heights]
    floats = [np.asarray(dequantize(weight), float) for weight in matrices]
    for size, count in _WINDOW_AND_CHUNK:
        x = exact_rows(rng, size, width)
        yield Case(_dense, (x, first_rows(count, size), matrices), count, [x @ weight.T for weight in floats])


def _dense(kernels: Kernels, x: Any, rows: Rows, matrices: Any) -> Any:
    return kernels.dense(x, matrices, rows)


def _experts(kernels: Kernels, x: Any, ids: Any, rows: Rows, stack: GLU) -> Any:
    return kernels.experts(x, ids, stack, rows)


def expert_cases(format: Format, width: int = 512) -> Iterator[Case]:
    """Hold experts to the bits of their one arithmetic: resident in a window, and fetched in a chunk."""
    rng = np.random.default_rng(format.type_id)
    hidden = max(format.block_size, 160 // format.block_size * format.block_size)
    gate, up = (random_weights(rng, format, 3, hidden, width) for _ in range(2))
    stack = GLU(gate, up, random_weights(rng, format, 3, width, hidden))
    for size, count in _WINDOW_AND_CHUNK:
        x, ids = normal(rng, size, width), np.full((size, 2), -1, np.int32)
        ids[:count] = rng.integers(0, 3, (count, 2))
        ids[1, 0] = -1
        args, want = (x, ids, first_rows(count, size)), expert.experts(x, ids, stack)
        if size > WINDOW:
            yield Case(_experts, args, count, want, fetched=(stack,), is_exact=True)
        else:
            yield Case(_experts, (*args, stack), count, want, is_exact=True)


def activation_cases(spec: ActivationSpec, name: str = "F16") -> Iterator[Case]:
    """Check one network and experts, with scales and biases, and with values on both sides of any limit."""
    rng, format = np.random.default_rng(0), FORMATS[name]
    experts, hidden, width = 3, 40, 64

    def affine(height: int) -> Affine:
        return Affine(rng.uniform(2, 6, experts).astype(np.float32), 2 * normal(rng, experts, height))

    def run(kernels: Kernels, x: Any, ids: Any, rows: Rows, network: GLU, stack: GLU) -> Any:
        return kernels.glu(x, network, rows), kernels.experts(x, ids, stack, rows)

    gate, up = (random_weights(rng, format, experts, hidden, width) for _ in range(2))
    down = random_weights(rng, format, experts, width, hidden)
    stack = GLU(gate, up, down, Affines(affine(hidden), affine(hidden), affine(width)), spec)
    for size, count in _WINDOW_AND_CHUNK:
        ids = np.where(np.arange(size)[:, None] < count, rng.integers(0, experts, (size, 2), np.int32), -1)
        ids[1, 0] = -1
        rows = first_rows(count, size)
        yield Case(run, (normal(rng, size, width), ids, rows, stack.take(1), stack), count)


_LONGEST_WINDOW = 100  # so that it slides within a case's sequence


def attention_cases(spec: AttentionSpec, kv: str, heads: int = 6, pool: int = 8) -> Iterator[Case]:
    """Check dense and sparse attention, in a window of two sequences and in a chunk. Unseen positions hold NaN.

    Only plain attention is ever sparse. The size of the pool changes where the pages lie, and nothing else.
    """
    rng = np.random.default_rng(0)
    block, lengths, first_row = 4, (2, 300), 263
    kv_heads = 1 if spec.latent else 2
    spec = dataclasses.replace(spec, sliding_window=min(spec.sliding_window, _LONGEST_WINDOW))
    oldest = first_row + 1 - spec.sliding_window if spec.sliding_window else 0
    indexer = IndexerSpec(width=16, block=block, budget=70)
    pages = scrambled_pages(np.random.default_rng(pool), lengths, 6, pool)

    def cached(width: int) -> CachedRows:
        empty = CachedRows.zeros((pool, kv_heads, PAGE, width), kv)
        cache = jax.tree.map(lambda x: x + jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else x, empty)
        runs = [Run(0, lengths[0], 0, 0), Run(oldest, lengths[1] - oldest, 0, 1)]
        rows = Rows.of(runs, sum(lengths), pages=pages)
        return cache.write(normal(rng, rows.width, kv_heads, width), rows)

    def index_keys() -> np.ndarray:
        keys = np.full((pool, PAGE // block, indexer.width), np.nan, np.float32)
        for sequence, length in enumerate(lengths):
            page, within = np.divmod(np.arange(length // block), PAGE // block)
            keys[pages[sequence, page], within] = np.round(normal(rng, len(page), indexer.width))
        return keys

    def run(
        sparse: bool, kernels: Kernels, q: Any, cache: KVCache, index: Any, sinks: Any, rows: Rows
    ) -> Any:
        index_q, index_k = index
        chosen = kernels.select_blocks(indexer, index_q, index_k, rows)
        return kernels.attend(spec, q, cache, rows, Sparsity(chosen, block) if sparse else None, sinks)

    cache, width = KVCache(cached(spec.width), cached(spec.value_width)), spec.width + spec.latent
    sinks = 5 + normal(rng, heads) if spec.sinks else None
    window = Rows.of([Run(0, 2, 0, 0), Run(295, 5, 0, 1)], pages=pages)
    chunk = Rows.of([Run(first_row, lengths[1] - first_row, 0, 1)], 40, prefill=True, pages=pages)
    for rows in (window, chunk):
        q = normal(rng, rows.width, heads, width) * np.float32(2 / math.sqrt(width))
        # Small integers: their sums are exact on any hardware, and tie often.
        index = np.round(normal(rng, rows.width, 2, indexer.width)), index_keys()
        args, live = (q, cache, index, sinks, rows), int(rows.on_host.count)
        yield Case(functools.partial(run, False), args, live)
        if spec.may_be_sparse:
            yield Case(functools.partial(run, True), args, live)


def by_head_cases(heads: int = 3) -> Iterator[Case]:
    """Check a window, and a chunk whose rows fill more than one group."""
    rng = np.random.default_rng(0)
    stack = random_weights(rng, FORMATS["Q8_0"], heads, 40, 96)
    for size, count in [(WINDOW, 3), (72, 67)]:
        x = exact_rows(rng, size * heads, 96).reshape(size, heads, -1)
        rows = first_rows(count, size)
        yield Case(lambda kernels, *args: kernels.by_head(*args), (x, stack, rows), count)


def delta_cases(spec: DeltaSpec, key_heads: int = 2, heads: int = 4) -> Iterator[Case]:
    """Check a window that replays a log which has wrapped round, and a prefill chunk."""
    rng, size = np.random.default_rng(0), spec.width

    def steps(*shape: int) -> Steps:
        k = normal(rng, *shape, key_heads, size)
        beta, decay = rng.uniform(0, 1, (2, *shape, heads)).astype(np.float32)
        k /= np.linalg.norm(k, axis=-1, keepdims=True)
        return Steps._make([k, normal(rng, *shape, heads, size), beta, -0.2 * decay])

    def by_row(wrapped: int, fresh: int) -> Any:
        """Lay out values for a run of three rows, and then one of two."""
        return np.array([wrapped, 0, 0, fresh, 0, 0, 0, 0], np.int32)

    replay = Replay(
        sequence=by_row(1, 0),
        folded=by_row(13, 0),
        settled=by_row(15, 1),
        start=by_row(18, 1),
        stop=by_row(21, 3),
        empty=by_row(0, 1),
    )
    memory = normal(rng, 2, heads, size, size)
    args = memory, normal(rng, WINDOW, key_heads, size), steps(2, 16), replay
    yield Case(lambda kernels, *args: kernels.delta_steps(spec, *args), args, 5)
    rows = Rows.of([Run(9, 70, 9, 1)], 80, prefill=True)
    chunk = memory, normal(rng, 80, key_heads, size), steps(80), rows
    yield Case(lambda kernels, *args: kernels.delta_chunks(spec, *args), chunk, 70)


# One sequence at its very start, and one whose rings have wrapped round.
_ROWS = Rows.of([Run(0, 2, 0, 1), Run(21, 4, 20, 0)])
_LIVE = 6


class _Norm(NamedTuple):
    weight: Any
    epsilon: float = 1e-2


def rotation_cases(width: int = 32) -> Iterator[Case]:
    """Check RoPE on normed and plain heads: on a few of their channels, and on all in adjacent pairs."""
    rng = np.random.default_rng(0)

    def run(rope: Rope, kernels: Kernels, q: Any, k: Any, weight: Any, rows: Rows) -> Any:
        parts = Heads(q, _Norm(weight), rows.position, 0.3), Heads(k, None, rows.position - 3)
        return kernels.norm_and_rotate(parts, rope, rows)

    for pairs, adjacent in [(3, False), (width // 2, True)]:
        rope = Rope(tuple(0.7 ** np.arange(pairs)), adjacent, magnitude=1.2)
        args = normal(rng, WINDOW, 3, width), normal(rng, WINDOW, 2, width), normal(rng, width), _ROWS
        yield Case(functools.partial(run, rope), args, _LIVE)


def routing_cases() -> Iterator[Case]:
    """Check routing with ties, and with dead rows, whose experts must be -1."""

    def run(kernels: Kernels, logits: Any, rows: Rows) -> Any:
        experts, weights = kernels.route(RouterSpec(used=5, scale=1.5), logits, rows)
        return experts.reshape(1, -1), weights

    logits = np.round(2 * normal(np.random.default_rng(0), WINDOW, 40))
    yield Case(run, (logits + 0.0, _ROWS), _LIVE)  # the sum turns -0 into 0, so that the two tie


def balanced_routing_cases(spec: BalancedRouterSpec) -> Iterator[Case]:
    """Check routing with negative merits, where an expert of an unused group would win with a merit of zero."""

    def run(kernels: Kernels, logits: Any, bias: Any, rows: Rows) -> Any:
        experts, weights = kernels.route_balanced(spec, logits, bias, rows)
        return experts.reshape(1, -1), weights

    rng, experts = np.random.default_rng(0), spec.groups * (spec.used + 3)
    yield Case(run, (2 * normal(rng, WINDOW, experts), normal(rng, experts) / 4 - 1, _ROWS), _LIVE)


def gating_cases(width: int = 64, name: str = "Q4_0") -> Iterator[Case]:
    rng = np.random.default_rng(0)
    matrix = random_weights(rng, FORMATS[name], 96, 6 * width)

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
    args = normal(rng, WINDOW, 4, 64), 4 + normal(rng, 4, 64), [down, inject], up, _ROWS
    yield Case(lambda kernels, h, weight, *args: kernels.mix_streams(h, _Norm(weight), *args), args, _LIVE)


def kv_write_cases(spec: AttentionSpec) -> Iterator[Case]:
    """Check writes to an int8 cache across the edge of a page. Its other positions must stay as they are."""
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
    yield Case(lambda kernels, *args: kernels.write_kv(spec, *args), args, pool)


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


def sum_cases() -> Iterator[Case]:
    """Check a window's norms, with one weight and with one for each stream, its inner products and its weighted sum."""
    rng, streams, width = np.random.default_rng(0), 3, 200

    def run(kernels: Kernels, a: Any, b: Any, weight: Any, shares: Any, rows: Rows) -> Any:
        normed = [kernels.norm(a, own, 0.1, rows) for own in (weight, weight[0])]
        return normed, kernels.inner(a, b, rows), kernels.weighted_sum(a, shares, rows)

    a, b = normal(rng, 2, WINDOW, streams, width)
    yield Case(
        run, (a, b, normal(rng, streams, width), normal(rng, WINDOW, streams), first_rows(3, WINDOW)), 3
    )


def sampling_cases() -> Iterator[Case]:
    """Check greedy draws, and draws with every setting. Each is of one row, so that no draft need be right."""
    rng, size = np.random.default_rng(0), 1000

    def run(kernels: Kernels, logits: Any, draws: Draw) -> Any:
        if kernels.fuses_sampling:
            drawn = kernels.sample_each(logits, logits, draws)
        else:
            drawn = lax.map(lambda draw: kernels.sample(logits, logits, draw), draws)
        tokens, logprobs = jnp.unstack(drawn, axis=1)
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


def suites_of(spec: Spec, kv: str) -> list[Suite]:
    """Return the suites that check a spec's kernels."""
    match spec:
        case AttentionSpec():
            return [lambda: attention_cases(spec, kv), lambda: kv_write_cases(spec)]
        case ByHeadSpec():
            return [by_head_cases]
        case IndexerSpec() | PoolSpec():
            return []  # attention's cases choose blocks too
        case RopeSpec(width=width):
            return [lambda: rotation_cases(width)]
        case DeltaSpec():
            return [lambda: delta_cases(spec), lambda: delta_window_cases(spec)]
        case GateSpec(width=width):
            return [lambda: gating_cases(width)]
        case RouterSpec():
            return [routing_cases]
        case BalancedRouterSpec():
            return [lambda: balanced_routing_cases(spec)]
        case ActivationSpec():
            return [lambda: activation_cases(spec)]
        case StreamsSpec():
            return [stream_cases]
        case SumSpec():
            return [sum_cases]
        case SamplerSpec():
            return [sampling_cases]
    raise NotImplementedError(f"{spec} has no start-up check")
