"""Long work in Python that gives way to the engine, and that can be called off.

A busy thread holds the GIL for 5 ms each time that the engine's thread lets go of it, which is several times in each
window. So loops over a user's data call `checkpoint`, which does nothing unless the work runs under a `Throttle`.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

_STRETCH_S = 0.005  # of a processor's time between two rests. Shorter work never rests
_REST = 3  # times as long as the work before it
_LONG_S = 0.1  # of a processor's time, beyond which a work's rests come after those of other long ones


class _Rests:
    """Queues the rests of long tasks one after another, so that many together take no more CPU time than one."""

    def __init__(self) -> None:
        self._lock, self._last_ends = threading.Lock(), 0.0

    def queued(self, seconds: float) -> float:
        """Return how long to wait for a rest of so many seconds to be over."""
        with self._lock:
            now = time.monotonic()
            self._last_ends = max(self._last_ends, now) + seconds
            return self._last_ends - now


_rests = _Rests()


class Cancelled(BaseException):
    """The work was called off. It is no Exception, so that no handler takes it for a fault of the input."""


class Throttle:
    """Paces one piece of work. One thread runs it, and any may cancel it."""

    def __init__(self, others_wait: Callable[[], object]) -> None:
        """The work rests only while `others_wait` says that the engine has tokens to make."""
        self._others_wait = others_wait
        self._cancelled = threading.Event()
        self._interrupts: list[Callable[[], object]] = []
        self._began = self._rested_at = 0.0  # on the thread's own clock
        self._due = 0.0  # on the wall's, which is far quicker to read

    def run(self, function: Callable[..., T], *args: object) -> T:
        """Call the function under this throttle. It raises Cancelled at the first checkpoint after `cancel`."""
        _current.throttle = self
        self._began = self._rested_at = time.thread_time()
        try:
            return function(*args)
        finally:
            _current.throttle = None
            self._rest()  # even after a refusal, or a client could keep the GIL busy with requests that fail

    def cancel(self) -> None:
        self._cancelled.set()
        for interrupt in list(self._interrupts):
            interrupt()

    def check(self) -> None:
        if time.monotonic() >= self._due:
            self._rest()
        if self._cancelled.is_set():
            raise Cancelled

    @contextlib.contextmanager
    def interrupted_by(self, interrupt: Callable[[], object]) -> Iterator[None]:
        self._interrupts.append(interrupt)
        try:
            self.check()
            yield
            self.check()
        finally:
            self._interrupts.remove(interrupt)

    def _rest(self) -> None:
        worked_s = time.thread_time() - self._rested_at
        if worked_s >= _STRETCH_S:
            if self._others_wait():
                is_long = self._rested_at - self._began >= _LONG_S
                self._cancelled.wait(_rests.queued(_REST * worked_s) if is_long else _REST * worked_s)
            self._rested_at += worked_s
        self._due = time.monotonic() + _STRETCH_S


class _Current(threading.local):
    """This thread's throttle. A context variable would travel with a logits processor to the engine's thread."""

    throttle: Throttle | None = None


_current = _Current()


def checkpoint() -> None:
    """Rest or raise Cancelled, if this thread's throttle says so."""
    if throttle := _current.throttle:
        throttle.check()


def interrupted_by(interrupt: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Guard a wait that has no checkpoints: cancelling the work calls `interrupt`, which must end the wait."""
    throttle = _current.throttle
    return throttle.interrupted_by(interrupt) if throttle else contextlib.nullcontext()
