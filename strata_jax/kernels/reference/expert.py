"""The one arithmetic of an expert, whose bits the native kernels and a card's both give. See `docs/exactness.md`.

It is in NumPy, since XLA fuses products with sums as it likes, and flushes denormals on a CPU.
"""

import jax
import numpy as np
from jaxtyping import Float, Int

from pallas_kernels import arithmetic
from pallas_kernels.arithmetic import FLOAT_STRETCH, FLOAT_SUMS, Instructions
from pallas_kernels.quant.decoders import RUN
from strata_jax.kernels.quantized import Matrix, QuantizedArray
from strata_jax.kernels.reference.linear import GLU, Affine


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`a * b + c`, rounded once. In F64 the product is exact, and the sum is rounded to odd, which hides nothing."""
    product = np.float64(a) * b
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)  # Knuth's two-sum
    moves = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total).astype(np.float32)


_NUMPY = Instructions(fma, np.divide, np)


def _block_product(x: Float[np.ndarray, "T K"], weight: QuantizedArray) -> Float[np.ndarray, "T N"]:
    (height, width), group = weight.shape, weight.format.group
    codes, scales, offsets = jax.device_get(weight.groups())
    inputs, steps = arithmetic.round_groups(_NUMPY, x.reshape(len(x), -1, group))
    sums = np.einsum("tgi,ngi->gtn", inputs, codes).astype(np.float32)  # exact
    totals = steps * inputs.sum(axis=-1).astype(np.float32)
    unit = max(group, RUN)
    stretch = -(-width // unit // arithmetic.stretches(width)) * unit // group

    out = np.zeros((len(x), height), np.float32)
    for first in range(0, len(sums), stretch):
        partial = np.zeros_like(out)
        for g in range(len(sums))[first : first + stretch]:
            if offsets is not None:
                partial = fma(offsets[:, g], totals[:, g, None], partial)
            partial = fma(sums[g], scales[:, g] * steps[:, g, None], partial)
        out += partial
    return out


def _float_product(x: Float[np.ndarray, "T K"], weight: QuantizedArray) -> Float[np.ndarray, "T N"]:
    padding = [(0, -x.shape[1] % FLOAT_SUMS), (0, 0)]
    inputs, weights = np.pad(x.T, padding)[:, :, None], np.pad(np.asarray(weight).T, padding)[:, None]

    out = np.zeros((len(x), len(weight)), np.float32)
    for first in range(0, len(inputs), FLOAT_STRETCH):
        partials = np.zeros((FLOAT_SUMS, *out.shape), np.float32)
        for at in range(len(inputs))[first : first + FLOAT_STRETCH : FLOAT_SUMS]:
            partials = fma(weights[at : at + FLOAT_SUMS], inputs[at : at + FLOAT_SUMS], partials)
        out += arithmetic.sum_by_halves(list(partials))
    return out


def _product(x: Float[np.ndarray, "T K"], weight: Matrix, affine: Affine) -> Float[np.ndarray, "T N"]:
    y = (_float_product if weight.format.is_float else _block_product)(x, weight.as_blocks())
    y = y if affine.scale is None else y * np.asarray(affine.scale)
    return y if affine.bias is None else y + np.asarray(affine.bias)


@np.errstate(all="ignore")  # infinities and NaNs are results like any other
def expert(x: Float[np.ndarray, "T d"], network: GLU) -> Float[np.ndarray, "T d"]:
    gate, up, down = zip(network, network.affines, strict=True)
    hidden = arithmetic.activate(_NUMPY, network.activation.numbers, _product(x, *gate), _product(x, *up))
    return _product(hidden, *down)


def experts(
    x: Float[np.ndarray, "T d"], ids: Int[np.ndarray, "T k"], stack: GLU
) -> Float[np.ndarray, "T k d"]:
    """Run each row through each of its experts. The result is zero where the id is negative."""
    out = np.zeros((*ids.shape, x.shape[1]), np.float32)
    for number in np.unique(ids[ids >= 0]):
        rows, slots = np.nonzero(ids == number)
        out[rows, slots] = expert(x[rows], stack.take(number))
    return out
