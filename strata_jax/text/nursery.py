"""The process that forks the workers, so that none has to build the vocabulary, and that ends them.

Its standard input is a socket. That brings the tokenizer and the syntax, and then workers' numbers: with a socket to
start one, and without to end it. Nothing here may import JAX.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import struct
from collections.abc import Callable
from multiprocessing.connection import Connection

import psutil

from strata_jax.base.errors import StrataError
from strata_jax.text import worker
from strata_jax.text.grammar import Grammars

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
    workers = _Workers(lambda connection: worker.serve(connection, tokenizer, grammars, warnings))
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
