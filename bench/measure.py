"""Timing helpers that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from strata_jax import Result

T = TypeVar("T")


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the range."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def alternate(arms: Mapping[str, Callable[[], T]], repeats: int) -> dict[str, list[T]]:
    """After a warm-up, run the arms in turn, in reverse order every other time: machines drift."""
    results: dict[str, list[T]] = {name: [] for name in arms}
    for repeat in range(repeats + 1):
        for name in list(arms)[:: -1 if repeat % 2 else 1]:
            results[name].append(arms[name]())
    return {name: runs[1:] for name, runs in results.items()}


def median_rate(results: Iterable[Result], phase: str = "decode") -> float:
    return float(statistics.median(result.timings[f"{phase}_tok_s"] for result in results))


def random_ids(count: int, vocabulary: int) -> list[int]:
    return list(np.random.default_rng(0).integers(100, vocabulary - 100, count).tolist())


def bandwidth(threads: int, size: int = 1 << 30) -> float:
    """The best of five reads of memory, in GB/s."""
    parts = np.array_split(np.ones(size // 4, np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:
        return size / min(seconds(lambda: list(pool.map(np.max, parts))) for _ in range(5)) / 1e9


def escape(text: object) -> str:
    """One line of Markdown that can hold no tag, link or new table cell."""
    line = " ".join(str(text).split()).replace("\\", "\\\\")
    return line.replace("|", "\\|").replace("<", "&lt;").replace("](", "]\\(")


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return f"| {' | '.join(map(escape, cells))} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])
