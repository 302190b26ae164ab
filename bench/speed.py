"""Prefill and decode against llama.cpp and ik_llama.cpp, taking turns on the same file. One stage, no drafts."""

import contextlib
import functools
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import strata_jax
from bench import ik_peer, measure
from bench.llama_peer import Peer
from strata_jax.base.notices import say
from strata_jax.cli import flags as cli
from strata_jax.planning.footprint import active_bytes

# Its q8_0 cache is left out: llama-cpp-python 0.3.38 aborts with it on the Granite files.
_LLAMA_SETTINGS = {"no flash attention": {"flash_attn": False}, "flash attention": {"flash_attn": True}}
# The peers are fed random tokens. Greedy decoding would repeat a few, and find their experts in the cache.
_VARIED = {"temperature": 1000, "ignore_eos": True}
PREFILL, DECODE = _PHASES = range(2)

Rates = tuple[float, float]


class Arm(NamedTuple):
    engine: str
    settings: str

    def __str__(self) -> str:
        return f"{self.engine}, {self.settings}"


Arms = dict[Arm, Callable[[], Rates]]
Runs = dict[Arm, list[Rates]]
OURS, IN_PLACE = Arm("strata-jax", "repack: auto"), Arm("strata-jax", "repack: 0")


def own_rates(engine: strata_jax.Engine, prompt: list[int], decode: int) -> Rates:
    timings = engine.generate(prompt, max_tokens=decode, **_VARIED).timings
    measure.settle(engine)
    return timings.prefill_tok_s, timings.decode_tok_s


def _llama_arms(path: str, ids: list[int], args: Any, stack: contextlib.ExitStack) -> Arms:
    arms: Arms = {}
    for name, settings in _LLAMA_SETTINGS.items():
        sizes = {"n_ctx": len(ids) + 8, "n_threads": args.threads, "n_threads_batch": args.threads}
        peer = stack.enter_context(contextlib.closing(Peer(args.llama_python, path, **sizes, **settings)))
        arms[Arm("llama.cpp", name)] = functools.partial(
            peer.ask, prompt=ids[: args.prompt], then=ids[args.prompt :]
        )
    return arms


def _ik_arms(path: str, args: Any) -> Iterator[tuple[Arm, Callable[[], Rates]]]:
    """From one run of each setting, the best for each phase: with its repacking, and without."""
    sizes = {"threads": args.threads, "prompt": args.prompt, "decode": args.decode}
    for repack in ("0", "1"):
        arms: Arms = {}
        trials: dict[Arm, Rates] = {}
        for settings in ik_peer.SETTINGS:
            flags = ["-rtr", repack, *settings]
            arm = Arm("ik_llama.cpp", " ".join(flags))
            arms[arm] = functools.partial(ik_peer.rates, args.ik_bench, path, flags, **sizes)
            try:
                trials[arm] = arms[arm]()
            except ik_peer.CannotRun as cause:
                say(f"ik_llama.cpp is left out with {arm.settings}: {cause}")
        if not trials:
            continue
        for phase in _PHASES:
            best = max(trials, key=lambda arm: trials[arm][phase])
            yield best, arms[best]


def _race(path: str, args: Any) -> tuple[Runs, int]:
    """The runs of every arm, and the bytes of the file that one token reads."""
    keys = {
        "platform": "cpu",
        "draft": "none",
        "prefix_cache": 0,
        "cpu_workers": args.threads,
        "context": args.prompt + args.decode + 8,
    }
    with contextlib.ExitStack() as stack:
        arms: Arms = {}
        for arm, repack in [(OURS, "auto"), (IN_PLACE, 0)]:
            engine = stack.enter_context(strata_jax.load(path, repack=repack, **keys))
            measure.settle(engine)
            ids = measure.random_ids(args.prompt + args.decode, len(engine.tokenizer))
            arms[arm] = functools.partial(own_rates, engine, ids[: args.prompt], args.decode)
        arms |= _llama_arms(path, ids, args, stack)
        if args.ik_bench:
            arms.update(_ik_arms(path, args))
        model = engine._runtime.loop.runner.pipeline.model
        token_bytes = sum(map(active_bytes, model.blocks)) + model.head.output.weight.nbytes
        return measure.alternate(arms, args.repeats), token_bytes


def _median(runs: Runs, arm: Arm, phase: int) -> float:
    return statistics.median(rates[phase] for rates in runs[arm])


def against_the_fastest(runs: Runs, ours: Arm, phase: int, peers: list[Arm]) -> list[str]:
    """Our median, the fastest peer's with its name, and the ratio."""
    best = max(peers, key=lambda arm: _median(runs, arm, phase))
    own, theirs = _median(runs, ours, phase), _median(runs, best, phase)
    return [f"{own:.1f}", f"{theirs:.1f} ({best.engine})", f"{own / theirs:.2f}"]


def _main(args: Any) -> None:
    args.ik_bench = args.ik_bench and ik_peer.find(args.ik_bench)
    with contextlib.closing(Peer(args.llama_python, args.models[0], n_ctx=64)) as peer:
        print(
            f"{measure.machine(args.threads)}\n\nllama.cpp was built with {peer.ask(features=True)}\n",
            flush=True,
        )
    summary = []
    for path in args.models:
        name = path.rpartition("/")[2]
        runs, token_bytes = _race(path, args)
        rows = [[arm, *(measure.spread([r[phase] for r in runs[arm]]) for phase in _PHASES)] for arm in runs]
        print(measure.markdown([name, "Prefill tok/s", "Decode tok/s"], rows), end="\n\n", flush=True)
        peers = [arm for arm in runs if arm.engine != OURS.engine]
        limit = measure.bandwidth(args.threads)
        share = _median(runs, OURS, DECODE) * token_bytes / 1e9 / limit
        cells = [
            cell for phase in (DECODE, PREFILL) for cell in against_the_fastest(runs, OURS, phase, peers)
        ]
        summary.append([name, *cells, f"{share:.0%} of {limit:.0f} GB/s"])
    header = ["Decode tok/s", "Faster peer", "Ratio", "Prefill tok/s", "Faster peer", "Ratio"]
    print(measure.markdown(["File", *header, "Weights read"], summary))


def _parser() -> cli.Parser:
    parser = cli.Parser("bench.speed", __doc__)
    parser.add_argument("models", nargs="+", help="GGUF files")
    parser.add_argument(
        "--llama_python", default=sys.executable, help="a Python with llama-cpp-python built for this CPU"
    )
    parser.add_argument("--ik_bench", metavar="PATH", help="ik_llama.cpp's llama-bench")
    for name, default in {"threads": 2, "prompt": 512, "decode": 64, "repeats": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser


if __name__ == "__main__":
    cli.run(_main, _parser())
