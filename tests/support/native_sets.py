"""The native kernels of each instruction set here, and dense products through any kernels."""

import jax
import numpy as np

from strata_jax.kernels.checks import first_rows
from strata_jax.kernels.native import library
from strata_jax.kernels.native.kernels import NativeKernels

SETS = [NativeKernels(name, 2, 2) for name in library.available()]
dense = jax.jit(lambda kernels, x, w, rows: kernels.dense(x, [w], rows)[0], static_argnums=0)


def every_weight(kernels, weights, rows=None):
    """A product with the identity gives back each weight, and int8 holds its ones and zeros exactly."""
    width = weights.shape[1]
    parts = np.eye(width, dtype=np.float32).reshape(-1, rows or width, width)
    return np.concatenate([dense(kernels, x, weights, first_rows(len(x), len(x))) for x in parts]).T
