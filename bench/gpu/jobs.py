"""Timed work for a GPU. Each job runs on many copies of its data, so that no cache holds it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bench import measure
from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels.checks import random_weights
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.reference.attention import CachedRows, KVCache
from strata_jax.kernels.reference.delta import Replay, Steps
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.rows import PAGE, WINDOW, Rows, Run
from strata_jax.kernels.specs import AttentionSpec, DeltaSpec
from strata_jax.planning.footprint import nbytes

_TYPES = (
    "IQ3_XXS", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_S", "IQ4_NL", "IQ4_XS", "Q2_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0",
)  # fmt: skip


class Sizes(NamedTuple):
    """The sizes of the jobs. The defaults are Flash-Next's."""

    width: int = 2560
    hidden: int = 640  # of an expert
    used: int = 10
    context: int = 8192
    heads: int = 48  # of the delta net
    head: int = 128
    chunk: int = 512
    copies: int = 16
    types: tuple[str, ...] = _TYPES  # of experts
    dense_types: tuple[str, ...] = ("Q4_K", "Q6_K", "IQ4_XS", "BF16")
    threads: tuple[int, ...] = (24576, 49152, 98304, 196608)  # values of `Tuning` to try
    matmul_rows: tuple[int, ...] = (32, 64, 128)


TOY = Sizes(
    width=256,
    hidden=32,
    used=2,
    context=64,
    heads=2,
    head=16,
    chunk=16,
    copies=1,
    types=("Q8_0",),
    dense_types=("BF16",),
    threads=(1024,),
    matmul_rows=(16,),
)


class Job(NamedTuple):
    step: Callable[..., Any]  # (kernels, data, x) to (data, y); the data is donated
    data: Any
    x: Any
    copies: int
    bytes: int  # read or written in one step
    weights: int = 0


class _Round(NamedTuple):
    copies: list[Any]
    x: Any
    outputs: list[Any]  # all of them, or XLA would leave out the steps


def rate(job: Job, kernels: Kernels) -> float:
    """The job's GB/s, at the best of five runs."""
    step = jax.jit(functools.partial(job.step, kernels))  # traced once for all the copies
    rounds = 2 * job.copies  # in a loop, since a call from Python takes longer than a fast card's kernels

    def one_round(_: int, before: _Round) -> _Round:
        x, copies, outputs = before.x, [], []
        for data in before.copies:
            x, (data, y) = lax.optimization_barrier((x, step(data, x)))  # in turn, as in a model
            copies.append(data)
            outputs.append(y)
        return _Round(copies, x, outputs)

    @functools.partial(jax.jit, donate_argnums=0, compiler_options=kernels.compiler_options)
    def run(copies: list[Any], x: Any) -> _Round:
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, copies[0], x)[1])
        return lax.fori_loop(0, rounds, one_round, _Round(copies, x, [blank] * job.copies))

    data = kernels.arrange(job.data)
    copies = [jax.tree.map(jnp.array, data) for _ in range(job.copies)]
    x = jax.device_put(job.x)

    def several() -> None:
        nonlocal copies
        copies = jax.block_until_ready(run(copies, x)).copies

    several()
    return rounds * job.copies * job.bytes / min(measure.seconds(several) for _ in range(5)) / 1e9


def _job(sizes: Sizes, apply: Callable[..., Any], data: Any, *x: Any, weights: int = 0) -> Job:
    """A job that only reads its data."""

    def step(kernels: Kernels, data: Any, x: Any) -> tuple[Any, Any]:
        return data, apply(kernels, data, *x)

    return Job(step, data, x, sizes.copies, nbytes(data), weights)


def _ones(*shape: int) -> np.ndarray:
    return np.ones(shape, np.float32)


def _rows(count: int) -> Rows:
    return Rows.of([Run(0, count, 0)], max(count, WINDOW), prefill=count > WINDOW)


def _weights(name: str, *shape: int) -> QuantizedArray:
    return random_weights(np.random.default_rng(0), FORMATS[name], *shape)


def read_memory(sizes: Sizes) -> Job:
    return _job(sizes, lambda _, data, x: data.sum(), _ones(sizes.context, sizes.width), 0)


