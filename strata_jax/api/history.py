"""All of a conversation's turns. Each repeats most of the one before, so only what it changes is kept."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from strata_jax.api.turn import Snapshot, Turn


class Delta(NamedTuple):
    """From one list to the next: the first `kept` items stay, and `added` replaces the rest."""

    kept: int = 0
    added: Sequence[Any] = ()

    @classmethod
    def between(cls, old: Sequence[Any], new: Sequence[Any]) -> Self:
        unequal = itertools.compress(itertools.count(), map(operator.ne, old, new))
        kept = next(unequal, min(len(old), len(new)))
        return cls(kept, new[kept:])

    @property
    def length(self) -> int:
        """Of the list that it makes."""
        return self.kept + len(self.added)

    def apply(self, items: list[Any]) -> None:
        items[self.kept :] = self.added


class Change(NamedTuple):
    """A `Turn`, with each field that grows given as an edit of the turn before."""

    messages: Delta
    tokens: Delta = Delta()
    decoded: Delta = Delta()
    marks: tuple[int, ...] = ()
    snapshots: tuple[tuple[Snapshot, int], ...] = ()

    @classmethod
    def between(cls, old: Turn, new: Turn) -> Self:
        return cls(
            Delta.between(old.messages, new.messages),
            Delta.between(old.tokens, new.tokens),
            Delta.between(old.decoded, new.decoded),
            new.marks,
            new.snapshots,
        )


def _after(turn: Turn, changes: Sequence[Change]) -> Turn:
    messages, tokens, decoded = list(turn.messages), list(turn.tokens), list(turn.decoded)
    for change in changes:
        change.messages.apply(messages)
        change.tokens.apply(tokens)
        change.decoded.apply(decoded)
    return Turn(tuple(messages), tuple(tokens), tuple(decoded), changes[-1].marks, changes[-1].snapshots)


_NOTHING = Turn(())


@dataclasses.dataclass(frozen=True)
class TurnHistory:
    """It has at least one turn: the conversation as it began. The last is at hand, and the others are rebuilt."""

    changes: tuple[Change, ...]
    last: Turn

    @classmethod
    def of(cls, turns: Iterable[Turn]) -> Self:
        pairs = itertools.pairwise(itertools.chain([_NOTHING], turns))
        return cls.of_changes(list(itertools.starmap(Change.between, pairs)))

    @classmethod
    def of_changes(cls, changes: Sequence[Change]) -> Self:
        return cls(tuple(changes), _after(_NOTHING, changes))

    def then(self, turn: Turn) -> Self:
        return type(self)((*self.changes, Change.between(self.last, turn)), turn)

    def first(self, count: int) -> Self:
        return self if count == len(self) else self.of_changes(self.changes[:count])

    def __len__(self) -> int:
        return len(self.changes)

    def __getitem__(self, index: int) -> Turn:
        return self.first(range(len(self))[index] + 1).last

    def __iter__(self) -> Iterator[Turn]:
        turn = _NOTHING
        for change in self.changes:
            yield (turn := _after(turn, [change]))
