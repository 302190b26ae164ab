"""The processes in which grammars run, and the one that forks them. Nothing here may import JAX."""

import contextlib
import gc
import os
import resource
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import psutil

from strata_jax.base.errors import StrataError
from strata_jax.text.grammar import Grammars, Matcher, cause
from strata_jax.text.tokenizer import Tokenizer

# The process in which one grammar runs. Nothing here may import JAX.
#
# A grammar is a stranger's program, and llguidance can be neither interrupted nor held to a time or a size.

MAX_SECONDS = 10  # of a processor's time, to compile a grammar or for one mask
MAX_BYTES = 256 << 20  # beyond what the process begins with
MAX_FORCED = 1 << 16  # bytes in a row that leave no choice. Each mask among them tokenizes all the rest

_MOST_WALKERS = 32  # one that is forgotten starts again
_MOST_DRAFTS = 16
_NICENESS = 10  # beside the engine's threads, it gets about a tenth of a core


class Question(NamedTuple):
    walker: int  # equal for the questions of one answer
    tokens: bytes  # all that the grammar has taken, as int32


class Outlook(NamedTuple):
    """What may follow some tokens. It is empty if the grammar does not allow them."""

    mask: bytes = b""
    forced: tuple[int, ...] = ()


def _outlook(matcher: Matcher) -> Outlook:
    if len(matcher.compute_ff_bytes()) > MAX_FORCED:
        raise StrataError(f"it leaves no choice for more than the limit of {MAX_FORCED:,} bytes in a row")
    outlook = Outlook(
        forced=tuple(matcher.compute_ff_tokens()[:_MOST_DRAFTS]), mask=matcher.compute_bitmask()
    )
    if matcher.is_error():
        raise StrataError(cause(matcher))
    return outlook


class _Walker:
    """A matcher that rolls back to where each question's tokens part from the last's."""

    def __init__(self, matcher: Matcher, tokenizer: Tokenizer) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer
        self._taken = np.zeros(0, np.int32)

    def _takes(self, token: int) -> bool:
        is_known = token < len(self._tokenizer) and token not in self._tokenizer.stop_ids
        return is_known and bool(self._matcher.try_consume_tokens([token]))

    def after(self, tokens: np.ndarray) -> Outlook:
        length = min(len(tokens), len(self._taken))
        length = int(np.flatnonzero(np.append(tokens[:length] != self._taken[:length], True))[0])
        if length < len(self._taken):
            self._matcher.rollback(len(self._taken) - length)
        while length < len(tokens) and self._takes(int(tokens[length])):
            length += 1
        self._taken = tokens[:length]
        return _outlook(self._matcher) if length == len(tokens) or self._matcher.is_error() else Outlook()


def _confine() -> None:
    os.nice(_NICENESS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Rust's last words could quote a prompt
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        # The compiler recurses as deep as a grammar leads it, so the stack may have all of that memory.
        limits = {
            resource.RLIMIT_AS: pages * resource.getpagesize() + MAX_BYTES,
            resource.RLIMIT_STACK: MAX_BYTES,
        }
        for kind, wanted in limits.items():
            _, hard = resource.getrlimit(kind)
            resource.setrlimit(kind, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # if the machine runs out, it goes first


@contextlib.contextmanager
def _step(connection: Connection) -> Iterator[None]:
    """A refusal is sent in place of the reply. The timer's signal ends the process."""
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    try:
        yield
    except StrataError as error:
        connection.send(error)
        raise


def serve(connection: Connection, tokenizer: Tokenizer, grammars: Grammars, warnings: list[str]) -> NoReturn:
    """It is sent a format and a toolbox, and replies with warnings. Then each question gets an outlook."""
    _confine()
    wanted, toolbox = connection.recv()
    with _step(connection):
        fresh = grammars.matcher(wanted, toolbox)
        assert fresh
        try:
            _outlook(fresh)  # every copy gains by this
        except StrataError as error:
            raise StrataError(f"{wanted.name or 'tools'} cannot be used: {error}") from None
        connection.send(warnings)
    walkers: dict[int, _Walker] = {}  # the one that was asked longest ago first
    while True:
        number, tokens = connection.recv()
        with _step(connection):
            walkers[number] = (
                walkers.pop(number) if number in walkers else _Walker(fresh.deep_copy(), tokenizer)
            )
            if len(walkers) > _MOST_WALKERS:
                del walkers[next(iter(walkers))]
            connection.send(walkers[number].after(np.frombuffer(tokens, np.int32)))


# The process that forks the workers, so that none has to build the vocabulary, and that ends them.
#
# Its standard input is a socket. That brings the tokenizer and the syntax, and then workers' numbers: with a socket to
# start one, and without to end it. Nothing here may import JAX.

NUMBER = struct.Struct("q")
LARGE_BYTES = 64 << 20  # of a worker. Far more than an agent's tools need
MAX_LARGE_BYTES = 384 << 20  # of all such workers together

_WATCH_S = 0.05


class _Workers:
    """None is reaped until it is ended here, so its process id stays its own."""

    def __init__(self, serve: Callable[[Connection], object]) -> None:
        self._serve = serve
        self.by_number: dict[int, psutil.Process] = {}

    def start(self, number: int, descriptor: int) -> None:
        with Connection(descriptor) as connection:
            if (pid := os.fork()) == 0:
                try:
                    os.close(0)
                    self._serve(connection)
                finally:
                    os._exit(0)
        self.by_number[number] = psutil.Process(pid)

    def end(self, number: int) -> None:
        if process := self.by_number.pop(number, None):
            os.kill(process.pid, signal.SIGKILL)
            os.waitpid(process.pid, 0)

    def thin_out(self) -> None:
        """Ends the newest of the large ones, until the others fit."""
        inherited, total = psutil.Process().memory_info().rss, 0
        for number, process in list(self.by_number.items()):
            with contextlib.suppress(psutil.ZombieProcess):
                own = process.memory_info().rss - inherited
                if own > LARGE_BYTES and total + own > MAX_LARGE_BYTES:
                    self.end(number)
                elif own > LARGE_BYTES:
                    total += own


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the host ignores it, children are reaped at once
    control = socket.socket(fileno=0)
    with Connection(os.dup(0)) as first:
        tokenizer, syntax = first.recv()
    warnings: list[str] = []
    grammars = Grammars(tokenizer, syntax, warnings.append)
    with contextlib.suppress(StrataError):  # each worker reports that
        grammars.warm_up()
    gc.freeze()  # or a collection would copy every page
    workers = _Workers(lambda connection: serve(connection, tokenizer, grammars, warnings))
    try:
        while True:
            if select.select([control], [], [], _WATCH_S if workers.by_number else None)[0]:
                message, descriptors, *_ = socket.recv_fds(control, NUMBER.size, 1)
                if not message:
                    return
                (number,) = NUMBER.unpack(message)
                if descriptors:
                    workers.start(number, descriptors[0])
                else:
                    workers.end(number)
            if len(workers.by_number) > 1:
                workers.thin_out()
    finally:
        for number in list(workers.by_number):
            workers.end(number)
