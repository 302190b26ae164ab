"""A conversation's state on the host, and how much of it a new prompt can use."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from strata_jax.api.runtime import Runtime
from strata_jax.decoding.pipeline import Pipeline
from strata_jax.models.delta_net import DeltaNet
from strata_jax.models.state import GROWING, Saved
from strata_jax.text.tokenizer import Tokenizer, token_bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """The state after `length` tokens. Keys and values before `since` are the parent's, so turns share them."""

    parent: "Snapshot | None"
    since: int
    length: int
    saved: Saved

    def whole(self) -> Saved:
        chain = [self]
        while chain[-1].parent:
            chain.append(chain[-1].parent)
        whole = {key: array for key, array in self.saved.items() if not key.endswith(GROWING)}
        for key in self.saved.keys() - whole.keys():
            if not all(key in link.saved for link in chain):  # MTP was on for only some of the turns
                return self._without_mtp().whole()
            parts = [
                parent.saved[key][: child.since - parent.since] for child, parent in itertools.pairwise(chain)
            ]
            whole[key] = np.concatenate([*reversed(parts), self.saved[key]])
        return whole

    def _without_mtp(self) -> "Snapshot":
        return dataclasses.replace(
            self, saved={key: array for key, array in self.saved.items() if not key.startswith("mtp")}
        )


def splice(tokenizer: Tokenizer, old: Sequence[int], new: Sequence[int]) -> tuple[list[int], int]:
    """`new`, spelled as in `old` for as long as they are the same text; and how many tokens that is.

    A model may write a word in other tokens than the tokenizer would.
    """
    i = j = 0
    shared, ahead, behind = (0, 0), b"", b""
    while ahead.startswith(behind) or behind.startswith(ahead):
        if ahead == behind:
            shared, ahead, behind = (i, j), b"", b""
        if len(ahead) <= len(behind) and i < len(old) and old[i] < len(tokenizer):
            ahead, i = ahead + token_bytes(tokenizer, old[i]), i + 1
        elif len(ahead) > len(behind) and j < len(new):
            behind, j = behind + token_bytes(tokenizer, new[j]), j + 1
        else:
            break
    return [*old[: shared[0]], *new[shared[1] :]], shared[0]


class TurnRecall:
    """Picks the snapshot that a turn starts from, and takes those that later turns may start from."""

    def __init__(self, runtime: Runtime, snapshots: Sequence[Snapshot], shared: int, boundary: int) -> None:
        """The prompt's first `shared` tokens are those of the snapshots. A later turn may differ from `boundary` on."""
        model, self._runtime = runtime.pipeline.model, runtime
        # Keys and values can be cut back to any length. Anything else is only known where it was saved.
        exact = bool(model.ngrams or model.mtp) or any(
            isinstance(b.mixer, DeltaNet) or b.mixer.indexer for b in model.blocks
        )
        self.snapshots = [snapshot for snapshot in snapshots if snapshot.length <= shared or not exact]
        self._base = self.snapshots[-1] if self.snapshots else None
        self.reused = self._length = min(self._base.length, shared) if self._base else 0
        self.pause = boundary if exact and boundary > self.reused else None
        if not exact:
            self.snapshots = []

    def restore(self, pipeline: Pipeline) -> None:
        if self._base and self._base is not self._runtime.resting:
            pipeline.load(self._base.whole(), self.reused)

    def record(self, pipeline: Pipeline, length: int) -> Snapshot:
        self._base = Snapshot(self._base, self._length, length, pipeline.save(self._length, length))
        self._length = length
        self.snapshots.append(self._base)
        return self._base
