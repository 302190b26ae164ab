"""Random cases that hold a kernel set to the reference: at start-up on a GPU, and in the tests."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats import Format
from strata_jax.ops.attention import Sparsity
from strata_jax.ops.delta import Replay, Steps
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.kv_cache import CachedRows, KVCache
from strata_jax.ops.linear import GLU
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import PAGE, Rows, Run
from strata_jax.ops.specs import (
    AttentionSpec,
    DeltaSpec,
    IndexerSpec,
)

# Byte offsets of a block's F16 scales, where they are not just its first two bytes.
_SCALES = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}
# Roughly the size of a weight whose block has a scale of one.
_SPREAD = {
    "Q2_0": 1, "Q4_0": 5, "Q4_1": 9, "Q5_0": 9, "Q5_1": 18, "Q8_0": 74, "Q2_K": 15, "Q3_K": 43, "Q4_K": 300,
    "Q5_K": 650, "Q6_K": 1400, "IQ1_S": 7, "IQ2_XXS": 50, "IQ2_XS": 50, "IQ2_S": 55, "IQ3_XXS": 150,
    "IQ3_S": 150, "IQ4_NL": 70, "IQ4_XS": 1300,
}  # fmt: skip

_TOLERANCE = (
    1e-2  # F16, TF32 and int8 products are good to a few thousandths; a miscompiled kernel is off by about 1
)


class Case(NamedTuple):
    function: Callable[..., Any]  # of the kernels and `args`
    args: tuple[Any, ...]
    live: int  # rows
    want: Any = None  # None: what the XLA reference gives
    fetched: tuple[Any, ...] = ()  # further arguments, whose matrices stay in GGUF order

    def _live(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[: self.live], tree)

    def operands(self, kernels: Kernels) -> tuple[Any, ...]:
        return *kernels.arrange(self.args), *self.fetched

    def run(self, kernels: Kernels) -> Any:
        return self._live(jax.jit(self.function, static_argnums=0)(kernels, *self.operands(kernels)))

    def error(self, kernels: Kernels) -> float:
        return relative_error(
            self.run(kernels), self.run(Kernels()) if self.want is None else self._live(self.want)
        )


def random_weights(rng: np.random.Generator, format: Format, *shape: int) -> QuantizedArray:
    """Valid blocks with every code equally likely, scaled so that products stay of order one."""
    size = 1 / math.sqrt(shape[-1])
    if format.name in ("F32", "F16", "BF16"):
        dtype = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}[format.name]
        return QuantizedArray(rng.normal(0, size, shape).astype(dtype).view(format.word), format)
    blocks = rng.integers(0, 256, (math.prod(shape) // format.block_size, format.block_bytes), np.uint8)
    if format.name in _SPREAD:
        for i, at in enumerate(_SCALES.get(format.name, (0,))):
            scales = rng.uniform(0.5, 1.5, len(blocks)) * rng.choice([-1, 1], len(blocks)) * (i + 1)
            blocks[:, at : at + 2] = (
                (scales * size / _SPREAD[format.name]).astype(np.float16)[:, None].view(np.uint8)
            )
    elif format.name == "IQ1_M":  # its scale is spread over the top nibbles of four words
        blocks[:, 55] = blocks[:, 55] & 15 | 0x20
    elif format.name == "MXFP4":
        blocks[:, 0] = 120 + blocks[:, 0] % 3
    else:  # E4M3 bytes: small, and never NaN
        blocks[:, :4] &= 0x9F if format.is_float else 0x0F
    return QuantizedArray(blocks.reshape(*shape[:-1], -1).view(format.word), format)


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def exact_rows(rng: np.random.Generator, rows: int, width: int) -> np.ndarray:
    """Rows that lose nothing as int8 with a scale for each 32. Those scales differ."""
    codes = np.round(40 * normal(rng, rows, width // 32, 32)).clip(-127, 127)
    codes[..., 0] = 127
    return (
        (codes * 2.0 ** rng.integers(-6, -4, (rows, width // 32, 1))).reshape(rows, width).astype(np.float32)
    )


def _random_experts(rng: np.random.Generator, format: Format, width: int) -> GLU:
    hidden = max(format.block_size, 160 // format.block_size * format.block_size)
    return GLU(
        *(random_weights(rng, format, 3, *shape) for shape in [(hidden, width)] * 2 + [(width, hidden)])
    )


def _as_int8(x: np.ndarray) -> np.ndarray:
    runs = x.reshape(*x.shape[:-1], -1, 32)
    step = np.abs(runs).max(axis=-1, keepdims=True) / 127
    return (np.round(runs / step) * step).reshape(x.shape)


def _expert_outputs(x: np.ndarray, ids: np.ndarray, stack: Sequence[np.ndarray], *, int8: bool) -> np.ndarray:
    gate, up, down = (weight[ids] for weight in stack)
    gated, lifted = (np.einsum("td,tkfd->tkf", x.astype(np.float64), w) for w in (gate, up))
    hidden = gated / (1 + np.exp(-gated)) * lifted
    return np.einsum("tkf,tkdf->tkd", _as_int8(hidden) if int8 else hidden, down) * (ids >= 0)[..., None]


def linear_cases(
    format: Format,
    width: int = 512,
    heights: Sequence[int] = (44, 3),
    int8: Callable[[QuantizedArray, Rows], bool] = lambda *_: False,
) -> Iterator[Case]:
    """A window and a prefill chunk, each through matrices of these heights and through experts with an empty slot.

    `int8` says where the expected values take a hidden row as rounded.
    """
    rng = np.random.default_rng(format.type_id)
    stack = _random_experts(rng, format, width)
    floats = [np.asarray(dequantize(weight)) for weight in stack]
    matrices = [stack.gate[i, :height] for i, height in enumerate(heights)]
    for size, count in [(8, 3), (24, 21)]:
        x, ids = exact_rows(rng, size, width), np.full((size, 2), -1, np.int32)
        ids[:count] = rng.integers(0, 3, (count, 2))
        ids[1, 0] = -1
        rows = Rows.of([Run(0, count, 0)], size, prefill=size > 8)
        dense = [x @ floats[0][i, :height].T for i, height in enumerate(heights)]
        want = dense, _expert_outputs(x, ids, floats, int8=int8(stack.down, rows))
        args = x, ids, rows, matrices, stack
        yield (
            Case(_linear, args[:-1], count, want, args[-1:])
            if rows.prefill
            else Case(_linear, args, count, want)
        )


def _linear(kernels: Kernels, x: Any, ids: Any, rows: Rows, matrices: Any, stack: GLU) -> Any:
    return kernels.dense(x, matrices, rows), kernels.experts(x, ids, stack, rows)


dequantize = jax.jit(QuantizedArray.dequantize)


def scrambled_pages(rng: np.random.Generator, lengths: Sequence[int], width: int, pool: int) -> np.ndarray:
    """A page table for sequences of these lengths. Entries past a sequence's end name a page that none has."""
    spare, *free = rng.permutation(pool)
    table = np.full((len(lengths), width), spare, np.int32)
    for entries, length in zip(table, lengths, strict=True):
        for index in range(-(-length // PAGE)):
            entries[index] = free.pop()
    return table


def attention_cases(
    kv: str, heads: int = 6, kv_heads: int = 2, width: int = 32, pool: int = 8
) -> Iterator[Case]:
    """Dense and sparse, for a window over two sequences and for a chunk. Unwritten positions hold NaN.

    The size of the pool changes where the pages lie, and nothing else.
    """
    rng = np.random.default_rng(0)
    block, lengths = 4, (2, 300)
    indexer = IndexerSpec(width=16, block=block, budget=70)
    pages = scrambled_pages(np.random.default_rng(pool), lengths, 6, pool)

    def cached() -> CachedRows:
        empty = CachedRows.zeros((pool, kv_heads, PAGE, width), kv)
        cache = jax.tree.map(lambda x: x + jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else x, empty)
        runs = [Run(0, length, 0, sequence) for sequence, length in enumerate(lengths)]
        return cache.write(
            normal(rng, sum(lengths), kv_heads, width), Rows.of(runs, sum(lengths), pages=pages)
        )

    def index_keys() -> np.ndarray:
        keys = np.full((pool, PAGE // block, indexer.width), np.nan, np.float32)
        for sequence, length in enumerate(lengths):
            page, within = np.divmod(np.arange(length // block), PAGE // block)
            keys[pages[sequence, page], within] = np.round(normal(rng, len(page), indexer.width))
        return keys

    def run(sparse: bool, kernels: Kernels, q: Any, cache: KVCache, index: Any, rows: Rows) -> Any:
        chosen = kernels.select_blocks(indexer, index[0], index[1], rows)
        return kernels.attend(
            AttentionSpec(width=width), q, cache, rows, Sparsity(chosen, block) if sparse else None
        )

    cache = KVCache(cached(), cached())
    window = Rows.of([Run(0, 2, 0, 0), Run(295, 5, 0, 1)], pages=pages)
    chunk = Rows.of([Run(263, 37, 0, 1)], 40, prefill=True, pages=pages)
    for rows in (window, chunk):
        q = normal(rng, rows.width, heads, width) * np.float32(2 / math.sqrt(width))
        # Small integers: their sums are exact on any hardware, and tie often.
        index = np.round(normal(rng, rows.width, 2, indexer.width)), index_keys()
        for sparse in (False, True):
            yield Case(functools.partial(run, sparse), (q, cache, index, rows), int(rows.on_host.count))


def delta_cases(key_heads: int = 2, heads: int = 4, size: int = 32) -> Iterator[Case]:
    """A window that replays a log which has wrapped round, and a prefill chunk."""
    rng, spec = np.random.default_rng(0), DeltaSpec(width=size)

    def steps(*shape: int) -> Steps:
        k = normal(rng, *shape, key_heads, size)
        beta, decay = rng.uniform(0, 1, (2, *shape, heads)).astype(np.float32)
        k /= np.linalg.norm(k, axis=-1, keepdims=True)
        return Steps._make([k, normal(rng, *shape, heads, size), beta, -0.2 * decay])

    memory, runs = normal(rng, 2, heads, size, size), np.zeros((6, 8), np.int32)
    runs[:, 0], runs[:, 3] = (1, 13, 15, 18, 21, 0), (0, 0, 1, 1, 3, 1)
    args = memory, normal(rng, 8, key_heads, size), steps(2, 16), Replay(*runs)
    yield Case(lambda kernels, *args: kernels.delta_steps(spec, *args), args, 5)
    rows = Rows.of([Run(9, 70, 9, 1)], 80, prefill=True)
    chunk = memory, normal(rng, 80, key_heads, size), steps(80), rows
    yield Case(lambda kernels, *args: kernels.delta_chunks(spec, *args), chunk, 70)


def relative_error(got: Any, want: Any) -> float:
    """The worst error in any array, against that array's largest value. NaN if either has one."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


def worst_error(kernels: Kernels, cases: Iterable[Case]) -> float:
    return float(np.max([case.error(kernels) for case in cases]))


def failure(measure: Callable[[], float]) -> str | None:
    """Why a start-up check failed, if it did."""
    try:
        error = measure()
    except Exception as problem:  # lowering, compiling and launching raise many types
        return str(problem).partition("\n")[0][:200] or type(problem).__name__
    return None if error < _TOLERANCE else f"relative error {error:.2g}"
