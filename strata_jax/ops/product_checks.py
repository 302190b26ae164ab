"""Random cases for dense products and experts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pallas_kernels.formats import FORMATS, Format
from strata_jax.ops.checks import Case
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.linear import GLU, Affine, Affines
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.random_operands import exact_rows, first_rows, normal, random_weights
from strata_jax.ops.rows import WINDOW, Rows
from strata_jax.ops.specs import ActivationSpec

_WINDOW_AND_CHUNK = [(WINDOW, 3), (24, 21)]  # their rows, and how many of those are live

dequantize = jax.jit(QuantizedArray.dequantize)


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
    *,
    experts: bool = True,
) -> Iterator[Case]:
    """A window and a prefill chunk, each through matrices of these heights and `experts` with an empty slot.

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
        dense = [
            np.einsum("td,nd->tn", x, floats[0][i, :height], dtype=float) for i, height in enumerate(heights)
        ]
        if not experts:
            yield Case(_dense, (x, rows, matrices), count, dense)
            continue
        want = dense, _expert_outputs(x, ids, floats, int8=int8(stack.down, rows))
        if rows.prefill:
            yield Case(_linear, (x, ids, rows, matrices), count, want, fetched=(stack,))
        else:
            yield Case(_linear, (x, ids, rows, matrices, stack), count, want)


def _dense(kernels: Kernels, x: Any, rows: Rows, matrices: Any) -> Any:
    return kernels.dense(x, matrices, rows)


def _linear(kernels: Kernels, x: Any, ids: Any, rows: Rows, matrices: Any, stack: GLU) -> Any:
    return _dense(kernels, x, rows, matrices), kernels.experts(x, ids, stack, rows)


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
