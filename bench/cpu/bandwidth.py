"""How fast this CPU reads memory, and the weights of a native product."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from bench.measure import seconds
from bench.synthetic.matrices import as_f32
from strata_jax import StrataError
from strata_jax.kernels.choice import native_kernels
from strata_jax.kernels.native import library
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.rows import WINDOW, Rows, Run


def product_rate(weights: QuantizedArray, count: int, threads: int) -> Callable[[], float]:
    """A call that multiplies `count` rows by the weights, natively, and gives the weights' GB/s."""
    kernels = native_kernels(threads, threads)
    if kernels is None:
        raise StrataError(library.NOT_BUILT)
    x = np.random.default_rng(0).standard_normal((WINDOW, weights.shape[1]), np.float32)
    args = jax.device_put((x, [weights.in_place()], Rows.of([Run(0, count, 0)])), jax.devices("cpu")[0])
    dense = jax.jit(kernels.dense)
    return lambda: weights.nbytes / seconds(lambda: jax.block_until_ready(dense(*args))) / 1e9


def read_rate(threads: int) -> Callable[[], float]:
    """A call that gives the GB/s of reading 1 GiB: with NumPy or with our F32 product, whichever is faster."""
    data = np.ones((1 << 17, 1 << 11), np.float32)
    parts = np.array_split(data.view(np.int32), threads)
    ours = product_rate(as_f32(data), 1, threads)

    def rate() -> float:
        with ThreadPoolExecutor(threads) as pool:
            return max(data.nbytes / seconds(lambda: list(pool.map(np.max, parts))) / 1e9, ours())

    return rate
