"""A conversation as it stands after an answer, and the state that a saved one brings."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from strata_jax.models.state import DRAFTING, GROWING, Saved
from strata_jax.scheduling.request import Origin

_numbers = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """The state after `length` tokens. The keys and values of its parent's tokens are only in the parent."""

    parent: "Snapshot | None"
    length: int
    saved: Saved
    number: int = dataclasses.field(default_factory=_numbers.__next__)

    @functools.cached_property
    def whole(self) -> Saved:
        chain = [self]
        while chain[-1].parent:
            chain.append(chain[-1].parent)
        saved = self.saved
        if not all(saved.keys() <= link.saved.keys() for link in chain):  # MTP was on for only some turns
            saved = {key: array for key, array in saved.items() if not key.startswith(DRAFTING)}

        def joined(key: str) -> np.ndarray:
            return np.concatenate([link.saved[key] for link in reversed(chain)])

        return {key: joined(key) if key.endswith(GROWING) else array for key, array in saved.items()}


class Turn(NamedTuple):
    """It holds no state of its own: that is in the prefix cache, or else is computed again, to the same bits."""

    messages: tuple[dict[str, Any], ...]
    tokens: tuple[int, ...] = ()
    decoded: tuple[range, ...] = ()  # the positions that windows ran
    marks: tuple[int, ...] = ()  # from where a next turn can go on; the last is the end of the state
    # From a file, each with how many of `tokens` it stands for. The longest is last.
    snapshots: tuple[tuple[Snapshot, int], ...] = ()

    def cut(self, length: int, *, can_cut_back: bool) -> "Turn":
        """What is left for a prompt that shares only the first tokens.

        Recurrent state is known only where it was saved, and an answer that is not kept whole is read as a prompt.
        """
        if can_cut_back:
            decoded = [range(span.start, min(span.stop, length)) for span in self.decoded]
            snapshots = [(snapshot, min(used, length)) for snapshot, used in self.snapshots[-1:]]
        else:
            decoded = [span for span in self.decoded if span.stop <= length]
            snapshots = [(snapshot, used) for snapshot, used in self.snapshots if used <= length]
        return self._replace(decoded=tuple(filter(None, decoded)), snapshots=tuple(snapshots))

    @property
    def origin(self) -> Origin | None:
        if not self.snapshots:
            return None
        snapshot, length = self.snapshots[-1]
        return Origin(snapshot.number, length, snapshot.whole) if length else None
