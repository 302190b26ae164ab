"""The engine's end of the processes in which grammars run. No call on the engine's thread waits for one."""

import _thread
import contextlib
import itertools
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from strata_jax.base import jax_settings, pacing
from strata_jax.base.errors import ConstraintError, StrataError
from strata_jax.text.calls.syntax import Syntax
from strata_jax.text.grammar import ResponseFormat
from strata_jax.text.messages import Toolbox
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.text.worker import MAX_BYTES, MAX_SECONDS, NUMBER, Outlook, Question

T = TypeVar("T")

# A terminal or a service manager signals it too, while the engine still has answers to finish.
# The package's own `__init__` is not run, since it imports JAX.
_PROGRAM = """
import importlib.util, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.modules["strata_jax"] = importlib.util.module_from_spec(importlib.util.find_spec("strata_jax"))
importlib.import_module("strata_jax.text.worker").main()
"""
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # so that it can fork
_TOO_COSTLY = (
    f"it needs more than the limit of {MAX_SECONDS} seconds for a step or {MAX_BYTES >> 20} MiB, "
    "or more memory than other large grammars leave"
)
_CLOSED = "the request has ended"

_numbers = itertools.count()  # of workers


def waited(future: Future[T]) -> T:
    """Its result. Cancelling the caller's work ends the wait."""
    is_over = threading.Event()
    future.add_done_callback(lambda _: is_over.set())
    with pacing.interrupted_by(is_over.set):
        is_over.wait()
    return future.result()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """They block, whatever default timeout the host program has set."""
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)
    return ends


class _Nursery:
    """The process that forks the workers, as the engine sees it."""

    def __init__(self, tokenizer: Tokenizer, syntax: Syntax | None) -> None:
        self._control, theirs = _socket_pair()
        environment = (
            os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        )
        with theirs:
            command = [sys.executable, "-P", "-c", _PROGRAM]
            self.process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment
            )
        self.close = weakref.finalize(self, _end, self.process, self._control)
        with Connection(os.dup(self._control.fileno())) as first:
            first.send((tokenizer, syntax))

    def tell(self, number: int, *sockets: socket.socket) -> None:
        """To fork a worker for a socket, or with none to end it."""
        socket.send_fds(self._control, [NUMBER.pack(number)], [each.fileno() for each in sockets])


def _end(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    with control:
        if not jax_settings.is_inherited():
            control.shutdown(socket.SHUT_WR)  # which a copy in a forked process would not prevent
            process.wait()


class _Worker:
    def __init__(self, nursery: _Nursery) -> None:
        self._nursery, self._number = nursery, next(_numbers)
        ours, theirs = _socket_pair()
        self.connection = Connection(ours.detach())
        self.is_fresh = True  # it has had no question
        with theirs:
            nursery.tell(self._number, theirs)

    def end(self) -> None:
        """Whatever it is doing. Any thread may call it, and more than once."""
        with contextlib.suppress(OSError):  # the nursery has gone, and has ended it
            self._nursery.tell(self._number)


class Constraint:
    """One compiled grammar, for all the answers that are held to it. A thread of its own talks to its worker."""

    def __init__(
        self, owner: "Constraints", key: Hashable, wanted: ResponseFormat, toolbox: Toolbox | None
    ) -> None:
        self._owner, self.key, self._recipe = owner, key, (wanted, toolbox)
        self._name = wanted.name or "tools"
        self.users = 0
        self._is_closed = False
        self._worker: _Worker | None = None
        self._thread = ThreadPoolExecutor(1, "strata-constraint")
        self.warnings = self._thread.submit(self._compile)

    def _exchange(self, message: object) -> Any:
        """A worker that fails is given up."""
        assert self._worker
        try:
            self._worker.connection.send(message)
            reply = self._worker.connection.recv()
        except (EOFError, OSError):
            reply = ConstraintError(_CLOSED if self._is_closed else _TOO_COSTLY)
        if isinstance(reply, StrataError):
            self._give_up()
            raise reply
        return reply

    def _give_up(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.end()
            worker.connection.close()

    def _compile(self) -> list[str]:
        if not self._is_closed:
            self._worker = _Worker(self._owner.start())
        if self._is_closed:  # perhaps before there was a worker to end
            raise StrataError(_CLOSED)
        try:
            return self._exchange(self._recipe)
        except ConstraintError as error:
            raise StrataError(f"{self._name} cannot be used: {error}") from None

    def _answer(self, question: Question) -> Outlook:
        """Only a fresh worker's failure counts. So it follows from the tokens, and not from drafts or neighbours."""
        if self._worker and not self._worker.is_fresh:
            with contextlib.suppress(StrataError):
                return self._exchange(question)
        try:
            if self._worker is None:
                self._compile()
            assert self._worker
            self._worker.is_fresh = False
            return self._exchange(question)
        except StrataError as error:
            raise ConstraintError(f"the constraint failed: {error}") from None

    def ask(self, question: Question) -> Future[Outlook]:
        """Questions are answered in order."""
        try:
            return self._thread.submit(self._answer, question)
        except RuntimeError:  # the engine has yet to hear that the request was cancelled
            ended: Future[Outlook] = Future()
            ended.set_exception(StrataError(_CLOSED))
            return ended

    def release(self) -> None:
        """Once for each `Constraints.acquire`. It is safe in a finalizer."""
        self._owner.release(self)

    def close(self) -> None:
        """Ends the worker, whatever it is doing."""
        self._is_closed = True
        if worker := self._worker:
            worker.end()
        # A finalizer can interrupt a thread that holds the lock which all executors share, or one of `threading`'s.
        with contextlib.suppress(RuntimeError):  # at exit, no thread starts
            _thread.start_new_thread(self._end_thread, ())

    def _end_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has ended already
            self._thread.submit(self._give_up)
        self._thread.shutdown(wait=False)


class Constraints:
    """For one model. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, syntax: Syntax | None) -> None:
        self._model = tokenizer, syntax
        self._nursery: _Nursery | None = None
        self._starting = threading.Lock()
        self._in_use: dict[Hashable, Constraint] = {}
        self._counting = threading.RLock()  # a finalizer may release while this thread holds it

    def start(self) -> _Nursery:
        """The first constraint does this too. It returns before the vocabulary is built."""
        with self._starting:
            if self._nursery is None or self._nursery.process.poll() is not None:
                self._nursery = _Nursery(*self._model)
            return self._nursery

    def acquire(self, key: Hashable, wanted: ResponseFormat, toolbox: Toolbox | None) -> Constraint:
        """Waits until it is compiled. Those with one `key` are the same for as long as any is in use."""
        with self._counting:
            constraint = self._in_use.get(key) or Constraint(self, key, wanted, toolbox)
            constraint.users += 1
            self._in_use[key] = constraint
        try:
            waited(constraint.warnings)
        except BaseException:
            constraint.release()
            raise
        return constraint

    def release(self, constraint: Constraint) -> None:
        if jax_settings.is_inherited():
            return
        with self._counting:
            constraint.users -= 1
            if not constraint.users:
                self._in_use.pop(constraint.key, None)
                constraint.close()

    def close(self) -> None:
        for constraint in list(self._in_use.values()):
            constraint.close()
        if self._nursery:
            self._nursery.close()
