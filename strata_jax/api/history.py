"""A conversation's turns. Each repeats most of the one before, so only what it changes is kept."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from strata_jax.models.state import Saved
from strata_jax.scheduling.request import Origin

_numbers = itertools.count()


def new_origin(length: int, saved: Saved) -> Origin:
    """Wrap exported state under a number of its own, so that the prefix cache takes it for no other."""
    return Origin(next(_numbers), length, saved)


def shortened(snapshot: Origin, length: int) -> Origin:
    """Let saved state stand for no more than `length` tokens."""
    return snapshot._replace(length=min(snapshot.length, length))


class Turn(NamedTuple):
    """A conversation after one turn. Its state is in the prefix cache, or else is computed again, to the same bits."""

    messages: tuple[dict[str, Any], ...]
    tokens: tuple[int, ...] = ()
    decoded: tuple[range, ...] = ()  # the positions of answers, which decoding computed and not prefill
    marks: tuple[int, ...] = ()  # positions from which the next turn can resume; the last ends the state
    snapshots: tuple[Origin, ...] = ()  # state from a saved file, for the first tokens; the longest is last

    def cut(self, length: int, *, can_cut_back: bool) -> "Turn":
        """Return the part of the turn's state that a prompt can reuse if it shares only `length` tokens.

        Recurrent state is known only where it was saved, and an answer that is not kept whole is prefilled.
        """
        if can_cut_back:
            decoded = [range(span.start, min(span.stop, length)) for span in self.decoded]
            snapshots = [shortened(snapshot, length) for snapshot in self.snapshots[-1:]]
        else:
            decoded = [span for span in self.decoded if span.stop <= length]
            snapshots = [snapshot for snapshot in self.snapshots if snapshot.length <= length]
        return self._replace(decoded=tuple(filter(None, decoded)), snapshots=tuple(snapshots))

    @property
    def origin(self) -> Origin | None:
        """The saved state from which a request for the next turn starts, if there is any."""
        return self.snapshots[-1] if self.snapshots and self.snapshots[-1].length else None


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
        """The length of the list that it makes."""
        return self.kept + len(self.added)

    def apply(self, items: list[Any]) -> None:
        items[self.kept :] = self.added


class Change(NamedTuple):
    """A `Turn`, with each field that grows given as a delta from the turn before."""

    messages: Delta
    tokens: Delta = Delta()
    decoded: Delta = Delta()
    marks: tuple[int, ...] = ()
    snapshots: tuple[Origin, ...] = ()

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
    """All the turns, from the conversation as it began. The last is at hand, and the others are rebuilt."""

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

    def __iter__(self) -> Iterator[Turn]:
        turn = _NOTHING
        for change in self.changes:
            yield (turn := _after(turn, [change]))
