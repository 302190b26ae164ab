"""Prefill and decode on the first card against llama.cpp's CUDA build, on the same files. One stage, no drafts."""

import functools
from pathlib import Path
from typing import Any

from bench import measure, peers
from bench.harness import Command, Report
from bench.peers import Arm, Rates, Runs
from strata_jax import StrataError
from strata_jax.base.machine import usable_cores

_OURS = Arm(peers.OURS, "no drafts")
_EVERY_LAYER = 999


def _peer(path: str, args: Any) -> Runs:
    """llama.cpp's runs with flash attention and without. Its decoding follows the prompt, as ours does."""
    sizes = {"-p": args.prompt, "-n": args.decode, "-d": f"0,{args.prompt}", "-r": args.repeats}
    places = {"-ngl": _EVERY_LAYER, "-ncmoe": _EVERY_LAYER if args.host_experts else 0, "-t": args.threads}
    flags = {"-m": path, "-sm": "none", "-fa": "0,1"} | sizes | places
    try:
        tests = peers.llama_bench(args.llama_bench, flags)
    except peers.CannotRun as cause:  # under `-sm none`, a build with no card blames the model
        raise StrataError(f"{cause}; it needs a card, and must be a build for CUDA") from None
    if not tests[0]["gpu_info"]:
        raise StrataError(f"{args.llama_bench} found no card; it must be a build for CUDA")
    rates = {(bool(test["flash_attn"]), test["n_gen"], test["n_depth"]): test["samples_ts"] for test in tests}
    runs = {}
    for flash in (False, True):
        prefill, decode = rates[flash, 0, 0], rates[flash, args.decode, args.prompt]
        runs[Arm("llama.cpp", f"-fa {flash:d}")] = list(map(Rates, prefill, decode))
    return runs


def _ours(path: str, args: Any) -> Runs:
    keys = {"platform": "gpu", "devices": 1, "draft": "none", "cpu_workers": args.threads, "strict": True}
    with measure.load(path, expert_cache=0 if args.host_experts else "all", **keys) as engine:
        run = functools.partial(peers.own_rates, engine, measure.random_ids(engine, args.prompt), args.decode)
        return measure.alternate({_OURS: run}, args.repeats)


def _main(args: Any, report: Report) -> None:
    theirs = {path: _peer(path, args) for path in args.models}  # first, since JAX then takes most of the card
    summary = [peers.SUMMARY]
    for path in args.models:
        runs = _ours(path, args) | theirs[path]
        report.show(peers.table(f"{Path(path).name}, {args.threads} threads", runs))
        summary.append([Path(path).name, *peers.against_the_fastest(runs, _OURS)])
    report.show(summary)


if __name__ == "__main__":
    command = Command("bench.gpu_speed", __doc__, threads=usable_cores(), prompt=512, decode=128, repeats=5)
    command.add_argument("models", nargs="+", help="GGUF files")
    command.add_argument("--llama-bench", metavar="PATH", default="llama-bench", help="llama.cpp's program")
    command.add_switch("host_experts", "both engines keep every expert in RAM")
    command.run(_main)
