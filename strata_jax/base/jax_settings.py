"""Running inside a host program: our JAX settings, the compile cache, and forks."""

import atexit
import contextlib
import ctypes
import math
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from jax._src import api, compilation_cache, distributed, xla_bridge
from jax._src.compilation_cache_interface import CacheInterface
from jax._src.config import config_states
from jax._src.interpreters import mlir

from strata_jax.base.errors import StrataError, one_line
from strata_jax.base.files import CACHE_VARIABLE, cache_folder
from strata_jax.base.notices import say

# JAX's cache of compiled programs, where the host program has not chosen a folder for it.
#
# JAX writes an entry in place and never replaces one, so what a full disk or a kill left half-written would warn
# at every start. It has no public way to change that; `tests/engine/test_compile_cache.py` holds this file to each
# supported JAX.

_ENABLED = "jax_enable_compilation_cache"
_FOLDER = "jax_compilation_cache_dir"
THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
_JAX_THRESHOLD_S = 1.0
_WORTH_CACHING_S = 0.05  # our short compiles add up

_opening = threading.Lock()
_told = threading.Lock()  # taken by the first thread that has a failure to tell, and never released
_our_folder: str | None = None
_turned_off_by_us = False


def _tell_once(cause: str) -> None:
    if _told.acquire(blocking=False):
        with contextlib.suppress(OSError):  # standard error may be on the same full disk
            say(one_line(f"compiled programs are not kept for the next start: {cause}"))


def cannot_write(folder: Path, error: OSError) -> None:
    _tell_once(f"cannot write {folder} ({error.strerror or error}); set {CACHE_VARIABLE} to another folder")


class _HealingCache(CacheInterface):
    """JAX's own cache in our folder. A damaged entry is a miss, and makes way for the next write."""

    def __init__(self, folder: Path) -> None:
        self._path = folder
        self._entries, _ = compilation_cache.get_file_cache(str(folder))  # type: ignore[misc]

    def get(self, key: str) -> bytes | None:
        if getattr(jax.config, _FOLDER) != str(self._path):  # the host has chosen a folder since
            compilation_cache.reset_cache()
            return None
        try:
            entry = self._entries.get(key)
            if entry is not None:
                compilation_cache.decompress_executable(entry)
        except Exception:  # each compressor has errors of its own
            self._remove(key)
            return None
        return entry

    def put(self, key: str, value: bytes) -> None:
        try:
            self._entries.put(key, value)
        except OSError as error:
            self._remove(key)
            cannot_write(self._path, error)

    def _remove(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self._path / f"{key}-cache").unlink()


def _host_has_a_folder() -> bool:
    return getattr(jax.config, _FOLDER) not in (None, _our_folder)


def is_wanted() -> bool:
    """Whether the host lets compiled programs be kept."""
    return _turned_off_by_us or getattr(jax.config, _ENABLED)


def turn_off() -> None:
    """JAX's cache alone."""
    global _turned_off_by_us
    _turned_off_by_us = is_wanted()
    jax.config.update(_ENABLED, False)
    compilation_cache.reset_cache()  # or JAX would go by what it had read before


def use_our_folder() -> None:
    """Unless the host has its own, or wants none. A folder that cannot be used only costs time."""
    global _our_folder
    with _opening:
        if _host_has_a_folder() or not getattr(jax.config, _ENABLED):
            return
        try:
            folder = Path(_our_folder or cache_folder("compiled")).absolute()
            folder.mkdir(parents=True, exist_ok=True)
        except StrataError as error:
            _tell_once(str(error))
        except OSError as error:
            cannot_write(folder, error)
        else:
            _our_folder = str(folder)
            jax.config.update(_FOLDER, _our_folder)
            compilation_cache._cache = _HealingCache(folder)  # noqa: SLF001


def thread_settings() -> dict[str, float]:
    """For our own compiles. A threshold that the host has set holds for them too."""
    is_set = THRESHOLD.upper() in os.environ or getattr(jax.config, THRESHOLD) != _JAX_THRESHOLD_S
    return {} if is_set or _host_has_a_folder() else {THRESHOLD: _WORTH_CACHING_S}


# A fork copies JAX's state and an engine's, but not their threads, so the child would wait for them for ever.
#
# JAX has no public way to ask about this; `tests/engine/test_guest.py` holds this file to each supported JAX.

_is_inherited = False


def is_inherited() -> bool:
    """Whether JAX, and so any engine, belongs to a parent process. Then clean-up is the parent's too."""
    return _is_inherited


