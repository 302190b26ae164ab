"""The clock of a long step of work: when to save, and how far it has come."""

import contextlib
import time
from collections.abc import Callable, Iterator

from strata_jax.base import notes

SAVE_EVERY_S = 60.0


class StepClock:
    def __init__(self, label: str, spent_s: float, advance: Callable[[float], None]) -> None:
        self._label, self._advance, self._shown = label, advance, 0.0
        self._saved = time.monotonic()
        self._began = self._saved - spent_s

    @property
    def seconds(self) -> float:
        """With those of earlier runs."""
        return time.monotonic() - self._began

    def reach(self, share: float, detail: str) -> bool:
        """Shows the share that is done, and says whether it is time to save."""
        self._advance(share - self._shown)
        self._shown = share
        if time.monotonic() - self._saved < SAVE_EVERY_S:
            return False
        self._saved = time.monotonic()
        if not notes.is_watched():  # a log gets no bar
            notes.say(f"{self._label}: {min(share, 1):.0%}, {detail}")
        return True


@contextlib.contextmanager
def paced(label: str, spent_s: float) -> Iterator[StepClock]:
    with notes.progress(label, 1.0) as advance:
        yield StepClock(label, spent_s, advance)
