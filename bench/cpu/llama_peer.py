"""llama.cpp in a process of its own, which may be another Python with llama-cpp-python and NumPy alone.

Run as a script, this is that process: it answers each JSON line on standard input with one.
"""

import contextlib
import ctypes
import json
import mmap
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def started(python: str, model: str, **settings: Any) -> Iterator[Callable[..., Any]]:
    """Start the process, and yield a function that sends it a request and returns the reply."""
    command = [python, "-P", __file__, json.dumps({"model_path": model} | settings)]

    def ask(**request: Any) -> Any:
        print(json.dumps(request), file=process.stdin, flush=True)
        if process.stdout and (line := process.stdout.readline()):
            return json.loads(line)
        sys.exit("llama.cpp stopped; does --llama-python have llama-cpp-python?")

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield ask


@contextlib.contextmanager
def racers(
    python: str, model: str, threads: int, tokens: int
) -> Iterator[list[tuple[str, Callable[..., Any]]]]:
    """Start a process for each setting that may be the fastest, and yield their names and functions.

    A q8_0 cache is left out: llama-cpp-python 0.3.38 aborts with it on the Granite files.
    """
    sizes = {"n_ctx": tokens + 8, "n_threads": threads, "n_threads_batch": threads}
    with started(python, model, **sizes) as plain, started(python, model, flash_attn=True, **sizes) as flash:
        yield [("no flash attention", plain), ("flash attention", flash)]


def drop_pages(ranges: Sequence[tuple[str, int, int]]) -> None:
    """Take parts of files out of Linux's page cache. Each is a real path, a start and an end.

    A page stays if another process has it mapped.
    """
    mappings = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    for path, start, end in ranges:
        for addresses, _, offset, *_ in (fields for fields in mappings if fields[-1] == path):
            low, high = (int(address, 16) for address in addresses.split("-"))
            base = low - int(offset, 16)
            first, last = max(low, base + start - start % mmap.PAGESIZE), min(high, base + end)
            if first < last:
                ctypes.CDLL(None).madvise(
                    ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED
                )
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)


def bytes_read() -> int:
    """Count what this process has read from disks."""
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _steps(model: Any, steps: Sequence[list[int]], dropped: Any) -> list[tuple[float, int]]:
    """Evaluate each step's tokens after a drop of pages. Returns each one's seconds and bytes read."""
    model.reset()
    figures = []
    for tokens in steps:
        drop_pages(dropped)
        began, before = time.perf_counter(), bytes_read()
        model.eval(tokens)
        figures.append((time.perf_counter() - began, bytes_read() - before))
    drop_pages(dropped)  # for the next engine
    return figures


def _serve(settings: dict[str, Any]) -> None:
    import llama_cpp
    import numpy as np

    if not settings.pop("repack", True):  # for which `Llama` has no keyword
        params = llama_cpp.llama_model_default_params()
        params.use_extra_bufts = False
        llama_cpp.llama_cpp.llama_model_default_params = lambda: params
    model = llama_cpp.Llama(verbose=False, **settings)
    for line in sys.stdin:
        request = json.loads(line)
        if "features" in request:
            features = llama_cpp.llama_print_system_info().decode()
            print(json.dumps(", ".join(re.findall(r"(\w+) = 1", features))), flush=True)
            continue
        if "steps" in request:
            print(json.dumps(_steps(model, request["steps"], request.get("dropped", []))), flush=True)
            continue
        if "pid" in request:
            print(os.getpid(), flush=True)
            continue
        prompt, then = request["prompt"], request.get("then", [])
        model.reset()
        began = time.perf_counter()
        model.eval(prompt)  # the low-level call, so that no Python sampling is timed
        middle = time.perf_counter()
        for token in then:
            model.eval([token])
        rates = len(prompt) / (middle - began), len(then) / (time.perf_counter() - middle)
        if "save_logits" in request:
            np.save(request["save_logits"], model.scores[: len(prompt)])
        print(json.dumps(rates), flush=True)


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
