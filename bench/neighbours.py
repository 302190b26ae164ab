"""What one client's costly requests take from another's rate, and from the server's memory. Linux only."""

import contextlib
import http.client
import itertools
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from bench.cpu import servers
from bench.harness import Command, Table

_KEY = "bench"
_CONTEXT = 4096
_MOST_BYTES = 4 << 30  # beyond the idle server's. Then it is killed, to spare the machine
_SETTLE_S = 1
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_ASK = {
    "messages": [{"role": "user", "content": "Write."}],
    "chat_template_kwargs": {"enable_thinking": False},
}

_Costly = Callable[[int, float], str]  # takes a port and the time to stop, and returns the first outcome


def _posting(path: str, body: dict[str, Any]) -> _Costly:
    """A client that posts one request after another, and abandons the last."""
    data = json.dumps(body, separators=(",", ":")).encode()

    def post(port: int, until: float) -> str:
        outcomes = []
        while (began := time.monotonic()) < until:
            with (
                contextlib.suppress(OSError),
                servers.request(port, path, data, key=_KEY, timeout=until - began) as reply,
            ):
                reply.read()
                outcomes.append(f"{reply.status} after {time.monotonic() - began:.2f} s")
        return outcomes[0] if outcomes else "abandoned"

    return post


def _holding(count: int, data: bytes) -> _Costly:
    """A client that opens `count` connections, each of which sends `data` and then nothing."""

    def hold(port: int, until: float) -> str:
        with contextlib.ExitStack() as peers:
            for _ in itertools.takewhile(lambda _: time.monotonic() < until, range(count)):
                with contextlib.suppress(OSError):
                    peers.enter_context(socket.create_connection((servers.HOST, port), 5)).sendall(data)
            time.sleep(max(0, until - time.monotonic()))
        return "held"

    return hold


def _costly(times: int) -> Iterator[tuple[str, _Costly]]:
    """Each costly client with its name, at `times` its usual size."""
    size, ordinary = times * 2_000_000, {"prompt": "Write.", "max_tokens": 64, "ignore_eos": True}
    unfinished = b"GET /health HTTP/1.1\r\nHost: localhost\r\nContent-Length: 30000001\r\n\r\n"
    yield "an ordinary client", _posting(_COMPLETIONS, ordinary)
    yield f"{800 * times:,} silent connections", _holding(800 * times, b"")
    yield f"{20 * times} keyless bodies of 30 MB", _holding(20 * times, unfinished + b" " * 30_000_000)
    yield f"a prompt of floats, {size // 10**6} MB", _posting(_COMPLETIONS, {"prompt": [0.5] * (size // 4)})
    empty = [{"role": "user", "content": ""}] * (size // 29)
    yield f"empty messages, {size // 10**6} MB", _posting(_CHAT, {"messages": empty})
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


def _stream(port: int, arrivals: list[float], over: threading.Event) -> None:
    """Be the bystander: stream one answer after another, and note when each token arrives."""
    body = {"prompt": "Once", "max_tokens": 256, "ignore_eos": True, "logprobs": 0, "seed": 0, "stream": True}
    while not over.is_set():
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            servers.request(port, _COMPLETIONS, body, key=_KEY) as reply,
        ):
            for line in reply:
                if line.startswith(b"data: {"):
                    arrivals.append(time.monotonic())


def _bytes_of(server: psutil.Process) -> int:
    """The memory of the server and its workers, whose shared pages count once."""
    total = server.memory_info().rss
    for child in server.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_full_info().pss
    return total


def _trial(
    server: servers.Server, arrivals: list[float], costly: _Costly, seconds: float, idle: int
) -> list[object]:
    """Run one costly client beside the bystander, and return the cells of its row."""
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
    before = [at for at in arrivals if began - seconds / 2 <= at < began]
    during = [at for at in arrivals if began <= at < began + seconds]
    share = len(during) / max(2 * len(before), 1)
    pause_s = max(later - earlier for earlier, later in itertools.pairwise([began, *during, began + seconds]))
    return [outcome.result(), f"{share:.2f}", f"{pause_s:.2f}", peak // 10**6]


def _table(args: Any) -> Table:
    yield ["Beside", "Its first reply", "Share of the rate", "Longest pause, s", "More memory, MB"]
    flags = ["--model", args.model, "--context", _CONTEXT, "--draft", "none", "--api-key", _KEY]
    arrivals: list[float] = []
    over = threading.Event()
    with servers.started([*servers.OURS, *flags]) as server:
        threading.Thread(target=_stream, args=(server.port, arrivals, over), daemon=True).start()
        time.sleep(2 * args.seconds)  # for weights to be paged in and repacked
        idle = _bytes_of(psutil.Process(server.pid))
        for name, costly in _costly(args.times):
            yield [name, *_trial(server, arrivals, costly, args.seconds, idle)]
        over.set()


if __name__ == "__main__":
    command = Command("bench.neighbours", __doc__)
    command.add_argument("--model", required=True, help="a GGUF file")
    command.add_argument("--times", type=int, default=1, help="multiplies the size of each costly request")
    command.add_argument("--seconds", type=float, default=6, help="for which each is repeated")
    command.run(lambda args, report: report.show(_table(args)))
