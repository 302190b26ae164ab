"""Recording a model's hidden rows over the material, until the time, the material or the room is used up."""

import contextlib
import itertools
from collections.abc import Generator, Sequence
from typing import Protocol

import numpy as np

from strata_jax.base.errors import StrataError
from strata_jax.training.workspace import Recording, Role, Workspace, paced

MAX_DATA_BYTES = 2 << 30  # of hidden rows, which training holds in RAM
_HELD_OUT_SHARE = 0.2  # of the time, at most

Recordings = Generator[Recording, None, None]  # one for each prompt or passage, in their order


class Recorder(Protocol):
    def run_held_out(self) -> Recordings: ...

    def run_training(self, start: int) -> Recordings: ...


def _without_opening(before: Recording, sequence: Recording) -> Recording:
    """Drop the prefix that a sequence shares with the one before, such as the template's, but for its last row."""
    length = min(before.length, sequence.length)
    alike = (before.tokens[:length] == sequence.tokens[:length]) & (sequence.roles[:length] != Role.GENERATED)
    opening = np.count_nonzero(np.logical_and.accumulate(alike))
    return sequence.take(slice(max(0, opening - 1), None))


def _joined(sequences: Sequence[Recording]) -> Recording:
    parts = [sequences[0], *itertools.starmap(_without_opening, itertools.pairwise(sequences))]
    for part in parts:
        part.roles[0] = Role.FIRST
    recording = Recording.joined(parts)
    if not np.isfinite(recording.hidden).all():
        raise StrataError("the model's hidden rows are not finite; is its file damaged?")
    return recording


def _hold_out(teacher: Recorder, workspace: Workspace, budget_s: float) -> None:
    sequences = []
    with (
        paced("gathering data to hold out", 0) as clock,
        contextlib.closing(teacher.run_held_out()) as recordings,
    ):
        for recording in recordings:
            sequences.append(recording)
            clock.reach(clock.seconds / budget_s, f"{len(sequences)} sequences")
            if clock.seconds >= budget_s:
                break
    workspace.add(_joined(sequences), items=0, seconds=clock.seconds)


def gather(teacher: Recorder, workspace: Workspace, budget_s: float) -> None:
    """Record rows, going on from what the workspace has. However short the time, there is something to train on."""
    if not workspace.manifest.parts:
        _hold_out(teacher, workspace, _HELD_OUT_SHARE * budget_s)
    items, unsaved = workspace.manifest.items, list[Recording]()
    nbytes = sum(recording.hidden.nbytes for recording in workspace.training())

    def share(seconds: float) -> float:
        return max(seconds / budget_s, nbytes / MAX_DATA_BYTES)

    def save(seconds: float) -> None:
        sequences, unsaved[:] = unsaved[:], []
        if sequences:
            workspace.add(_joined(sequences), items, seconds)

    if nbytes and share(workspace.manifest.seconds) >= 1:
        return
    with paced("gathering data", workspace.manifest.seconds) as clock:
        try:
            with contextlib.closing(teacher.run_training(items)) as recordings:
                for recording in recordings:
                    unsaved.append(recording)
                    items, nbytes = items + 1, nbytes + recording.hidden.nbytes
                    if clock.reach(share(clock.seconds), f"{items} sequences"):
                        save(clock.seconds)
                    if share(clock.seconds) >= 1:
                        break
        finally:  # after Ctrl-C too
            save(clock.seconds)
