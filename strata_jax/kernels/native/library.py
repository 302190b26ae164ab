"""Loads the native libraries and registers their handlers with XLA."""

import contextlib
import ctypes
import functools
import importlib.metadata
import json
import os
import urllib.parse
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_char_p, c_double, c_float, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallas_kernels.quant.formats import FORMATS, Format
from strata_jax.base.errors import unknown
from strata_jax.kernels.native.sources import INSTRUCTION_SETS, module_name

# The handlers. Each of the first has a counter of its own, in the order of `Counter` in bindings.h.
_KERNELS = ("dense", "experts", "attend", "select", "delta", "sample")
_OTHERS = (
    *("gated_dense", "mix_streams", "by_head", "convolve", "delta_intake", "delta_window"),
    *("norm", "accumulate", "rotate", "store", "route", "route_balanced", "weighted_sum", "zeros", "advance"),
)
# The plain functions: what each returns, then what it takes.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cpu_runs": (c_bool, c_int),
    "cpu_is_intel": (c_bool,),
    "open_driver": (c_int, c_char_p),
    "count_busy_threads": (None, c_int),
    "time_shared_work": (c_double, c_bool),
    "install": (None, c_int, c_void_p),
    "set_codebook": (None, c_int, c_int, c_char_p),
    "calls": (c_int64, c_int),
    "repacked_bytes": (c_int64, c_int, c_int, c_int64, c_int64),
    "repack": (c_int64, c_int, c_void_p, c_int64, c_int, c_int, c_void_p),
    "spread_over_nodes": (None, c_void_p, c_int64),
    "track": (None, c_int, c_void_p, c_void_p, c_void_p),
    "publish": (None, c_void_p, c_void_p),
    "withdraw": (None, c_void_p),
    "untrack": (None, c_void_p, c_int64),
    "number_host_experts": (c_int64, c_void_p, c_void_p, c_void_p, c_void_p, c_int64),
    "host_experts": (c_bool, c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_void_p),
    "open_mailbox": (c_void_p, c_void_p, c_void_p),
    "attend_mailbox": (c_int, c_void_p, c_void_p, c_void_p),
    "close_mailbox": (None, c_void_p),
    "ask_for_rows": (None, c_void_p, c_int64, c_int64),
    "is_any_absent": (c_bool, c_void_p, c_int64),
    "page_in": (None, c_void_p, c_int64, c_void_p),
    "open_tier": (c_void_p, c_void_p),
    "add_source": (c_void_p, c_void_p, c_void_p, c_int64, c_char_p),
    "open_source": (None, c_void_p, c_int),
    "add_pool": (c_void_p, c_void_p, c_int64),
    "add_layer": (None, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_int64, c_bool),
    "resize_pool": (None, c_void_p, c_void_p, c_void_p, c_int64, c_int64),
    "pool_bytes": (c_int64, c_void_p, c_void_p),
    "rank_experts": (None, c_void_p, c_void_p, c_float),
    "fill_slots": (None, c_void_p, c_void_p, c_int64),
    "steer_tier": (None, c_void_p, c_bool, c_int),
    "last_failure": (c_int64, c_void_p, c_void_p, c_int64),
    "copy_expert": (c_bool, c_void_p, c_void_p, c_int, c_void_p),
    "close_tier": (None, c_void_p),
    "host_slots_computed": (c_int64,),
    "host_experts_uploaded": (c_int64,),
}


def _folders() -> Iterator[Path]:
    """Yield the folders that may hold the built libraries.

    After `pip install .`, a run in the clone imports its source, but only the installed copy is built.
    """
    here = Path(__file__).resolve().parent
    yield here
    for installed in importlib.metadata.distributions(name="strata-jax"):
        record = json.loads(installed.read_text("direct_url.json") or "{}")
        origin = urllib.parse.urlparse(record.get("url", ""))
        if origin.scheme == "file" and Path(urllib.parse.unquote(origin.path)).resolve() == here.parents[2]:
            yield Path(str(installed.locate_file("strata_jax/kernels/native")))


