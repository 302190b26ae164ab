"""Timing helpers that the benchmarks share."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

import strata_jax
from pallas_kernels.quant.formats import FORMATS
from strata_jax import Engine, Result, StrataError
from strata_jax.kernels.choice import native_kernels
from strata_jax.kernels.native import library
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.rows import WINDOW, Rows, Run

T = TypeVar("T")
Name = TypeVar("Name")


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the range."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def alternate(arms: Mapping[Name, Callable[[], T]], repeats: int) -> dict[Name, list[T]]:
    """After a warm-up, run the arms in turn, in reverse order every other time: machines drift."""
    results: dict[Name, list[T]] = {name: [] for name in arms}
    for repeat in range(repeats + 1):
        order = reversed(list(arms)) if repeat % 2 else arms
        for name in order:
            results[name].append(arms[name]())
    return {name: runs[1:] for name, runs in results.items()}


def settle(engine: Engine) -> Engine:
    """Let `repack` finish its copies, so that it does not run beside a measurement."""
    if repacker := engine._runtime.loop.runner.repacker:
        repacker.settle()
    return engine


def load(model: str, **keys: Any) -> Engine:
    """With no prefix cache, or a repeat would not read its prompt."""
    keys.setdefault("prefix_cache", 0)
    return settle(strata_jax.load(model, **keys))


def processor() -> str:
    """With the family and model, since a virtual machine often gives only a vague name."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text() if info.exists() else "", re.MULTILINE))
    name = fields.get("model name", platform.machine())
    if "cpu family" not in fields:
        return name
    return f"{name} (family {fields['cpu family']}, model {fields['model']})"


def machine(threads: int) -> str:
    *_, best = library.available() or ["none"]
    return f"{processor()}, {threads} threads, instruction set {best}"


def median_rate(results: Iterable[Result], phase: str = "decode") -> float:
    return float(statistics.median(result.timings[f"{phase}_tok_s"] for result in results))


def random_ids(count: int, vocabulary: int) -> list[int]:
    return list(np.random.default_rng(0).integers(100, vocabulary - 100, count).tolist())


def read_rate(threads: int) -> Callable[[], float]:
    """A call that gives the GB/s of reading 1 GiB: with NumPy or with our F32 product, whichever is faster."""
    data = np.ones((1 << 17, 1 << 11), np.float32)
    parts = np.array_split(data.view(np.int32), threads)
    ours = product_rate(QuantizedArray(data.view(FORMATS["F32"].word), FORMATS["F32"]), 1, threads)

    def rate() -> float:
        with ThreadPoolExecutor(threads) as pool:
            return max(data.nbytes / seconds(lambda: list(pool.map(np.max, parts))) / 1e9, ours())

    return rate


def bandwidth(threads: int) -> float:
    rate = read_rate(threads)
    return max(rate() for _ in range(5))


def product_rate(weights: QuantizedArray, count: int, threads: int) -> Callable[[], float]:
    """A call that multiplies `count` rows by the weights, natively, and gives the weights' GB/s."""
    kernels = native_kernels(threads, threads)
    if kernels is None:
        raise StrataError(library.NOT_BUILT)
    x = np.random.default_rng(0).standard_normal((WINDOW, weights.shape[1]), np.float32)
    args = jax.device_put((x, [weights.in_place()], Rows.of([Run(0, count, 0)])), jax.devices("cpu")[0])
    dense = jax.jit(kernels.dense)
    return lambda: weights.nbytes / seconds(lambda: jax.block_until_ready(dense(*args))) / 1e9


def escape(text: object) -> str:
    """One line of Markdown that can hold no tag, link or new table cell."""
    line = " ".join(str(text).split()).replace("\\", "\\\\")
    return line.replace("|", "\\|").replace("<", "&lt;").replace("](", "]\\(")


def markdown_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(escape, cells))} |"


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join([markdown_row(header), "|---" * len(header) + "|", *map(markdown_row, rows)])
