"""Timing helpers that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np

from pallas_kernels.formats import FORMATS
from strata_jax import Result, StrataError
from strata_jax.cpu import library
from strata_jax.ops.choice import native_kernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import WINDOW, Rows, Run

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


def bandwidth(threads: int) -> float:
    """The best GB/s in reading 1 GiB: with NumPy or with our F32 product, whichever is faster."""
    data = np.ones((1 << 17, 1 << 11), np.float32)
    with ThreadPoolExecutor(threads) as pool:
        reads = [
            lambda: list(pool.map(np.max, np.array_split(data.view(np.int32), threads))),
            product(QuantizedArray(data.view(FORMATS["F32"].word), FORMATS["F32"]), 1, threads),
        ]
        return data.nbytes / min(seconds(read) for read in 5 * reads) / 1e9


def product(weights: QuantizedArray, count: int, threads: int) -> Callable[[], object]:
    """A call that multiplies `count` rows by the weights, natively."""
    if (kernels := native_kernels(threads, threads)) is None:
        raise StrataError(library.NOT_BUILT)
    x = np.random.default_rng(0).standard_normal((WINDOW, weights.shape[1]), np.float32)
    args = jax.device_put((x, [weights.in_place()], Rows.of([Run(0, count, 0)])), jax.devices("cpu")[0])
    dense = jax.jit(kernels.dense)
    return lambda: jax.block_until_ready(dense(*args))


def escape(text: object) -> str:
    """One line of Markdown that can hold no tag, link or new table cell."""
    line = " ".join(str(text).split()).replace("\\", "\\\\")
    return line.replace("|", "\\|").replace("<", "&lt;").replace("](", "]\\(")


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return f"| {' | '.join(map(escape, cells))} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])
