"""What a hand-over between two processes costs on loopback, for rows as wide as Qwen3.8-Flash-Next's.

Each figure is half a round trip, from an array in one process to an array in the other. A real network adds
its own latency, and caps the rate.
"""

import functools
import os
import socket
import statistics
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bench import measure
from strata_jax.cli import flags
from strata_jax.distributed.peers import Peers

_WIDTH = 10240
_MESSAGES = {
    "token ids": ((8,), np.int32),
    "a window": ((8, _WIDTH), np.float32),
    "a chunk": ((512, _WIDTH), np.float32),
}


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def run_together(commands: Sequence[Sequence[str]], seconds: float) -> list[int]:
    """The exit codes. gRPC would send even loopback through a proxy, so they are given none."""
    env = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    processes = [subprocess.Popen(command, env=env | {"JAX_PLATFORMS": "cpu"}) for command in commands]
    try:
        return [process.wait(seconds) for process in processes]
    finally:
        for process in processes:
            process.kill()


def _round_trip(peers: Peers, name: str, array: np.ndarray) -> None:
    if jax.process_index() == 0:
        peers.send(name, 1, array)
        peers.receive(name, 1)
    else:
        peers.send(name, 0, peers.receive(name, 0))


def _measure(repeats: int) -> str:
    peers, rows = Peers(), []
    for name, (shape, dtype) in _MESSAGES.items():
        array = np.random.default_rng(0).normal(size=shape).astype(dtype)
        trips = [functools.partial(_round_trip, peers, f"{name} {i}", array) for i in range(repeats + 1)]
        before = peers.bytes_pulled
        _, *ms = (measure.seconds(trip) / 2 * 1e3 for trip in trips)
        route = "data path" if peers.bytes_pulled > before else "store"
        rate = array.nbytes / statistics.median(ms) / 1e3
        rows.append([name, f"{array.nbytes:,}", route, measure.spread(ms, 2), f"{rate:.0f}"])
    peers.close()
    return measure.markdown(["Message", "Bytes", "Route", "ms", "MB/s"], rows)


def _main(args: Any) -> int:
    if args.rank is None:
        command = [sys.executable, "-m", "bench.hosts", f"--repeats={args.repeats}"]
        command.append(f"--coordinator={free_address()}")
        codes = run_together([[*command, f"--rank={rank}"] for rank in range(2)], seconds=600)
        return 1 if any(codes) else 0
    jax.distributed.initialize(args.coordinator, 2, args.rank, coordinator_bind_address=args.coordinator)
    table = _measure(args.repeats)
    if args.rank == 0:
        print(table)
    return 0


def _parser() -> flags.Parser:
    parser = flags.Parser("bench.hosts", __doc__)
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument(
        "--rank", type=int, choices=[0, 1], help="be one of the two, to measure a real network"
    )
    parser.add_argument("--coordinator", help="HOST:PORT of rank 0, with --rank")
    return parser


if __name__ == "__main__":
    flags.run(_main, _parser())
