"""Start-up, memory, a busy neighbour, a large context, slots and the expert cache. Linux only."""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import strata_jax
from bench import measure, workloads
from bench.harness import Command, Json, Table
from strata_jax.base.machine import usable_cores

_PEAKS = ["Peak resident MB", "Peak anonymous MB"]
_DECODING: Json = {"max_tokens": 128, "ignore_eos": True}
_LLAMA_START = """
import json, sys, llama_cpp
path, threads, question = sys.argv[1:]
model = llama_cpp.Llama(path, n_threads=int(threads), n_threads_batch=int(threads), verbose=False)
print(json.dumps(model.create_chat_completion([{"role": "user", "content": question}], max_tokens=1)), flush=True)
"""


def _watched(cache: str | None, *words: str, python: str = sys.executable) -> Json:
    """Run Python, and return the result that it prints, the time to its first output, and its peaks in MB."""
    env = os.environ | ({"STRATA_JAX_CACHE": cache} if cache else {})
    peaks = {"VmHWM": 0, "RssAnon": 0}
    first_s = None
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            [python, *words], stdin=subprocess.DEVNULL, stdout=out, stderr=log, env=env
        )
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for key, kib in re.findall(r"(VmHWM|RssAnon):\s*(\d+)", status):
                peaks[key] = max(peaks[key], round(int(kib) * 1024 / 1e6))
            if first_s is None and os.fstat(out.fileno()).st_size:
                first_s = time.perf_counter() - began
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            raise strata_jax.StrataError(f"a run ended with status {process.returncode}: {log.read()[-300:]}")
        out.seek(0)
        return dict(json.load(out)) | peaks | {"seconds": first_s or time.perf_counter() - began}


def _generate(model: str, flags: list[str], times: int) -> list[Json]:
    """Run `generate` in fresh processes. The first finds the compile cache cold, and the others warm."""
    words = ["-m", "strata_jax.generate", "--model", model, "--json", *flags]
    with tempfile.TemporaryDirectory() as cache:
        return [_watched(cache, *words) for _ in range(times)]


def start(model: str, repeats: int, *, llama_python: str | None = None) -> Table:
    """Time new processes with the defaults, in turns. Each applies the file's template to the same question."""
    yield ["Process start to first token", "Seconds", "Ratio"]
    question = "What is the capital of France?"
    ours = "-m", "strata_jax.generate", "--model", model, "--json", "--max_tokens=1", question
    with tempfile.TemporaryDirectory() as cache:
        arms = {"warm compile cache": functools.partial(_watched, cache, *ours)}
        cold = _watched(cache, *ours)
        if llama_python:
            theirs = "-c", _LLAMA_START, model, str(usable_cores()), question
            arms = {
                "llama-cpp-python": functools.partial(_watched, None, *theirs, python=llama_python)
            } | arms
        seconds = {
            name: [run["seconds"] for run in runs] for name, runs in measure.alternate(arms, repeats).items()
        }
    baseline = next(iter(seconds.values()))
    for name, own in (seconds | {"cold compile cache": [cold["seconds"]]}).items():
        yield [name, measure.spread(own, 2), measure.against(own, baseline)[1]]


def memory(model: str, repeats: int) -> Table:
    yield ["Prompt tokens", "context", "Repacked MB", "Compile cache", *_PEAKS, "KV cache MB"]
    for length, context, repack in [(512, 8192, "0"), (512, 576, "0"), (5120, 5184, "0"), (512, 8192, "8GB")]:
        with strata_jax.load(model, context=context, repack=0, slots=1) as engine:
            ids = measure.random_ids(engine, length)
            kv = round(engine.plan.stages[0].bytes["kv"] / 1e6)
        flags = [f"--prompt_ids={json.dumps(ids)}", "--max_tokens=64", "--ignore_eos"]
        flags += [f"--context={context}", "--slots=1", f"--repack={repack}"]
        for state, run in zip(("cold", "warm"), _generate(model, flags, times=2), strict=True):
            repacked = round(run["effective"]["repack"] / 1e6)
            yield [length, context, repacked, state, run["VmHWM"], run["RssAnon"], kv]


def large(model: str, repeats: int) -> Table:
    """Start a model that is larger than memory, under p4x3.yaml."""
    yield ["First token with a cold compile cache, s", "Of that, compiling", "Tokens", "Peak anonymous MB"]
    tokens = 8
    flags = ["--config=p4x3.yaml", "--prompt=Hello", f"--max_tokens={tokens}", "--ignore_eos"]
    (run,) = _generate(model, flags, times=1)
    after_the_first_s = run["timings"]["decode_s"] * (tokens - 1) / tokens
    seconds = run["seconds"] - after_the_first_s
    yield [round(seconds), round(run["timings"]["compile_s"]), len(run["token_ids"]), run["RssAnon"]]


def _ratios(runs: dict[str, list[strata_jax.Result]]) -> Table:
    baseline = measure.rates(next(iter(runs.values())))
    return [[name, *measure.against(measure.rates(results), baseline)] for name, results in runs.items()]


def busy(model: str, repeats: int) -> Table:
    yield ["Another process", "Decode tok/s", "Ratio"]
    engine = measure.load(model, draft="none", cpu_workers=2)

    def decode() -> strata_jax.Result:
        return engine.generate(measure.random_ids(engine, 512), **_DECODING)

    def disturbed() -> strata_jax.Result:
        code = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})\nwhile True: pass"
        with subprocess.Popen([sys.executable, "-c", code]) as process:
            try:
                return decode()
            finally:
                process.kill()

    yield from _ratios(measure.alternate({"none": decode, "spins on one core": disturbed}, repeats))
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(2)
    yield ["none, and no request", f"{(time.process_time() - before) / 2:.2%} of a core", ""]


def context(model: str, repeats: int) -> Table:
    yield ["context", "Decode tok/s", "Ratio"]
    engines = {size: measure.load(model, draft="none", context=size) for size in ("1024", "131072")}
    yield from _ratios(measure.race(engines, measure.random_ids(engines["1024"], 512), repeats, **_DECODING))


def slots(model: str, repeats: int) -> Table:
    """Measure the memory of one request and of eight, with no repacking, whose copies would dwarf it."""
    yield ["At the default context", *_PEAKS]
    script = (
        "import json, sys, strata_jax\n"
        "engine = strata_jax.load(sys.argv[1], repack=0, slots=sys.argv[2])\n"
        "print(json.dumps(engine.generate_batch(sys.argv[3:], max_tokens=256, ignore_eos=True)[0].to_dict()))"
    )
    for name, count, prompts in [("one, slots: 1", "1", 1), ("one", "auto", 1), ("eight", "auto", 8)]:
        run = _watched(None, "-c", script, model, count, *workloads.QUESTIONS[:prompts])
        yield [name, run["VmHWM"], run["RssAnon"]]


if __name__ == "__main__":
    command = Command("bench.conditions", __doc__, repeats=3)
    command.add_argument("--llama-python", help="a Python with llama-cpp-python, which `start` compares with")
    command.run_sections(start, memory, large, busy, context, slots)
