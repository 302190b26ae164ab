"""Holding a kernel set to the reference on seeded operands: at start-up on a GPU, and in the tests."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.quant.formats import Format
from strata_jax.base import jax_settings
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.rows import PAGE, WINDOW, Rows, Run

# F16, TF32 and int8 products are good to a few thousandths; a miscompiled kernel is off by about 1.
_TOLERANCE = 1e-2
_THREADS = 4  # a few, since tracing holds the GIL


class Case(NamedTuple):
    """One call of a kernel set, and what it should give."""

    function: Callable[..., Any]  # of the kernels and `args`
    args: tuple[Any, ...]
    live: int  # rows
    want: Any = None  # None: what the XLA reference gives
    fetched: tuple[Any, ...] = ()  # further arguments, whose matrices stay in GGUF order
    is_exact: bool = False  # one other bit is an infinite error

    def _live(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[: self.live], tree)

    def operands(self, kernels: Kernels) -> tuple[Any, ...]:
        return *kernels.arrange(self.args), *self.fetched

    def run(self, kernels: Kernels) -> Any:
        run = jax.jit(self.function, static_argnums=0, compiler_options=kernels.compiler_options)
        return self._live(run(kernels, *self.operands(kernels)))

    def error(self, kernels: Kernels) -> float:
        got = self.run(kernels)
        want = self.run(Kernels()) if self.want is None else self._live(self.want)
        error = relative_error(got, want)
        return math.inf if self.is_exact and error > 0 else error


def relative_error(got: Any, want: Any) -> float:
    """Return the worst error in any array, against that array's largest value, or NaN if either has one."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


def worst_error(kernels: Kernels, cases: Iterable[Case]) -> float:
    return float(np.max([case.error(kernels) for case in cases]))


def cause_of(problem: Exception) -> str:
    return str(problem).partition("\n")[0][:200] or type(problem).__name__


def failure(measure: Callable[[], float]) -> str | None:
    """Say why a start-up check failed, if it did."""
    try:
        error = measure()
    except Exception as problem:  # lowering, compiling and launching raise many types
        return cause_of(problem)
    return None if error < _TOLERANCE else f"relative error {error:.2g}"


def side_by_side(checks: Iterable[Callable[[], str | None]], device: Any) -> Iterator[str | None]:
    """Run checks in threads, which the compilers allow, and yield their results in order."""

    def run(check: Callable[[], str | None]) -> str | None:
        with jax.default_device(device):
            return check()

    with ThreadPoolExecutor(_THREADS, "kernel-check", jax_settings.pin_thread) as threads:
        yield from threads.map(run, checks)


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


def random_weights(rng: np.random.Generator, format: Format, *shape: int) -> QuantizedArray:
    """Make valid blocks with every code equally likely, scaled so that products stay of order one."""
    size = 1 / math.sqrt(shape[-1])
    if format.name in ("F32", "F16", "BF16"):
        dtype = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}[format.name]
        return QuantizedArray(rng.normal(0, size, shape).astype(dtype).view(format.word), format)
    blocks = rng.integers(0, 256, (math.prod(shape) // format.block_size, format.block_bytes), np.uint8)
    if format.name in _SPREAD:
        for i, at in enumerate(_SCALES.get(format.name, (0,))):
            scales = rng.uniform(0.5, 1.5, len(blocks)) * rng.choice([-1, 1], len(blocks)) * (i + 1)
            halves = (scales * size / _SPREAD[format.name]).astype(np.float16)
            blocks[:, at : at + 2] = halves[:, None].view(np.uint8)
    elif format.name == "IQ1_M":  # its scale is spread over the top nibbles of four words
        blocks[:, 55] = blocks[:, 55] & 15 | 0x20
    elif format.name == "MXFP4":  # its scale is a bare exponent
        blocks[:, 0] = 120 + blocks[:, 0] % 3
    else:  # E4M3 bytes: small, and never NaN
        blocks[:, :4] &= 0x9F if format.is_float else 0x0F
    return QuantizedArray(blocks.reshape(*shape[:-1], -1).view(format.word), format)


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def exact_rows(rng: np.random.Generator, rows: int, width: int) -> np.ndarray:
    """Make rows that lose nothing as int8, whether 16, 32 or 64 values share a scale. Those scales differ."""
    codes = np.round(40 * normal(rng, rows, -(-width // 64), 4, 16)).clip(-127, 127)
    codes[..., 0] = 127
    scales = 2.0 ** rng.integers(-6, -4, (*codes.shape[:2], 1, 1))
    return (codes * scales).reshape(rows, -1)[:, :width].astype(np.float32)


def first_rows(count: int, size: int) -> Rows:
    """Lay out a sequence's first `count` positions in `size` rows: a window, or a chunk if they are more."""
    return Rows.of([Run(0, count, 0)], size, prefill=size > WINDOW)


def scrambled_pages(rng: np.random.Generator, lengths: Sequence[int], width: int, pool: int) -> np.ndarray:
    """Make a page table for sequences of these lengths. Entries past a sequence's end name a page that none has."""
    spare, *free = rng.permutation(pool)
    table = np.full((len(lengths), width), spare, np.int32)
    for entries, length in zip(table, lengths, strict=True):
        for index in range(math.ceil(length / PAGE)):
            entries[index] = free.pop()
    return table
