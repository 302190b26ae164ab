"""Loads the native libraries and registers their handlers with XLA."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from pallas_kernels.formats import FORMATS, Format
from strata_jax._errors import unknown

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
_KERNELS = ("dense", "experts", "attend", "select", "delta")
_ROWWISE = ("norm", "rotate", "store", "route", "weighted_sum")
NOT_BUILT = (
    "the native CPU kernels were not built, so this runs on XLA, hundreds of times slower; "
    "install a C++20 compiler (g++ 11 or later), then install strata-jax again with --no-cache-dir"
)


def _path(name: str) -> Path | None:
    """After `pip install .`, a run in the checkout imports its source, but only the installed copy is built."""
    folders = [Path(__file__).parent, *(Path(entry, "strata_jax", "cpu") for entry in sys.path)]
    return next((path for folder in folders for path in folder.glob(f"_{name}.*so")), None)


@functools.cache
def core() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_path("core")))
    library.strata_supports.restype = ctypes.c_bool
    library.strata_calls.restype = ctypes.c_int64
    for name in _KERNELS + _ROWWISE:
        handler = jax.ffi.pycapsule(getattr(library, f"strata_{name}"))
        jax.ffi.register_ffi_target(f"strata_{name}", handler, platform="cpu")
    for name in ("start", "finish"):
        for platform, suffix in [("cpu", ""), ("CUDA", "_cuda")]:
            handler = jax.ffi.pycapsule(getattr(library, f"strata_experts_{name}{suffix}"))
            jax.ffi.register_ffi_target(f"strata_experts_{name}", handler, platform=platform)
    return library


def open_driver(path: str = "libcuda.so.1") -> bool:
    """Let the host experts copy to and from GPUs."""
    return bool(core().strata_open_driver(os.fsencode(path)))


def available() -> list[str]:
    """The instruction sets that were built and that this CPU runs, best last. STRATA_JAX_ISA caps them."""
    if not _path("core"):
        return []
    cap = os.environ.get("STRATA_JAX_ISA", "").lower() or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise unknown("STRATA_JAX_ISA", cap, INSTRUCTION_SETS)
    best = min(core().strata_best_instruction_set(), INSTRUCTION_SETS.index(cap))
    return [name for name in INSTRUCTION_SETS[: best + 1] if _path(name)]


@functools.cache
def prepare(instruction_set: str) -> int:
    """Load an instruction set's kernels and give them the codebooks. Returns its number."""
    index = INSTRUCTION_SETS.index(instruction_set)
    kernels = ctypes.CDLL(str(_path(instruction_set))).strata_kernels
    kernels.restype = ctypes.c_void_p
    core().strata_install(index, ctypes.c_void_p(kernels()))
    for format in FORMATS.values():
        if format.name.startswith("IQ") and core().strata_supports(index, format.type_id):
            book = format.codebook
            levels = book.astype(np.int8) if len(book) == 16 else book.view(np.int8)
            core().strata_set_codebook(index, format.type_id, levels.tobytes(), ctypes.c_int64(len(levels)))
    return index


@functools.cache
def supports(format: Format) -> bool:
    return core().strata_supports(prepare(available()[-1]), format.type_id)


def calls() -> dict[str, int]:
    """How often each handler has run in this process."""
    return {name: core().strata_calls(i) for i, name in enumerate([*_KERNELS, "rowwise"])}


@contextlib.contextmanager
def running_stage() -> Iterator[None]:
    """Marks a core as taken, so that the pool's helpers leave it alone."""
    core().strata_count_running_stages(1)
    try:
        yield
    finally:
        core().strata_count_running_stages(-1)