@functools.cache
def _path(name: str) -> Path | None:
    return next((path for folder in _folders() for path in folder.glob(f"{module_name(name)}.*so")), None)


@functools.cache
def core() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_path("core")))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"strata_{name}")
        function.restype, function.argtypes = result, arguments
    for name in _KERNELS + _OTHERS:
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


def _usable() -> list[str]:
    """List the instruction sets that this CPU runs, built or not, up to STRATA_JAX_ISA."""
    cap = os.environ.get("STRATA_JAX_ISA", "").lower() or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise unknown("STRATA_JAX_ISA", cap, INSTRUCTION_SETS)
    allowed = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(cap) + 1]
    return [name for index, name in enumerate(allowed) if core().strata_cpu_runs(index)]


def available() -> list[str]:
    """List the instruction sets that were built and that this CPU runs, best last. STRATA_JAX_ISA caps them."""
    return list(filter(_path, _usable())) if _path("core") else []


def why_unavailable() -> str:
    """Say why no instruction set is available, and how to get one."""
    cost = "so this runs on XLA, hundreds of times slower"
    again = "install strata-jax again with --no-cache-dir (in a clone, pip install -e .)"
    built = list(filter(_path, INSTRUCTION_SETS))
    if not (built and _path("core")):
        return (
            f"the native CPU kernels were not built from this package's sources, {cost}; "
            f"install a C++20 compiler (g++ 11 or later), then {again}"
        )
    limit = "this processor with STRATA_JAX_ISA" if os.environ.get("STRATA_JAX_ISA") else "this processor"
    return (
        f"the native CPU kernels were built for {', '.join(built)}, but {limit} needs {_usable()[-1]}, {cost}; "
        f"{again} on this machine, or anywhere with STRATA_JAX_BUILD=all"
    )


def best_streams() -> int:
    """Return how many places of a matrix a thread should read at once.

    An Intel core reads memory a third faster from several places at once than from one; an AMD core does not.
    """
    return 4 if core().strata_cpu_is_intel() else 1


def codebook_levels(format: Format) -> bytes:
    """Return a storage type's codebook as the kernels take it. It is empty if the type has none."""
    book = format.codebook
    if len(book) == 1:  # a blank entry
        return b""
    return (book.view(np.int8) if format.has_grid else book.astype(np.int8)).tobytes()


@functools.cache
def prepare(instruction_set: str) -> int:
    """Load an instruction set's kernels and give them the codebooks. Returns its number."""
    index = INSTRUCTION_SETS.index(instruction_set)
    kernels = ctypes.CDLL(str(_path(instruction_set))).strata_kernels
    kernels.restype = c_void_p
    core().strata_install(index, kernels())
    for format in FORMATS.values():
        if levels := codebook_levels(format):
            core().strata_set_codebook(index, format.type_id, levels)
    return index


def calls() -> dict[str, int]:
    """Count how often each handler has run in this process."""
    return {name: core().strata_calls(i) for i, name in enumerate([*_KERNELS, "rowwise"])}


def host_work() -> tuple[int, int]:
    """Count the missed slots that the CPU has computed in this process, and the experts that it has uploaded."""
    return core().strata_host_slots_computed(), core().strata_host_experts_uploaded()


def shared_seconds(work: Callable[[], object]) -> float:
    """Do some work, and return for how long two or more threads were in one kernel meanwhile."""
    before = core().strata_time_shared_work(True)
    try:
        work()
    finally:
        after = core().strata_time_shared_work(False)
    return float(after - before)


@contextlib.contextmanager
def taking_a_core() -> Iterator[None]:
    """Marks a core as taken, so that the pool's helpers leave it alone."""
    core().strata_count_busy_threads(1)
    try:
        yield
    finally:
        core().strata_count_busy_threads(-1)