def dense_bf16(sizes: Sizes) -> Job:
    """XLA's own product with as many weights as one row's experts."""
    matrix = np.ones((3 * sizes.used * sizes.hidden, sizes.width), jnp.bfloat16)
    return _job(sizes, lambda _, matrix, x: matrix @ x, matrix, matrix[0], weights=matrix.size)


def experts(sizes: Sizes, name: str, rows: int = 1) -> Job:
    """A layer's experts. As in the real files, `down` is IQ4_NL where its rows are too short for the type."""
    down = "IQ4_NL" if sizes.hidden % FORMATS[name].block_size else name
    gate = _weights(name, sizes.used, sizes.hidden, sizes.width)
    stack = GLU(gate, gate, _weights(down, sizes.used, sizes.width, sizes.hidden))
    ids = np.full((max(rows, WINDOW), sizes.used), -1, np.int32)
    ids[:rows] = range(sizes.used)
    weights = 3 * math.prod(gate.shape)

    def apply(kernels: Kernels, stack: GLU, x: Any, ids: Any, rows: Rows) -> Any:
        return kernels.experts(x, ids, stack, rows)

    return _job(sizes, apply, stack, _ones(len(ids), sizes.width), ids, _rows(rows), weights=weights)


def dense(sizes: Sizes, name: str, rows: int = 1) -> Job:
    def apply(kernels: Kernels, matrix: QuantizedArray, x: Any, rows: Rows) -> Any:
        return kernels.dense(x, [matrix], rows)

    matrix = _weights(name, 4 * sizes.width, sizes.width)
    return _job(
        sizes,
        apply,
        matrix,
        _ones(max(rows, WINDOW), sizes.width),
        _rows(rows),
        weights=math.prod(matrix.shape),
    )


def _attention(sizes: Sizes) -> Job:
    kv_heads, width = 2, 2 * sizes.head
    heads = kv_heads * math.ceil(sizes.heads // 2 / kv_heads)
    pages = np.random.default_rng(0).permutation(math.ceil(sizes.context / PAGE))
    cached = CachedRows.zeros((len(pages), kv_heads, PAGE, width), "int8")

    def apply(kernels: Kernels, cache: KVCache, q: Any, rows: Rows) -> Any:
        return kernels.attend(AttentionSpec(width=width), q, cache, rows, None)

    rows = Rows.of([Run(sizes.context - 1, 1, 0)], pages=pages[None])
    return _job(sizes, apply, KVCache(cached, cached), _ones(WINDOW, heads, width), rows)


def _delta(sizes: Sizes) -> Job:
    """A delta-net window that folds in one step and answers another, so the memory is read and written once."""
    heads, head = sizes.heads, sizes.head
    memory, gates = _ones(1, heads, head, head), _ones(1, WINDOW, heads)
    vectors = _ones(1, WINDOW, heads, head)
    log = Steps._make([vectors / head, vectors, gates, -gates])
    run = {"sequence": 0, "folded": 0, "settled": 1, "start": 1, "stop": 2, "empty": 0}
    replay = Replay(**{field: jnp.array([value], jnp.int32) for field, value in run.items()})
    return Job(
        step=lambda kernels, memory, x: kernels.delta_steps(DeltaSpec(width=head), memory, *x),
        data=memory,
        x=(_ones(WINDOW, heads, head), log, replay),
        copies=2 * sizes.copies,
        bytes=2 * memory.nbytes,
    )


def makers(sizes: Sizes) -> dict[str, Callable[[], Job]]:
    """Every job by its name. Each is made when it is due, since its data is large."""
    return {
        **{f"experts, {name}": functools.partial(experts, sizes, name) for name in sizes.types},
        **{
            f"dense, {name}, {rows} of {WINDOW} rows": functools.partial(dense, sizes, name, rows)
            for name in sizes.dense_types
            for rows in (1, 4)
        },
        f"attention, {sizes.context} int8 positions": functools.partial(_attention, sizes),
        "delta-net step": functools.partial(_delta, sizes),
    }
