"""Running the model over the material, until the time, the material or the room for rows is used up."""

import contextlib
from collections.abc import Generator
from typing import Protocol

import numpy as np

from strata_jax.base.errors import StrataError
from strata_jax.training.drafts.pace import paced
from strata_jax.training.drafts.recorder import Recorder
from strata_jax.training.drafts.trace import Trace
from strata_jax.training.drafts.workspace import Workspace

MAX_DATA_BYTES = 2 << 30  # of hidden rows, which training holds in RAM
_HELD_OUT_SHARE = 0.2  # of the time, at most

Run = Generator[None, None, None]  # yields as each prompt or passage is done


class Teacher(Protocol):
    recorder: Recorder

    def run_held_out(self) -> Run: ...

    def run_training(self, start: int) -> Run: ...


def _checked(trace: Trace) -> Trace:
    if not np.isfinite(trace.hidden).all():
        raise StrataError("the model's hidden rows are not finite; is its file damaged?")
    return trace


def _hold_out(teacher: Teacher, workspace: Workspace, budget_s: float) -> None:
    with paced("gathering data to hold out", 0) as pace, contextlib.closing(teacher.run_held_out()) as run:
        for done, _ in enumerate(run, 1):
            pace.reach(pace.seconds / budget_s, f"{done} sequences")
            if pace.seconds >= budget_s:
                break
    trace = teacher.recorder.take(unfinished=True)
    assert trace
    workspace.add(_checked(trace), items=0, seconds=pace.seconds)


def gather(teacher: Teacher, workspace: Workspace, budget_s: float) -> None:
    """Goes on from what the workspace has. However short the time, it leaves something to train on."""
    if not workspace.manifest.parts:
        _hold_out(teacher, workspace, _HELD_OUT_SHARE * budget_s)
    items = workspace.manifest.items
    stored = sum(trace.hidden.nbytes for trace in workspace.training())
    held_out = teacher.recorder.nbytes

    def share(seconds: float) -> float:
        nbytes = stored + teacher.recorder.nbytes - held_out
        return max(seconds / budget_s, nbytes / MAX_DATA_BYTES)

    def save(seconds: float, *, unfinished: bool) -> None:
        if trace := teacher.recorder.take(unfinished=unfinished):
            workspace.add(_checked(trace), items, seconds)

    if stored and share(workspace.manifest.seconds) >= 1:
        return
    with paced("gathering data", workspace.manifest.seconds) as pace:
        try:
            with contextlib.closing(teacher.run_training(items)) as run:
                for _ in run:
                    items += 1
                    if pace.reach(share(pace.seconds), f"{items} sequences"):
                        save(pace.seconds, unfinished=False)
                    if share(pace.seconds) >= 1:
                        break
        finally:  # after Ctrl-C too
            save(pace.seconds, unfinished=True)
