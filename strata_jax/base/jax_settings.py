"""The JAX settings under which our code runs, whatever the host program has set.

They hold for one thread, so the host's own work keeps its settings. Most have no public context manager;
`tests/test_guest.py` changes every setting of each supported JAX.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax._src.config import config_states

from strata_jax.base import compile_cache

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
    never_left = _enter(_OURS | compile_cache.thread_settings())
    never_left.enter_context(jax.set_mesh(None))


@contextlib.contextmanager
def pinned() -> Iterator[None]:
    """For our work in a caller's thread, which may also be inside a trace or a mesh."""
    with _enter(_OURS | compile_cache.thread_settings()), jax.core.eval_context(), jax.set_mesh(None):
        yield


@contextlib.contextmanager
def usual_types() -> Iterator[None]:
    """For our part of a program of the user's, which keeps its trace and its other settings."""
    with _enter(_TYPES):
        yield


def not_in_jaxs_cache() -> contextlib.ExitStack:
    """For a compile whose result we keep ourselves."""
    return _enter({compile_cache.THRESHOLD: math.inf})


def unpinned() -> contextlib.ExitStack:
    """For the user's own code on a thread of ours: it gets the settings of the process."""
    hosts = {name: config_states[name].get_global() for name in _OURS}
    return _enter({name: value for name, value in hosts.items() if value != _OURS[name]})
