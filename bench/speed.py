"""Prefill and decode against llama.cpp and ik_llama.cpp, taking turns on the same file. One stage, no drafts."""

import contextlib
import functools
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench import measure, peers
from bench.cpu.llama_peer import started
from bench.harness import Command, Report
from bench.kernels import memory_rate
from bench.peers import Arm, Rates
from strata_jax import StrataError
from strata_jax.base.notices import say

_OURS, _IN_PLACE = Arm(peers.OURS, "repack: auto"), Arm(peers.OURS, "repack: 0")
# Its q8_0 cache is left out: llama-cpp-python 0.3.38 aborts with it on the Granite files.
_LLAMA_SETTINGS = {"no flash attention": {"flash_attn": False}, "flash attention": {"flash_attn": True}}
_IK_SETTINGS = [
    {"-fa": "1"},
    {"-fa": "0"},
    {"-fa": "1", "-ctk": "q8_0", "-ctv": "q8_0"},
    {"-fa": "1", "-mqkv": "1", "-muge": "1"},
]


def _llama_rates(ask: Callable[..., Any], prompt: list[int], then: list[int]) -> Rates:
    return Rates(*ask(prompt=prompt, then=then))


def _ik_rates(path: str, args: Any, settings: dict[str, str]) -> Rates:
    """Time ik_llama.cpp, after a short prompt that brings the weights in."""
    sizes = {"-p": f"64,{args.prompt}", "-n": 0, "-gp": f"{args.prompt},{args.decode}", "-r": 1}
    _, prefill, decode = peers.llama_bench(args.ik_bench, {"-m": path, "-t": args.threads} | sizes | settings)
    return Rates(prefill["avg_ts"], decode["avg_ts"])


def _ik_arms(path: str, args: Any) -> Iterator[tuple[Arm, Callable[[], Rates]]]:
    """From one run of each setting, the best for each phase: with its run-time repacking, and without."""
    for repack in ("0", "1"):
        trials = []
        for settings in ({"-rtr": repack} | each for each in _IK_SETTINGS):
            arm = Arm("ik_llama.cpp", " ".join(map(" ".join, settings.items())))
            run = functools.partial(_ik_rates, path, args, settings)
            try:
                trials.append((run(), (arm, run)))
            except peers.CannotRun as cause:
                say(f"ik_llama.cpp is left out with {arm.settings}: {cause}")
        if trials:
            yield max(trials, key=lambda trial: trial[0].prefill)[1]
            yield max(trials, key=lambda trial: trial[0].decode)[1]


def _race(path: str, args: Any) -> tuple[peers.Runs, int]:
    """The runs of every arm, and the bytes of the file that one token reads."""
    context = args.prompt + args.decode + 8
    keys = {"platform": "cpu", "draft": "none", "cpu_workers": args.threads, "context": context}
    sizes = {"n_ctx": context, "n_threads": args.threads, "n_threads_batch": args.threads}
    arms: dict[Arm, Callable[[], Rates]] = {}
    with contextlib.ExitStack() as stack:
        for arm, repack in [(_OURS, "auto"), (_IN_PLACE, 0)]:
            engine = stack.enter_context(measure.load(path, repack=repack, **keys))
            ids = measure.random_ids(engine, args.prompt + args.decode)
            prompt, then = ids[: args.prompt], ids[args.prompt :]
            arms[arm] = functools.partial(peers.own_rates, engine, prompt, args.decode)
        for name, settings in _LLAMA_SETTINGS.items():
            ask = stack.enter_context(started(args.llama_python, path, **sizes, **settings))
            arms[Arm("llama.cpp", name)] = functools.partial(_llama_rates, ask, prompt, then)
        if args.ik_bench:
            arms.update(_ik_arms(path, args))
        return measure.alternate(arms, args.repeats), measure.bytes_per_token(engine)


def _main(args: Any, report: Report) -> None:
    if args.ik_bench and not shutil.which(args.ik_bench):
        raise StrataError(f"{args.ik_bench} is not a program; --ik-bench takes ik_llama.cpp's llama-bench")
    with started(args.llama_python, args.models[0], n_ctx=64) as ask:
        report.show([["llama.cpp was built with"], [ask(features=True)]])
    summary = [[*peers.SUMMARY, "Weights read"]]
    for path in args.models:
        runs, token_bytes = _race(path, args)
        report.show(peers.table(f"{Path(path).name}, {args.threads} threads", runs))
        limit = max(measure.alternate({"memory": memory_rate(args.threads)}, 5)["memory"])
        read = statistics.median(run.decode for run in runs[_OURS]) * token_bytes / 1e9
        share = f"{read / limit:.0%} of {limit:.0f} GB/s"
        summary.append([Path(path).name, *peers.against_the_fastest(runs, _OURS), share])
    report.show(summary)


if __name__ == "__main__":
    command = Command("bench.speed", __doc__, threads=2, prompt=512, decode=64, repeats=5)
    command.add_argument("models", nargs="+", help="GGUF files")
    command.add_argument("--llama-python", default=sys.executable, help="a Python with llama-cpp-python")
    command.add_argument("--ik-bench", metavar="PATH", help="ik_llama.cpp's llama-bench")
    command.run(_main)
