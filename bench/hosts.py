"""What a hand-over between two processes costs on loopback, for rows as wide as Qwen3.8-Flash-Next's.

Each figure is half a round trip, from an array in one process to an array in the other. A real network adds
its own latency, and caps the rate.
"""

import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bench import measure
from bench.cpu.servers import HOST, free_port
from bench.harness import Command, Report, Table
from strata_jax import StrataError
from strata_jax.distributed.peers import Peers

_WIDTH = 10240
_MESSAGES = {
    "token ids": ((8,), np.int32),
    "a window": ((8, _WIDTH), np.float32),
    "a chunk": ((512, _WIDTH), np.float32),
}


def free_address() -> str:
    return f"{HOST}:{free_port()}"


def run_together(commands: Sequence[Sequence[str]], seconds: float) -> list[int]:
    """Run the commands at once and return their exit codes. gRPC would send even loopback through a proxy."""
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
        peers.receive(name, 1, np.ndarray)
    else:
        peers.send(name, 0, peers.receive(name, 0, np.ndarray))


def _table(repeats: int) -> Table:
    peers = Peers()
    yield ["Message", "Bytes", "Route", "ms", "MB/s"]
    for name, (shape, dtype) in _MESSAGES.items():
        array = np.random.default_rng(0).normal(size=shape).astype(dtype)
        trips = [functools.partial(_round_trip, peers, f"{name} {i}", array) for i in range(repeats + 1)]
        before = peers.bytes_pulled
        _, *ms = (measure.seconds(trip) / 2 * 1e3 for trip in trips)
        route = "data path" if peers.bytes_pulled > before else "store"
        rate = array.nbytes / statistics.median(ms) / 1e3
        yield [name, f"{array.nbytes:,}", route, measure.spread(ms, 2), f"{rate:.0f}"]
    peers.close()


def _main(args: Any, report: Report) -> int:
    if args.rank is None:
        words = [sys.executable, "-m", "bench.hosts", *sys.argv[1:], f"--coordinator={free_address()}"]
        return int(any(run_together([[*words, f"--rank={rank}"] for rank in range(2)], seconds=600)))
    if not args.coordinator:
        raise StrataError("--rank needs --coordinator HOST:PORT")
    jax.distributed.initialize(args.coordinator, 2, args.rank, coordinator_bind_address=args.coordinator)
    table = list(_table(args.repeats))
    if args.rank == 0:
        report.show(table)
    return 0


if __name__ == "__main__":
    command = Command("bench.hosts", __doc__, repeats=50)
    command.add_argument("--rank", type=int, choices=[0, 1], help="be one of the two, on a real network")
    command.add_argument("--coordinator", help="HOST:PORT of rank 0, with --rank")
    command.run(_main)
