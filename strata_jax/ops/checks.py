"""Random cases that hold a kernel set to the reference: at start-up on a GPU, and in the tests."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats import FORMATS, Format
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.linear import GLU, Affine, Affines
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import WINDOW, Rows, Run
from strata_jax.ops.specs import ActivationSpec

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

# F16, TF32 and int8 products are good to a few thousandths; a miscompiled kernel is off by about 1.
_TOLERANCE = 1e-2
_WINDOW_AND_CHUNK = [(WINDOW, 3), (24, 21)]  # their rows, and how many of those are live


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
        got = self.run(kernels)
        want = self.run(Kernels()) if self.want is None else self._live(self.want)
        return relative_error(got, want)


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
    """Rows that lose nothing as int8 with a scale for each 32. Those scales differ."""
    codes = np.round(40 * normal(rng, rows, width // 32, 32)).clip(-127, 127)
    codes[..., 0] = 127
    scales = 2.0 ** rng.integers(-6, -4, (rows, width // 32, 1))
    return (codes * scales).reshape(rows, width).astype(np.float32)


def first_rows(count: int, size: int) -> Rows:
    """A sequence's first `count` positions in `size` rows: a window, or a chunk if they are more."""
    return Rows.of([Run(0, count, 0)], size, prefill=size > WINDOW)


def _random_experts(rng: np.random.Generator, format: Format, width: int) -> GLU:
    hidden = max(format.block_size, 160 // format.block_size * format.block_size)
    gate, up = (random_weights(rng, format, 3, hidden, width) for _ in range(2))
    return GLU(gate, up, random_weights(rng, format, 3, width, hidden))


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
    for size, count in _WINDOW_AND_CHUNK:
        x, ids = exact_rows(rng, size, width), np.full((size, 2), -1, np.int32)
        ids[:count] = rng.integers(0, 3, (count, 2))
        ids[1, 0] = -1
        rows = first_rows(count, size)
        dense = [x @ floats[0][i, :height].T for i, height in enumerate(heights)]
        want = dense, _expert_outputs(x, ids, floats, int8=int8(stack.down, rows))
        if rows.prefill:
            yield Case(_linear, (x, ids, rows, matrices), count, want, fetched=(stack,))
        else:
            yield Case(_linear, (x, ids, rows, matrices, stack), count, want)


def _linear(kernels: Kernels, x: Any, ids: Any, rows: Rows, matrices: Any, stack: GLU) -> Any:
    return kernels.dense(x, matrices, rows), kernels.experts(x, ids, stack, rows)


def activation_cases(spec: ActivationSpec, name: str = "F16") -> Iterator[Case]:
    """One network and experts, with scales and biases, and with values on both sides of any limit."""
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


dequantize = jax.jit(QuantizedArray.dequantize)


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