def refuse_inherited() -> None:
    if _is_inherited:
        raise StrataError(
            "this process was forked after JAX had started, and JAX cannot run in it; "
            "start it with multiprocessing's spawn method, and load the model there"
        )


def _after_fork() -> None:
    global _is_inherited
    backends = xla_bridge._backends  # noqa: SLF001  (its accessor takes a lock, which a child may find held)
    if not backends:
        return
    _is_inherited = True
    # At exit these would join threads that are gone, and take the parent out of its cluster. So they never end.
    atexit.unregister(api.clean_up)
    for owner in (backends, mlir.global_thread_pool, distributed.global_state):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _has_one_thread() -> bool:
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


os.register_at_fork(after_in_child=_after_fork)
if _has_one_thread():  # a fork that came before this import shows only in that JAX has lost its threads
    _after_fork()


# The JAX settings under which our code runs, whatever the host program has set.
#
# They hold for one thread, so the host's own work keeps its settings. Most have no public context manager;
# `tests/engine/test_guest.py` changes every setting of each supported JAX.

# JAX's own defaults. What only logs or dumps is left to the host, so that it can watch our programs too.
_TYPES = {
    "jax_enable_x64": False,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
}
_DEFAULTS = _TYPES | {
    # Rounding
    "jax_default_matmul_precision": None,
    "jax_allow_f16_reductions": True,
    "jax_cpu_flush_subnormals": True,
    "jax_accurate_logistic": False,
    "jax_use_hlo_logistic_lowering": None,
    # Compiling. Profiles that guide it cannot be taken by two stages at once.
    "jax_enable_pgle": False,
    "jax_compilation_cache_expect_pgle": False,
    "jax_use_shardy_partitioner": True,
    "jax_optimization_level": "UNKNOWN",
    "jax_exec_time_optimization_effort": 0.0,
    # JAX's experiments and internals
    "jax_scan3": False,
    "jax_to_pallas": False,
    "jax_refs_to_pins": False,
    "eager_constant_folding": False,
    "check_vma": False,
    # The sampler's noise
    "jax_threefry_partitionable": True,
    "jax_high_dynamic_range_gumbel": False,
    "jax_legacy_random_uniform": True,
    # Where arrays go
    "jax_default_device": None,
    "jax_transfer_guard_host_to_device": "allow",
    "jax_transfer_guard_device_to_device": "allow",
    "jax_transfer_guard_device_to_host": "allow",
    "jax_array_garbage_collection_guard": "allow",
    # Aids to debugging. Masks are infinite, and dead rows may hold anything.
    "jax_disable_jit": False,
    "jax_no_tracing": False,
    "jax_no_execution": False,
    "jax_enable_checks": False,
    "jax_compilation_cache_check_contents": False,  # two compiles of one CPU program differ in their bytes
    "jax_debug_nans": False,
    "jax_debug_infs": False,
    "jax_debug_key_reuse": False,
    "jax_check_tracer_leaks": False,
    "jax_check_static_indices": False,
    "jax_error_checking_behavior_nan": "ignore",
    "jax_error_checking_behavior_divide": "ignore",
    "jax_error_checking_behavior_oob": "ignore",
    "jax_pallas_enable_debug_checks": False,
    "jax_pallas_poison_buffers": False,
}
_OURS = {name: value for name, value in _DEFAULTS.items() if name in config_states}  # versions differ


def _enter(settings: Mapping[str, Any]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for name, value in settings.items():
        stack.enter_context(config_states[name](value))
    return stack


def pin_thread() -> None:
    """For the whole life of a thread of ours, so that its steps pay nothing."""
    # "No mesh" is part of a program's key, so without it what `pinned` compiled would be compiled again.
    never_left = _enter(_OURS | thread_settings())
    never_left.enter_context(jax.set_mesh(None))


@contextlib.contextmanager
def pinned() -> Iterator[None]:
    """For our work in a caller's thread, which may also be inside a trace or a mesh."""
    with _enter(_OURS | thread_settings()), jax.core.eval_context(), jax.set_mesh(None):
        yield


@contextlib.contextmanager
def usual_types() -> Iterator[None]:
    """For our part of a program of the user's, which keeps its trace and its other settings."""
    with _enter(_TYPES):
        yield


def not_in_jaxs_cache() -> contextlib.ExitStack:
    """For a compile whose result we keep ourselves."""
    return _enter({THRESHOLD: math.inf})


def unpinned() -> contextlib.ExitStack:
    """For the user's own code on a thread of ours: it gets the settings of the process."""
    hosts = {name: config_states[name].get_global() for name in _OURS}
    return _enter({name: value for name, value in hosts.items() if value != _OURS[name]})
