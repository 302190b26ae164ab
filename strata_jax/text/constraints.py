"""The engine's end of the processes in which grammars run. No call on the engine's thread waits for one."""

import _thread
import contextlib
import os
import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from strata_jax.base import pacing
from strata_jax.base.errors import ConstraintError, StrataError
from strata_jax.text import grammar
from strata_jax.text.calls.syntax import Syntax
from strata_jax.text.grammar import GrammarSpec, MaskRequest, NextTokens, ResponseFormat
from strata_jax.text.messages import Toolbox
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.text.worker import MAX_BYTES, ForkServer, Worker, WorkerDied

T = TypeVar("T")

_MAX_SECONDS = 10  # of CPU time, to compile a grammar or for one mask
_TOO_COSTLY = (
    f"it needs more than the limit of {_MAX_SECONDS} seconds for a step or {MAX_BYTES >> 20} MiB, "
    "or more memory than other large grammars leave"
)
_CLOSED = "the request has ended"


def waited(future: Future[T]) -> T:
    """Wait for a future, and return its result. Cancelling the caller's work ends the wait."""
    is_over = threading.Event()
    future.add_done_callback(lambda _: is_over.set())
    with pacing.interrupted_by(is_over.set):
        is_over.wait()
    return future.result()


class Constraint:
    """One compiled grammar, for all the answers that are held to it. A thread of its own talks to its worker."""

    def __init__(self, owner: "Constraints", key: Hashable, spec: GrammarSpec) -> None:
        self._owner, self.key, self._spec = owner, key, spec
        self.users = 0
        self._is_closed = False
        self._worker: Worker | None = None
        self._is_fresh = True  # its worker has computed no mask
        self._thread = ThreadPoolExecutor(1, "strata-constraint")
        self.warnings = self._thread.submit(self._compile)

    def _exchange(self, request: GrammarSpec | MaskRequest) -> Any:
        """Return the worker's reply. A worker that fails is given up."""
        assert self._worker
        try:
            return self._worker.ask(request, _MAX_SECONDS)
        except (StrataError, WorkerDied) as error:
            self._give_up()
            if self._is_closed or isinstance(error, WorkerDied):
                raise ConstraintError(_CLOSED if self._is_closed else _TOO_COSTLY) from None
            raise

    def _give_up(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.close()

    def _compile(self) -> list[str]:
        """Start a worker, and return the grammar's warnings."""
        if not self._is_closed:
            self._worker, self._is_fresh = Worker(self._owner.server), True
        if self._is_closed:  # perhaps before there was a worker to end
            raise StrataError(_CLOSED)
        try:
            return self._exchange(self._spec)
        except ConstraintError as error:
            raise StrataError(f"{self._spec[0].name or 'tools'} cannot be used: {error}") from None

    def _answer(self, request: MaskRequest) -> NextTokens:
        # Only a fresh worker's failure counts. So it follows from the tokens, and not from drafts or neighbours.
        if self._worker and not self._is_fresh:
            with contextlib.suppress(StrataError):
                return self._exchange(request)
        try:
            if self._worker is None:
                self._compile()
            self._is_fresh = False
            return self._exchange(request)
        except StrataError as error:
            raise ConstraintError(f"the constraint failed: {error}") from None

    def ask(self, request: MaskRequest) -> Future[NextTokens]:
        """Ask the worker without waiting. Requests are answered in order."""
        try:
            return self._thread.submit(self._answer, request)
        except RuntimeError:  # the engine has yet to hear that the request was cancelled
            ended: Future[NextTokens] = Future()
            ended.set_exception(StrataError(_CLOSED))
            return ended

    def release(self) -> None:
        """Undo one `Constraints.acquire`. It is safe in a finalizer."""
        self._owner.release(self)

    def close(self) -> None:
        """End the worker, whatever it is doing."""
        self._is_closed = True
        if worker := self._worker:
            worker.kill()
        # A finalizer can interrupt a thread that holds the lock which all executors share, or one of `threading`'s.
        with contextlib.suppress(RuntimeError):  # at exit, no thread starts
            _thread.start_new_thread(self._end_thread, ())

    def _end_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has ended already
            self._thread.submit(self._give_up)
        self._thread.shutdown(wait=False)


class Constraints:
    """The compiled grammars that one model's answers are using. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, syntax: Syntax | None) -> None:
        self.server = ForkServer(grammar.__name__, tokenizer, syntax, watches_memory=True)
        self._pid = os.getpid()
        self._in_use: dict[Hashable, Constraint] = {}
        self._counting = threading.RLock()  # a finalizer may release while this thread holds it

    def acquire(self, key: Hashable, wanted: ResponseFormat, toolbox: Toolbox | None) -> Constraint:
        """Return a constraint, once it is compiled. Those with one `key` are the same for as long as any is in use."""
        with self._counting:
            constraint = self._in_use.get(key) or Constraint(self, key, (wanted, toolbox))
            constraint.users += 1
            self._in_use[key] = constraint
        try:
            waited(constraint.warnings)
        except BaseException:
            constraint.release()
            raise
        return constraint

    def release(self, constraint: Constraint) -> None:
        """Count one user fewer, and close the constraint after its last."""
        if os.getpid() != self._pid:  # in a forked process, the workers are the parent's
            return
        with self._counting:
            constraint.users -= 1
            if not constraint.users:
                self._in_use.pop(constraint.key, None)
                constraint.close()

    def close(self) -> None:
        """End every worker, and the fork server."""
        for constraint in list(self._in_use.values()):
            constraint.close()
        self.server.close()
