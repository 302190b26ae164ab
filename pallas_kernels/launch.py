"""Launching a kernel: through Triton, as PTX for older cards, or in the interpreter."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from pallas_kernels import ptx

MAX_ELEMENTS = 2**31  # Triton addresses an argument with signed 32-bit offsets
_LONGEST_AXIS = 2**16 - 1  # of a CUDA grid


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """How the kernels run. Sizes are powers of two, and they change the rounding."""

    threads: int = 24576  # that it takes to keep a card's memory busy
    matmul_rows: int = 64  # of a matrix, for one program of a prefill product
    ptx: bool = False  # use no tensor cores, and launch as PTX that any card from sm_61 on runs
    ptx_cache: Path | None = None
    prepare_thread: Callable[[], None] | None = None  # runs first in each thread that traces kernels for PTX
    interpret: bool = False


def launch(
    kernel: Callable[..., None],
    *args: Any,
    name: str,
    grid: tuple[int, ...],
    out_shape: Any,
    tuning: Tuning,
    warps: int = 4,
    aliases: Mapping[int, int] | None = None,
) -> Any:
    """Run `kernel` on refs of the whole arguments, and then of the result. `aliases` maps their leaves, by number."""
    assert max(grid[1:], default=1) <= _LONGEST_AXIS, "only a grid's first axis may be longer"
    # JAX warns when it lowers the program, which is after this call. Mosaic GPU cannot index a codebook.
    warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)
    call = pl.pallas_call(
        kernel,
        [out_shape],
        grid=grid,
        input_output_aliases=aliases or {},
        name=name,
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=1),
        interpret=tuning.interpret,
    )
    if tuning.interpret or not tuning.ptx:
        return call(*args)[0]
    return ptx.launch(
        call,
        args,
        out_shape,
        grid=grid,
        warps=warps,
        aliases=aliases or {},
        cache=tuning.ptx_cache,
        prepare_thread=tuning.prepare_thread,
    )
