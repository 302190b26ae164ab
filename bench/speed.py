"""Prefill and decode against llama.cpp, taking turns on the same file. One stage, no drafts."""

import contextlib
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import strata_jax
from bench import measure
from bench.llama_peer import Peer
from strata_jax import _cli
from strata_jax.placement.sizes import active_bytes

# Its q8_0 cache is left out: llama-cpp-python 0.3.38 aborts with it on the Granite files.
_PEER_SETTINGS = {"f16": {"flash_attn": False}, "flash": {"flash_attn": True}}


def _compare(path: str, args: Any) -> list[str]:
    context = args.prompt + args.decode + 8
    with contextlib.ExitStack() as stack:
        keys = {"platform": "cpu", "draft": "none", "cpu_workers": args.threads, "context": context}
        engine = stack.enter_context(strata_jax.load(path, **keys))
        ids = measure.random_ids(args.prompt + args.decode, len(engine.tokenizer))
        prompt, then = ids[: args.prompt], ids[args.prompt :]

        def ours() -> tuple[float, float]:
            timings = engine.generate(prompt, max_tokens=args.decode, ignore_eos=True).timings
            return timings.prefill_tok_s, timings.decode_tok_s

        arms: dict[str, Callable[[], tuple[float, float]]] = {"ours": ours}
        for name, settings in _PEER_SETTINGS.items():
            peer = Peer(
                args.llama_python,
                path,
                n_ctx=context,
                n_threads=args.threads,
                n_threads_batch=args.threads,
                **settings,
            )
            arms[name] = functools.partial(
                stack.enter_context(contextlib.closing(peer)).ask, prompt=prompt, then=then
            )
        runs = measure.alternate(arms, args.repeats)
        model = engine._runtime.pipeline.model
        read = sum(map(active_bytes, model.blocks)) + model.head.output.nbytes

    cells = [path.rpartition("/")[2]]
    for phase in (0, 1):
        own, *peers = ([run[phase] for run in arm] for arm in runs.values())
        best = max(peers, key=statistics.median)
        cells += [
            measure.spread(own),
            measure.spread(best),
            f"{statistics.median(own) / statistics.median(best):.2f}",
        ]
    limit = measure.bandwidth(args.threads)
    return [*cells, f"{statistics.median(own) * read / 1e9 / limit:.0%} of {limit:.0f} GB/s"]


def _main(args: Any) -> None:
    header = [
        "File",
        "Prefill tok/s",
        "llama.cpp",
        "Ratio",
        "Decode tok/s",
        "llama.cpp",
        "Ratio",
        "Weights read",
    ]
    print(measure.markdown(header, [_compare(path, args) for path in args.models]))


if __name__ == "__main__":
    parser = _cli.Parser("bench.speed", __doc__)
    parser.add_argument("models", nargs="+", help="GGUF files")
    parser.add_argument(
        "--llama_python", default=sys.executable, help="a Python with llama-cpp-python built for this CPU"
    )
    for name, default in {"threads": 2, "prompt": 512, "decode": 64, "repeats": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    _cli.run(_main, parser)
