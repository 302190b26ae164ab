"""Child processes with limits on time and memory, in which chat templates and grammars run.

Both are untrusted code, and neither Jinja nor llguidance can be interrupted or held to a time or a size.

A fork server is a new interpreter, which imports one module and calls its `prepare` to get a function that answers
requests. Each worker is a fork of that server, so it starts at once and shares what was prepared. The server's
standard input is a socket. That brings the arguments of `prepare`, and then workers' numbers: with a socket to start
one, and without to end it. Nothing that a server imports may import JAX.
"""

import collections
import contextlib
import gc
import importlib
import itertools
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

from strata_jax.base import pacing
from strata_jax.base.errors import StrataError

MAX_BYTES = 256 << 20  # of a worker, beyond what it begins with
NICENESS = 10  # with this, a worker gets about a tenth of a core beside the engine's threads

_LARGE_BYTES = 64 << 20  # of a worker. Far more than an agent's tools need
_MAX_LARGE_BYTES = 384 << 20  # of all such workers together, in a server that watches them
_WATCH_S = 0.05
_MOST_IDLE = 4  # workers in a pool
_NUMBER = struct.Struct("q")

# A terminal or a service manager signals the server too, while the engine still has answers to finish.
_PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
from strata_jax.text.worker import main
main(sys.argv[1])
"""
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # so that it can fork

_numbers = itertools.count()  # of workers


class WorkerDied(Exception):
    """A worker passed one of its limits, or was ended."""


class WorkerUnavailable(StrataError):
    """No worker could be started, which is no fault of a request's."""


def _unavailable(cause: str | None) -> WorkerUnavailable:
    return WorkerUnavailable(
        f"chat templates and grammars run in a child process, which cannot be started: {cause}; "
        "sys.executable must be a Python that can import strata_jax"
    )


class ForkServer:
    """The engine's end of a fork server for `module`. Any thread may use it.

    With `watches_memory`, the server also holds all of its large workers together to one limit.
    """

    def __init__(self, module: str, *args: object, watches_memory: bool = False) -> None:
        self._module, self._first_message = module, (args, watches_memory)
        self._starting = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None
        self.close: Callable[[], object] = lambda: None  # which ends the process and its workers

    def warm_up(self) -> None:
        """Start the process ahead of its first worker, which reports any failure."""
        with contextlib.suppress(OSError):
            self.connect()

    def connect(self) -> socket.socket:
        """Start the process unless it is running, and return its socket. This does not wait for `prepare`."""
        with self._starting:
            if self.process is None or self.process.poll() is not None:
                self.close()
                self._control, theirs = _socket_pair()
                path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
                with theirs:
                    self.process = subprocess.Popen(
                        [sys.executable or "", "-P", "-c", _PROGRAM, self._module],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        env=os.environ | _ONE_THREAD | path,
                    )
                self.close = weakref.finalize(self, _stop, self.process, self._control, os.getpid())
                with Connection(os.dup(self._control.fileno())) as first:
                    first.send(self._first_message)
            return self._control


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return two joined sockets that block, whatever default timeout the host program has set."""
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)
    return ends


def _stop(process: subprocess.Popen[bytes], control: socket.socket, owner_pid: int) -> None:
    with control:
        if os.getpid() == owner_pid:
            control.shutdown(socket.SHUT_WR)  # which a copy in a forked process would not prevent
            process.wait()


class Worker:
    """The engine's end of a new worker. One thread at a time asks it."""

    def __init__(self, server: ForkServer) -> None:
        self._message = _NUMBER.pack(next(_numbers))
        self._has_started = False
        self.is_deprioritized = False  # it has raised its own niceness, which cannot be undone
        try:
            self._control = server.connect()
            ours, theirs = _socket_pair()
            self.connection = Connection(ours.detach())
            with theirs:
                socket.send_fds(self._control, [self._message], [theirs.fileno()])
        except OSError as error:
            raise _unavailable(error.strerror) from None

    def ask(self, request: object, seconds: float) -> Any:
        """Return its reply, for which it has `seconds` of CPU time. A StrataError of its own is raised."""
        try:
            self._has_started = self._has_started or self.connection.recv()
            self.connection.send((request, seconds))
            reply, self.is_deprioritized = self.connection.recv()
        except (EOFError, OSError):
            raise WorkerDied if self._has_started else _unavailable("it exited at once") from None
        if isinstance(reply, StrataError):
            raise reply
        return reply

    def kill(self) -> None:
        """End it, whatever it is doing. Any thread may call this, and more than once."""
        with contextlib.suppress(OSError):  # the server has gone, and has ended it
            self._control.sendall(self._message)

    def close(self) -> None:
        """End it and free its socket. Only the thread that asks it may call this."""
        self.kill()
        self.connection.close()


