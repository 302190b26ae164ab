"""Recording a model's hidden rows over the material, until the time, the material or the room is used up."""

import contextlib
import itertools
import threading
from collections.abc import Generator
from typing import Protocol

import numpy as np
from jax import Array
from jaxtyping import Float

from strata_jax.base.errors import StrataError
from strata_jax.drafting.drafters import DraftSource, Lead, Proposal
from strata_jax.kernels.rows import Rows
from strata_jax.models.layers.block import Connection, Residual
from strata_jax.runtime.programs import jit_for
from strata_jax.runtime.stage import Stage, first_copy
from strata_jax.scheduling.batch import Tokens
from strata_jax.training.workspace import Role, Trace, Workspace, paced

_LARGEST = np.finfo(np.float16).max


class Recorder(DraftSource):
    """It follows the model as a draft head would. The engine must draft nothing, so that every row is final."""

    def __init__(self, last: Stage) -> None:
        def connect(connection: Connection, hidden: Residual, rows: Rows) -> Float[Array, "T d"]:
            x, _ = connection(hidden, rows, last.kernels)
            return x.clip(-_LARGEST, _LARGEST).astype(np.float16)

        self._connect = jit_for(last.kernels, connect)
        self._connection = first_copy(last.part.head).connection
        self._lock = threading.Lock()  # `follow` runs on the loop's thread
        self._open: dict[int, list[Trace]] = {}  # by slot
        self._next_position: dict[int, int] = {}
        self._ended: list[Trace] = []
        self.nbytes = 0  # of all the hidden rows so far

    def propose(self, lead: Lead, limit: int) -> Proposal:
        return Proposal([])

    def follow(self, tokens: Tokens, hidden: Residual, rows: Rows) -> None:
        fields = rows.on_host
        roles = np.full(len(tokens), Role.READ if rows.prefill else Role.WRITTEN, np.int8)
        every = Trace(tokens, np.asarray(self._connect(self._connection, first_copy(hidden), rows)), roles)
        with self._lock:
            self.nbytes += every.hidden[: fields.count].nbytes
            for slot, group in itertools.groupby(range(fields.count), lambda row: int(fields.sequence[row])):
                run = np.fromiter(group, int)
                if fields.position[run[0]] != self._next_position.get(slot):
                    self._end(slot)
                self._open.setdefault(slot, []).append(every.take(run))
                self._next_position[slot] = fields.position[run[-1]] + 1

    def _end(self, slot: int) -> None:
        if runs := self._open.pop(slot, None):
            self._ended.append(Trace.joined(runs))

    def take(self, *, unfinished: bool) -> Trace | None:
        """The sequences since the last call. One is known to be finished when the next has taken its slot."""
        with self._lock:
            if unfinished:
                for slot in list(self._open):
                    self._end(slot)
            sequences, self._ended = self._ended, []
        if not sequences:
            return None
        parts = [sequences[0], *itertools.starmap(_without_opening, itertools.pairwise(sequences))]
        for part in parts:
            part.roles[0] = Role.FIRST
        return Trace.joined(parts)


def _without_opening(before: Trace, sequence: Trace) -> Trace:
    """A template starts every prompt alike, and those rows teach nothing twice. The last of them stays."""
    length = min(before.length, sequence.length)
    alike = (before.tokens[:length] == sequence.tokens[:length]) & (sequence.roles[:length] != Role.WRITTEN)
    opening = np.count_nonzero(np.logical_and.accumulate(alike))
    return sequence.take(slice(max(0, opening - 1), None))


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
