"""The one place that knows the Pallas back end."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

MIN_COMPUTE_CAPABILITY = 80  # Triton refuses older cards
MAX_ELEMENTS = 2**31  # Triton addresses an argument with signed 32-bit offsets


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """Tile sizes, all powers of two, and how the kernels run."""

    matvec_rows: int = 8
    matmul_rows: int = 32
    warps: int = 4
    interpret: bool = False


def launch(kernel: Callable[..., None], *args: Any, name: str, tuning: Tuning, **spec: Any) -> Any:
    """Run `kernel` over a grid. Inputs are whole arrays, since only refs can be indexed by an array."""
    params = triton.CompilerParams(num_warps=tuning.warps, num_stages=1)
    with warnings.catch_warnings():
        # Triton is deprecated in JAX, but Mosaic GPU cannot index a codebook; the JAX version is capped.
        warnings.simplefilter("ignore", DeprecationWarning)
        return pl.pallas_call(kernel, name=name, compiler_params=params, interpret=tuning.interpret, **spec)(
            *args
        )
