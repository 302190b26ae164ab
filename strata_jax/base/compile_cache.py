"""JAX's cache of compiled programs, where the host program has not chosen a folder for it.

JAX writes an entry in place and never replaces one, so what a full disk or a kill left half-written would warn
at every start. It has no public way to change that; `tests/test_compile_cache.py` holds this file to each
supported JAX.
"""

import contextlib
import os
import threading
from pathlib import Path

import jax
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface

from strata_jax.base.errors import StrataError, one_line
from strata_jax.base.notes import say
from strata_jax.base.paths import CACHE_VARIABLE, cache_folder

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
