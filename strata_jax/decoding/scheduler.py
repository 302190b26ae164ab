"""The rules of speculative, pipelined decoding, as a pure state machine with no threads or devices.

A window starts with a token that has been chosen but not yet run, and goes on with drafts. The first
window in flight is confirmed. Each later one is a guess: that the window before it is accepted whole,
and that the model's next choice is this window's first token.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self


class Window(NamedTuple):
    start: int
    tokens: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Verdict(NamedTuple):
    tokens: tuple[int, ...]  # the accepted drafts, then the model's own next choice
    lost: int  # guessed windows to roll back


@dataclasses.dataclass(frozen=True)
class Schedule:
    depth: int  # most windows in flight
    committed: int  # positions that are final in every stage
    flight: tuple[Window, ...] = ()

    @property
    def has_room(self) -> bool:
        return len(self.flight) < self.depth

    @property
    def frontier(self) -> int:
        """Where the next window starts."""
        return self.flight[-1].stop if self.flight else self.committed

    def launch(self, tokens: Sequence[int]) -> Self:
        assert self.has_room and tokens
        return dataclasses.replace(self, flight=(*self.flight, Window(self.frontier, tuple(tokens))))

    def judge(self, choices: Sequence[int], *, spoil: bool = False) -> tuple[Self, Verdict]:
        """Settle the first window. `choices[i]` follows its row i; `spoil` loses even a right guess."""
        window, *guesses = self.flight
        rows = 1
        while rows < len(window.tokens) and window.tokens[rows] == choices[rows - 1]:
            rows += 1
        held = (
            guesses and not spoil and rows == len(window.tokens) and guesses[0].tokens[0] == choices[rows - 1]
        )
        after = dataclasses.replace(
            self, committed=window.start + rows, flight=tuple(guesses) if held else ()
        )
        return after, Verdict(tuple(choices[:rows]), 0 if held else len(guesses))

    def abandon(self) -> Self:
        return dataclasses.replace(self, flight=())