class WorkerPool:
    """Workers for requests that stand alone. Each request has one to itself, so none waits for another."""

    def __init__(self, module: str) -> None:
        self.server = ForkServer(module)
        self._idle: collections.deque[Worker] = collections.deque()

    def _take(self) -> Worker:
        with contextlib.suppress(IndexError):  # none is left
            while (worker := self._idle.pop()).connection.poll():  # it has died, and its socket has ended
                worker.close()
            return worker
        return Worker(self.server)

    def ask(self, request: object, seconds: float) -> Any:
        """Ask an idle or a new worker, as `Worker.ask` does. Cancelling the caller's work ends the worker."""
        with contextlib.ExitStack() as on_error:
            worker = self._take()
            on_error.callback(worker.close)
            try:
                with pacing.interrupted_by(worker.kill):
                    reply = worker.ask(request, seconds)
            finally:
                pacing.checkpoint()  # a cancel that comes after this no longer reaches the worker
            if len(self._idle) < _MOST_IDLE and not worker.is_deprioritized:
                on_error.pop_all()
                self._idle.append(worker)
        return reply


# What follows runs in the child processes.


def _confine() -> None:
    """Limit this worker's memory, and keep it from dumping core."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        # llguidance's compiler recurses as deep as a grammar leads it, so the stack may have all of that memory.
        limits = {
            resource.RLIMIT_AS: psutil.Process().memory_info().vms + MAX_BYTES,
            resource.RLIMIT_STACK: MAX_BYTES,
        }
        for kind, wanted in limits.items():
            _, hard = resource.getrlimit(kind)
            resource.setrlimit(kind, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # if the machine runs out, it goes first


def _reply(answer: Callable[[Any], object], request: object, seconds: float) -> object:
    """Answer one request. After `seconds` of CPU time, the timer's signal ends the process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return answer(request)
    except StrataError as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _work(connection: Connection, answer: Callable[[Any], object], null: int) -> NoReturn:
    """Be a worker: say that it has started, and answer requests until the connection ends or a limit is passed."""
    try:
        os.close(0)
        os.dup2(null, 2)  # a panic in llguidance could quote a prompt
        _confine()
        niceness = os.nice(0)
        connection.send(True)
        while True:
            connection.send((_reply(answer, *connection.recv()), os.nice(0) > niceness))
    finally:
        os._exit(0)


def _end(worker: psutil.Process) -> None:
    """Kill and reap a worker. None is reaped before this, so its process id has stayed its own."""
    os.kill(worker.pid, signal.SIGKILL)
    os.waitpid(worker.pid, 0)


def _limit_total_memory(workers: dict[bytes, psutil.Process]) -> None:
    """End the newest of the large workers, until the others fit."""
    inherited, total = psutil.Process().memory_info().rss, 0
    for number, worker in list(workers.items()):
        with contextlib.suppress(psutil.ZombieProcess):
            own = worker.memory_info().rss - inherited
            if own > _LARGE_BYTES and total + own > _MAX_LARGE_BYTES:
                _end(workers.pop(number))
            elif own > _LARGE_BYTES:
                total += own


def main(module: str) -> None:
    """Be the fork server of a module, until the engine's end of the socket closes."""
    # What the host program ignores or blocks is inherited.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    null = os.open(os.devnull, os.O_WRONLY)  # first, so that no socket takes the number of a closed stderr
    control = socket.socket(fileno=0)
    with Connection(os.dup(0)) as first:
        args, watches_memory = first.recv()
    answer = importlib.import_module(module).prepare(*args)
    gc.freeze()  # or a collection would copy every page
    workers: dict[bytes, psutil.Process] = {}
    try:
        while True:
            is_watching = watches_memory and len(workers) > 1
            if is_watching:
                _limit_total_memory(workers)
            if not select.select([control], [], [], _WATCH_S if is_watching else None)[0]:
                continue
            number, descriptors, *_ = socket.recv_fds(control, _NUMBER.size, 1)
            if not number:
                return
            if descriptors:
                with Connection(descriptors[0]) as connection:
                    if (pid := os.fork()) == 0:
                        _work(connection, answer, null)
                workers[number] = psutil.Process(pid)
            elif number in workers:
                _end(workers.pop(number))
    finally:
        for worker in workers.values():
            _end(worker)
