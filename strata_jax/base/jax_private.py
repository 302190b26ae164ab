"""The only file that uses JAX's private names, for the few things that have no public way.

Each name is looked up when it is needed. If a JAX has moved it, the function says what is lost, and the rest works.
"""

import contextlib
import importlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from strata_jax.base.errors import StrataError


def _find(module: str, name: str) -> Any:
    """Return a name of a private module, or None if this JAX lacks either."""
    try:
        return getattr(importlib.import_module(f"jax._src.{module}"), name, None)
    except ImportError:
        return None


def thread_settings(settings: Mapping[str, Any]) -> list[contextlib.AbstractContextManager[Any]]:
    """Return context managers that change these settings for one thread. Unknown settings are left as they are."""
    states = _find("config", "config_states") or {}
    return [states[name](value) for name, value in settings.items() if name in states]


def has_started() -> bool:
    """Say whether JAX has made its back ends, or False if that cannot be told."""
    return bool(_find("xla_bridge", "_backends"))  # its accessor takes a lock, which a fork may find held


def coordinator() -> tuple[Any, str]:
    """Return the client of the coordinator's key-value store, and the coordinator's address."""
    state = _find("distributed", "global_state")
    try:
        return state.client, state.coordinator_address or ""
    except AttributeError:
        raise StrataError(
            "several hosts cannot work with this version of JAX; install an older one"
        ) from None


@contextlib.contextmanager
def plugin_errors() -> Iterator[list[BaseException]]:
    """Collect the exceptions of plugins that fail to load, which JAX only logs. The list may stay empty."""
    errors: list[BaseException] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            errors.append(record.exc_info[1])
        return True

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(keep)
    try:
        yield errors
    finally:
        logger.removeFilter(keep)
