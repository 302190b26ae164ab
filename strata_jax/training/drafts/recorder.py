"""Keeping the hidden rows of whatever an engine runs, so that no answer has to be read a second time."""

import itertools
import threading

import numpy as np
from jax import Array
from jaxtyping import Float

from strata_jax.decoding.batch import Tokens
from strata_jax.decoding.drafters import DraftSource, Lead, Proposal
from strata_jax.decoding.programs import jit_for
from strata_jax.decoding.stage import Stage, first_copy
from strata_jax.models.block import Connection, Residual
from strata_jax.ops.rows import Rows
from strata_jax.training.drafts.trace import Role, Trace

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
