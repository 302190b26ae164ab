"""A fork copies JAX's state and an engine's, but not their threads, so the child would wait for them for ever.

JAX has no public way to ask about this; `tests/test_guest.py` holds this file to each supported JAX.
"""

import atexit
import ctypes
import os

from jax._src import api, distributed, xla_bridge
from jax._src.interpreters import mlir

from strata_jax.base.errors import StrataError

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
