"""Prefill and decode on the first card against llama.cpp's CUDA build, on the same files. One stage, no drafts."""

import functools
import itertools
import json
import subprocess
from typing import Any

import jax

from bench import measure
from bench.speed import DECODE, PREFILL, Arm, Runs, against_the_fastest, own_rates
from strata_jax import StrataError
from strata_jax.base import machine
from strata_jax.cli import flags as cli

_OURS = Arm("strata-jax", "no drafts")
_EVERY_LAYER = 999


def _peer(path: str, args: Any) -> Runs:
    """With flash attention and without. Its `llama-bench` feeds it random tokens, and samples nothing."""
    sizes = {"-p": args.prompt, "-n": args.decode, "-d": f"0,{args.prompt}", "-r": args.repeats}
    places = {"-ngl": _EVERY_LAYER, "-ncmoe": _EVERY_LAYER if args.host_experts else 0, "-t": args.threads}
    flags = map(str, itertools.chain(*(sizes | places).items()))
    command = [args.llama_bench, "-m", path, *flags, "-sm", "none", "-fa", "0,1", "-o", "json"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise StrataError(f"{args.llama_bench} failed: {done.stderr.strip()[-300:]}")
    tests = json.loads(done.stdout)
    if not tests[0]["gpu_info"]:
        raise StrataError(f"{args.llama_bench} found no card; it must be a build for CUDA")
    rates = {(bool(test["flash_attn"]), test["n_gen"], test["n_depth"]): test["samples_ts"] for test in tests}
    return {
        Arm("llama.cpp", f"-fa {flash:d}"): list(
            zip(rates[flash, 0, 0], rates[flash, args.decode, args.prompt], strict=True)
        )
        for flash in (False, True)
    }


def _ours(path: str, args: Any) -> Runs:
    keys = {"platform": "gpu", "devices": 1, "draft": "none", "cpu_workers": args.threads, "strict": True}
    with measure.load(path, expert_cache=0 if args.host_experts else "all", **keys) as engine:
        prompt = measure.random_ids(args.prompt, len(engine.tokenizer))
        rates = functools.partial(own_rates, engine, prompt, args.decode)
        return measure.alternate({_OURS: rates}, args.repeats)


def _main(args: Any) -> None:
    peers = [_peer(path, args) for path in args.models]  # first, since JAX then takes most of the card
    summary = []
    for path, theirs in zip(args.models, peers, strict=True):
        name, runs = path.rpartition("/")[2], _ours(path, args) | theirs
        rows = [[arm, *map(measure.spread, zip(*runs[arm], strict=True))] for arm in runs]
        print(measure.markdown([name, "Prefill tok/s", "Decode tok/s"], rows), end="\n\n", flush=True)
        cells = (against_the_fastest(runs, _OURS, phase, list(theirs)) for phase in (DECODE, PREFILL))
        summary.append([name, *itertools.chain(*cells)])
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; {measure.machine(args.threads)}\n")
    print(
        measure.markdown(["File", "Decode tok/s", "Peer", "Ratio", "Prefill tok/s", "Peer", "Ratio"], summary)
    )


if __name__ == "__main__":
    parser = cli.Parser("bench.gpu_speed", __doc__)
    parser.add_argument("models", nargs="+", help="GGUF files")
    parser.add_argument("--llama_bench", metavar="PATH", default="llama-bench", help="llama.cpp's program")
    parser.add_switch(
        "host_experts", "both engines compute every expert on the CPU, or upload it for a prompt"
    )
    for name, default in {
        "threads": machine.usable_cores(),
        "prompt": 512,
        "decode": 128,
        "repeats": 5,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    cli.run(_main, parser)
