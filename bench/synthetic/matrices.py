"""Ways to fill a matrix. A hollow one has a shape and a type, and gets its weights only as it is written."""

import math
import zlib
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from pallas_kernels.quant.formats import FORMATS, Format
from strata_jax.kernels.checks import random_weights
from strata_jax.kernels.quantized import QuantizedArray

# Of a generator, the tensor's name, its shape, and the wanted size of a product with it.
Maker = Callable[[np.random.Generator, str, tuple[int, ...], float], QuantizedArray]

_POOL_ROWS = 1021  # more than a router has; and prime, so that no two experts are alike


def as_f32(values: ArrayLike) -> QuantizedArray:
    return QuantizedArray(np.ascontiguousarray(values, np.float32).view(np.uint16), FORMATS["F32"])


def by_name(name: str, kinds: list[str]) -> Format:
    """One of `kinds`, always the same for one name."""
    return FORMATS[kinds[zlib.crc32(name.encode()) % len(kinds)]]


def floats(rng: np.random.Generator, name: str, shape: tuple[int, ...], gain: float) -> QuantizedArray:
    return as_f32(rng.normal(0, gain / math.sqrt(shape[-1]), shape))


def mixed_blocks(rng: np.random.Generator, name: str, shape: tuple[int, ...], gain: float) -> QuantizedArray:
    """Many storage types within a few layers."""
    if len(shape) == 1 or "conv" in name:
        return floats(rng, name, shape, gain)
    if shape[-1] % 256 == 0 and not any(part in name for part in ("gate_inp", "indexer")):
        kinds = ["IQ2_XS", "IQ3_S", "IQ2_S", "IQ3_XXS", "IQ2_XXS", "Q4_K", "Q6_K", "IQ4_XS", "Q5_K", "BF16"]
    elif "ffn_down" in name:
        kinds = ["Q2_0", "IQ4_NL"]
    else:
        kinds = ["IQ4_NL"] if "embd" in name else ["BF16"]
    return random_weights(rng, by_name(name, kinds), *shape)


def hollow(format: Format, shape: tuple[int, ...]) -> QuantizedArray:
    """Zeros that take the memory of one row."""
    row = np.zeros(format.row_bytes(shape[-1]), np.uint8).view(format.word)
    return QuantizedArray(np.broadcast_to(row, (*shape[:-1], len(row))), format)


def filled(rng: np.random.Generator, tensor: QuantizedArray) -> QuantizedArray:
    """Random weights in place of a hollow tensor. Its rows repeat, so that gigabytes take seconds."""
    if tensor.data.strides[0] or len(tensor.data) == 1:  # it is not hollow
        return tensor
    rows = math.prod(tensor.shape[:-1])
    pool = random_weights(rng, tensor.format, min(rows, _POOL_ROWS), tensor.shape[-1]).data
    return QuantizedArray(pool[np.arange(rows) % len(pool)].reshape(tensor.word_shape), tensor.format)
