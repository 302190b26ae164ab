"""Starting JAX: the settings that only count before its first use, and why a GPU is missing."""

import contextlib
import functools
import importlib.metadata
import os
from collections.abc import Iterator
from typing import Annotated

import jax

from strata_jax.base import jax_private, jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.base.settings import between, parse

FRACTION = "XLA_CLIENT_MEM_FRACTION"
_OLDER_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # the CUDA plugin fails if both are set
_DEFAULT_FRACTION = 0.92  # JAX would leave a quarter of each card unused
_LONGEST_CAUSE = 300


def start(cpu_devices: int) -> str | None:
    """Start JAX, unless it has started. The user's own settings come first. Returns why its CUDA plugin failed."""
    if (
        getattr(jax.config, "jax_num_cpu_devices", -1) < 0
        and "device_count" not in os.environ.get("XLA_FLAGS", "")
        and not jax.distributed.is_initialized()
    ):
        with contextlib.suppress(RuntimeError):  # JAX has started
            jax.config.update("jax_num_cpu_devices", cpu_devices)
    jax_settings.use_our_folder()
    jax_settings.note_start()
    return _start_back_ends()


@functools.cache  # JAX tells of a failure only once
def _start_back_ends() -> str | None:
    with _memory_fraction(), jax_private.plugin_errors() as errors:
        try:
            if jax.devices()[0].platform != "cpu":
                return None
        except RuntimeError as error:
            return _one_line(error)
        except AssertionError:  # JAX skipped every platform that it was allowed
            raise StrataError("JAX_PLATFORMS allows only GPUs, and none was found; unset it") from None
    if not _expects_gpu():
        return None
    if errors:
        return _one_line(errors[0])
    return "it gave JAX no device; `python -c 'import jax; jax.devices()'` may say why"


def _expects_gpu() -> bool:
    """Say whether a CUDA plugin is installed, and the user has not turned it off."""
    platforms = getattr(jax.config, "jax_platforms", None) or "cuda"
    if platforms.startswith("cpu") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any("cuda" in name for name in importlib.metadata.entry_points(group="jax_plugins").names)


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:_LONGEST_CAUSE] or type(error).__name__


def _users_fraction() -> str | None:
    return os.environ.get(FRACTION) or os.environ.get(_OLDER_FRACTION)


def pool_fraction() -> float:
    """Return the share of each card that JAX takes, if we start it."""
    return parse(FRACTION, Annotated[float, between(0, 100)], _users_fraction() or _DEFAULT_FRACTION)


@contextlib.contextmanager
def _memory_fraction() -> Iterator[None]:
    """Set our share only while JAX starts: a child process that inherited it could not set the other name."""
    if _users_fraction():
        yield
        return
    os.environ[FRACTION] = str(_DEFAULT_FRACTION)
    try:
        yield
    finally:
        del os.environ[FRACTION]
