"""Ctrl-C, for a program that goes on after it."""

import contextlib
import signal
from collections.abc import Iterator


class Interrupts:
    """People press it many times. Only the first may raise, or the others would land in the tidying up."""

    def __init__(self) -> None:
        self._is_allowed = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """In this block it does nothing, except where it is `allowed`."""
        usual = signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """It raises KeyboardInterrupt in this block, once."""
        self._is_allowed = True
        try:
            yield
        finally:
            self._is_allowed = False

    def _handle(self, *_: object) -> None:
        if self._is_allowed:
            self._is_allowed = False
            raise KeyboardInterrupt
