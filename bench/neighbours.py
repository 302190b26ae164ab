"""What one client's costly requests take from another's rate, and from the server's memory. Linux only."""

import contextlib
import http.client
import itertools
import json
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import psutil

from bench import measure, servers
from bench.sections import Table, show
from strata_jax.base import machine
from strata_jax.cli import flags as cli

_KEY = "bench"
_CONTEXT = 4096
_MOST_BYTES = 4 << 30  # beyond the idle server's. Then it is killed, to spare the machine
_SETTLE_S = 1
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_ASK = {
    "messages": [{"role": "user", "content": "Write."}],
    "chat_template_kwargs": {"enable_thinking": False},
}

_Costly = Callable[[int, float], str]  # of a port, and when to stop. It gives the first outcome


def _head(method: str, path: str, length: int, key: str = _KEY) -> bytes:
    fields = f"Host: localhost\r\nAuthorization: Bearer {key}\r\nContent-Length: {length}"
    return f"{method} {path} HTTP/1.1\r\n{fields}\r\n\r\n".encode()


def _posting(path: str, body: dict[str, Any]) -> _Costly:
    """One request after another. The last is abandoned."""
    data = json.dumps(body, separators=(",", ":")).encode()

    def post(port: int, until: float) -> str:
        outcomes = []
        while (began := time.monotonic()) < until:
            with (
                contextlib.suppress(OSError),
                socket.create_connection((servers.HOST, port), until - began) as peer,
            ):
                peer.sendall(_head("POST", path, len(data)) + data)
                with contextlib.closing(http.client.HTTPResponse(peer)) as reply:
                    reply.begin()
                    reply.read()
                outcomes.append(f"{reply.status} after {time.monotonic() - began:.2f} s")
        return outcomes[0] if outcomes else "abandoned"

    return post


def _holding(count: int, data: bytes) -> _Costly:
    """So many connections, each of which sends this and then nothing."""

    def hold(port: int, until: float) -> str:
        with contextlib.ExitStack() as peers:
            for _ in itertools.takewhile(lambda _: time.monotonic() < until, range(count)):
                with contextlib.suppress(OSError):
                    peers.enter_context(socket.create_connection((servers.HOST, port), 5)).sendall(data)
            time.sleep(max(0, until - time.monotonic()))
        return "held"

    return hold


