"""Start-up, memory, a busy neighbour, a large context, slots and the expert cache. Linux only."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import strata_jax
from bench import measure, workloads
from bench.sections import Table, run_sections


def _fresh_process(model: str, *flags: str, cache: str | None = None) -> dict[str, Any]:
    return _watched([sys.executable, "-m", "strata_jax.generate", "--model", model, "--json", *flags], cache)


def _raise_peaks(peaks: dict[str, float], pid: int) -> None:
    """They are in MB, under the names of /proc's status."""
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        key, _, value = line.partition(":")
        if key in peaks:
            kib = int(value.split()[0])
            peaks[key] = max(peaks[key], kib * 1024 / 1e6)


def _watched(command: list[str], cache: str | None = None) -> dict[str, Any]:
    """The result that the command prints, the time to its first output, and the peaks of its memory."""
    env = os.environ | ({"STRATA_JAX_CACHE": cache} if cache else {})
    peaks = {"VmHWM": 0.0, "RssAnon": 0.0}
    first_s = None
    with tempfile.TemporaryFile() as out:
        began = time.perf_counter()
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=out, stderr=subprocess.DEVNULL, env=env
        )
        while process.poll() is None:
            _raise_peaks(peaks, process.pid)
            if first_s is None and os.fstat(out.fileno()).st_size:
                first_s = time.perf_counter() - began
            time.sleep(0.02)
        out.seek(0)
        return dict(json.load(out)) | peaks | {"seconds": first_s or time.perf_counter() - began}


def start(model: str, repeats: int) -> Table:
    yield ["Compile cache", "Process start to first token, s"]
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = [
            _fresh_process(model, "--prompt", "Hello", "--max_tokens", "1", cache=cache)["seconds"]
            for _ in range(repeats + 1)
        ]
    yield ["cold", f"{cold:.1f}"]
    yield ["warm", measure.spread(warm)]


def memory(model: str, repeats: int) -> Table:
    yield [
        "Prompt tokens",
        "context",
        "Repacked MB",
        "Compile cache",
        "Peak resident MB",
        "Peak anonymous MB",
        "KV cache MB",
    ]
    for length, context, repack in [(512, 8192, "0"), (512, 576, "0"), (5120, 5184, "0"), (512, 8192, "8GB")]:
        with strata_jax.load(model, context=context, repack=0, slots=1) as engine:
            ids = measure.random_ids(length, len(engine.tokenizer))
            kv = round(engine.plan.stages[0].bytes["kv"] / 1e6)
        flags = [f"--prompt_ids={json.dumps(ids)}", "--max_tokens=64", "--ignore_eos"]
        flags += [f"--context={context}", "--slots=1", f"--repack={repack}"]
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                run = _fresh_process(model, *flags, cache=cache)
                repacked = round(run["effective"]["repack"] / 1e6)
                yield [length, context, repacked, state, round(run["VmHWM"]), round(run["RssAnon"]), kv]


def large(model: str, repeats: int) -> Table:
    """For a model larger than memory, under p4x3.yaml."""
    yield ["First token with a cold compile cache, s", "Of that, compiling", "Tokens", "Peak anonymous MB"]
    tokens = 8
    flags = ["--config=p4x3.yaml", "--prompt=Hello", f"--max_tokens={tokens}", "--ignore_eos"]
    with tempfile.TemporaryDirectory() as cache:
        run = _fresh_process(model, *flags, cache=cache)
    after_the_first_s = run["timings"]["decode_s"] * (tokens - 1) / tokens
    seconds = run["seconds"] - after_the_first_s
    yield [round(seconds), round(run["timings"]["compile_s"]), len(run["token_ids"]), round(run["RssAnon"])]


def _ratios(runs: dict[str, list[strata_jax.Result]]) -> Table:
    base = measure.median_rate(next(iter(runs.values())))
    for name, results in runs.items():
        yield [
            name,
            measure.spread([r.timings.decode_tok_s for r in results]),
            f"{measure.median_rate(results) / base:.2f}",
        ]


def _decode(engine: strata_jax.Engine) -> strata_jax.Result:
    return engine.generate(measure.random_ids(512, len(engine.tokenizer)), max_tokens=128, ignore_eos=True)


def busy(model: str, repeats: int) -> Table:
    yield ["Another process", "Decode tok/s", "Ratio"]
    engine = measure.load(model, draft="none", cpu_workers=2)

    def disturbed() -> strata_jax.Result:
        code = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})\nwhile True: pass"
        with subprocess.Popen([sys.executable, "-c", code]) as process, contextlib.ExitStack() as stack:
            stack.callback(process.kill)
            return _decode(engine)

    arms = {"none": lambda: _decode(engine), "spins on one core": disturbed}
    yield from _ratios(measure.alternate(arms, repeats))
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(2)
    yield ["none, and no request", f"{(time.process_time() - before) / 2:.2%} of a core", ""]


def context(model: str, repeats: int) -> Table:
    yield ["context", "Decode tok/s", "Ratio"]
    arms = {
        str(size): functools.partial(_decode, measure.load(model, draft="none", context=size))
        for size in (1024, 131072)
    }
    yield from _ratios(measure.alternate(arms, repeats))


def slots(model: str, repeats: int) -> Table:
    """With no repacking, whose copies would dwarf the difference."""
    yield ["At the default context", "Peak resident MB", "Peak anonymous MB"]
    script = (
        "import json, sys, strata_jax\n"
        "engine = strata_jax.load(sys.argv[1], repack=0, slots=sys.argv[2])\n"
        "print(json.dumps(engine.generate_batch(sys.argv[3:], max_tokens=256, ignore_eos=True)[0].to_dict()))"
    )
    for name, count, prompts in [("one, slots: 1", "1", 1), ("one", "auto", 1), ("eight", "auto", 8)]:
        run = _watched([sys.executable, "-c", script, model, count, *workloads.QUESTIONS[:prompts]])
        yield [name, round(run["VmHWM"]), round(run["RssAnon"])]


def hit_rate(model: str, repeats: int) -> Table:
    """A profile from four prompts, tried on four others."""
    yield ["A quarter of the experts resident", "Hit rate", "Swaps"]
    seen, unseen = workloads.QUESTIONS[::2], workloads.QUESTIONS[1::2]
    options = {"max_tokens": 192}
    with strata_jax.load(model) as engine, tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/profile.json"
        engine.profile(seen, **options).save(path)
        arms: dict[str, dict[str, Any]] = {"no profile": {}, "profile": {"expert_profile": path}}
        arms |= {f"{name}, adapt: sync": keys | {"adapt": "sync"} for name, keys in arms.items()}
        for name, keys in arms.items():
            with strata_jax.load(
                model, draft="none", prefix_cache=0, expert_cache=engine.plan.experts // 4, **keys
            ) as partial:
                counters = [partial.generate(prompt, **options).counters for prompt in unseen]
            hits, misses, swaps = (
                sum(c[f"expert_{key}"] for c in counters) for key in ("hits", "misses", "swaps")
            )
            yield [name, f"{hits / (hits + misses):.1%}", swaps]


if __name__ == "__main__":
    run_sections("bench.conditions", __doc__, [start, memory, large, busy, context, slots, hit_rate])
