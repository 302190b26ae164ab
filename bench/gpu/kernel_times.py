"""The time in each kernel, from JAX's profiler.

Under the profiler XLA launches kernels one by one, not as CUDA graphs, so the gaps between them mean nothing.
"""

import collections
import dataclasses
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.profiler import ProfileData

from bench.harness import Table

# XLA numbers the copies of a kernel. The digit that ends a storage type's name, as in Q2_0, is no such number.
_COPY = re.compile(r"(?:(?<![Qq]\d)[._]+\d+)+$")
_LISTED = 12


@dataclasses.dataclass(frozen=True)
class KernelTime:
    name: str
    launches: int
    seconds: float


def _events(profile: ProfileData) -> Iterator[Any]:
    """What ran on the cards' streams, copies too; with no card, XLA's operations on the host."""
    cards = [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]
    for plane in cards or profile.planes:
        for line in plane.lines:
            if not cards:
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif line.name.startswith("Stream"):
                yield from line.events


def summarize(profile: ProfileData) -> list[KernelTime]:
    """Each kernel's launches and time, the longest first."""
    durations = collections.defaultdict(list)
    for event in _events(profile):
        durations[_COPY.sub("", event.name)].append(event.duration_ns)
    times = [KernelTime(name, len(each), sum(each) / 1e9) for name, each in durations.items()]
    return sorted(times, key=lambda time: -time.seconds)


def of(work: Callable[[], object]) -> list[KernelTime]:
    """Profile `work`, which must wait for its results."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False  # a stage's program is large, and only names are needed
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        return summarize(ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))))


def table(title: str, times: Sequence[KernelTime], repeats: int) -> Table:
    """The longest kernels, and then all together, for each of `repeats`."""
    yield [title, "Launches", "ms", "Share"]
    total = KernelTime("all kernels", sum(t.launches for t in times), sum(t.seconds for t in times))
    if not total.seconds:
        yield ["the profiler saw no kernel", "", "", ""]
        return
    for time in [*times[:_LISTED], total]:
        launches, ms = time.launches / repeats, 1e3 * time.seconds / repeats
        yield [time.name[:200], f"{launches:.0f}", f"{ms:.3f}", f"{time.seconds / total.seconds:.0%}"]