def _costly(times: int) -> Iterator[tuple[str, _Costly]]:
    """At so many times their usual size."""
    size, body = times * 2_000_000, b" " * 30_000_000
    yield (
        "an ordinary client",
        _posting(_COMPLETIONS, {"prompt": "Write.", "max_tokens": 64, "ignore_eos": True}),
    )
    yield f"{800 * times:,} silent connections", _holding(800 * times, b"")
    yield (
        f"{20 * times} keyless bodies of 30 MB",
        _holding(20 * times, _head("GET", "/health", len(body) + 1, "") + body),
    )
    yield f"a prompt of floats, {size // 10**6} MB", _posting(_COMPLETIONS, {"prompt": [0.5] * (size // 4)})
    yield (
        f"empty messages, {size // 10**6} MB",
        _posting(_CHAT, {"messages": [{"role": "user", "content": ""}] * (size // 29)}),
    )
    yield f"a stop list, {size // 10**6} MB", _posting(_CHAT, _ASK | {"stop": ["a"] * (size // 4)})
    yield f"text to tokenize, {size // 10**6} MB", _posting("/tokenize", {"prompt": "a b " * (size // 4)})
    regex = f"(a{{1000}}){{{1000 * times}}}"
    yield f"the regex {regex}, n 8", _posting(_CHAT, _ASK | {"regex": regex, "n": 8})
    regex = rf"(\w{{1,30}}\s?){{1,{30 * times}}}"
    yield f"the regex {regex}", _posting(_CHAT, _ASK | {"regex": regex})
    grammar = 'start: x "\\u0001\\u0002"\nx: x x | /(?s:.)/'
    yield f"an ambiguous grammar, n {times}", _posting(_CHAT, _ASK | {"grammar": grammar, "n": times})
    grammar = "root ::= " + '"a"? ' * 4500 * times + 'x\nx ::= "(" x ")" | "a"'
    yield f"a grammar of {4500 * times:,} options", _posting(_CHAT, _ASK | {"grammar": grammar})
    many = {"prompt": "Write.", "n": 12 * times, "max_tokens": 32, "ignore_eos": True}
    yield f"n {12 * times}, with 100 top_logprobs", _posting(_COMPLETIONS, many | {"logprobs": 100})


class _Bystander:
    """A client that streams one answer after another."""

    def __init__(self, port: int) -> None:
        self._port, self._is_over = port, False
        self.arrivals: list[float] = []  # of tokens

    def run(self) -> None:
        body = {
            "prompt": "Once",
            "max_tokens": 256,
            "ignore_eos": True,
            "logprobs": 0,
            "seed": 0,
            "stream": True,
        }
        while not self._is_over:
            connection = http.client.HTTPConnection(servers.HOST, self._port)
            with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
                connection.request("POST", _COMPLETIONS, json.dumps(body), {"x-api-key": _KEY})
                for line in itertools.takewhile(lambda _: not self._is_over, connection.getresponse()):
                    if line.startswith(b"data: {"):
                        self.arrivals.append(time.monotonic())

    def stop(self) -> None:
        self._is_over = True

    def between(self, start: float, stop: float) -> list[float]:
        return [at for at in self.arrivals if start <= at < stop]


def _bytes_of(server: psutil.Process) -> int:
    """With its workers, whose shared pages count once."""
    total = server.memory_info().rss
    for child in server.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_full_info().pss
    return total


class _Trial(NamedTuple):
    outcome: str
    share: float  # of the bystander's rate just before
    pause_s: float  # its longest
    more_bytes: int


def _trial(
    server: servers.Server, bystander: _Bystander, costly: _Costly, seconds: float, idle: int
) -> _Trial:
    process, peak = psutil.Process(server.pid), 0
    began = time.monotonic() + _SETTLE_S + seconds / 2

    def later() -> str:
        time.sleep(began - time.monotonic())
        return costly(server.port, began + seconds)

    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(later)
        while not outcome.done():  # from the start, since watching takes some of the processor too
            peak = max(peak, _bytes_of(process) - idle)
            if peak > _MOST_BYTES:
                process.kill()
            time.sleep(0.05)
    before, during = bystander.between(began - seconds / 2, began), bystander.between(began, began + seconds)
    pause_s = max(later - earlier for earlier, later in itertools.pairwise([began, *during, began + seconds]))
    return _Trial(outcome.result(), len(during) / max(2 * len(before), 1), pause_s, peak)


def beside_costly_requests(server: servers.Server, times: int, seconds: float) -> Table:
    yield ["Beside", "Its first reply", "Share of the rate", "Longest pause, s", "More memory, MB"]
    bystander = _Bystander(server.port)
    threading.Thread(target=bystander.run, daemon=True).start()
    try:
        time.sleep(2 * seconds)  # for weights to be paged in and repacked
        idle = _bytes_of(psutil.Process(server.pid))
        for name, costly in _costly(times):
            trial = _trial(server, bystander, costly, seconds, idle)
            yield [
                name,
                trial.outcome,
                f"{trial.share:.2f}",
                f"{trial.pause_s:.2f}",
                trial.more_bytes // 10**6,
            ]
    finally:
        bystander.stop()


def _main(args: Any) -> None:
    print(measure.machine(machine.usable_cores()), "\n")
    flags = ["--model", args.model, "--context", _CONTEXT, "--draft", "none", "--api-key", _KEY]
    with servers.started([sys.executable, "-m", "strata_jax.serve", *flags]) as server:
        show(beside_costly_requests(server, args.times, args.seconds))


if __name__ == "__main__":
    parser = cli.Parser("bench.neighbours", __doc__)
    parser.add_argument("--model", required=True, help="a GGUF file")
    parser.add_argument("--times", type=int, default=1, help="multiplies the size of each costly request")
    parser.add_argument("--seconds", type=float, default=6, help="for which each is repeated")
    cli.run(_main, parser)
