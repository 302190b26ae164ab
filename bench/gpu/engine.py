"""Running the whole engine on random weights, for `bench.gpu_check`."""

import collections
import dataclasses
import functools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench import gpu_layouts, kernel_times, measure
from bench.gpu_layouts import Arm, Layout, Scale
from bench.kernel_times import KernelTime
from bench.replay import Replay
from bench.synthetic import files
from strata_jax import Engine, StrataError
from strata_jax.planning.footprint import active_bytes, nbytes

_TRACED_TOKENS = 12
_EFFECTIVE = ("kernels", "split", "expert_cache", "resident_hash", "draft", "spec", "guess", "notes")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Figures:
    """Rates and times are medians."""

    layers: int
    prefill_tok_s: float
    decode_tok_s: float
    window_ms: float
    weights_gb_s: float | None  # known only for one-row windows, since rows may share experts
    load_s: float
    compile_s: float
    counters: dict[str, int]
    effective: dict[str, Any]
    token_ids: list[int]
    prefill_kernels: list[KernelTime]  # of the whole prompt
    decode_kernels: list[KernelTime]  # of `traced_windows`
    traced_windows: int


@dataclasses.dataclass(frozen=True)
class Outcome:
    layout: str
    arm: str
    figures: Figures | None = None
    error: str | None = None
    skipped: str | None = None  # why it did not run


def _trace_decoding(engine: Engine, prompt: list[int]) -> tuple[list[KernelTime], int]:
    """The windows after the first, which comes with the prompt, and their number."""
    stream = engine.stream(prompt, max_tokens=_TRACED_TOKENS, ignore_eos=True)
    steps = [next(stream)]
    times = kernel_times.of(lambda: steps.extend(stream))
    assert steps[-1].result
    return times, steps[-1].result.counters.windows - 1


def _measure(engine: Engine, prompt: list[int], scale: Scale) -> Figures:
    generate = functools.partial(engine.generate, prompt, ignore_eos=True)
    first = generate(max_tokens=2)
    results = [generate(max_tokens=scale.tokens) for _ in range(scale.repeats)]
    last, rate = results[-1], measure.median_rate(results)
    model = engine._runtime.loop.runner.pipeline.model
    token_bytes = sum(map(active_bytes, model.blocks)) + nbytes(model.head)
    decode_kernels, traced_windows = _trace_decoding(engine, prompt)
    return Figures(
        layers=len(model.blocks),
        prefill_tok_s=measure.median_rate(results, "prefill"),
        decode_tok_s=rate,
        window_ms=1e3 * statistics.median(r.timings.decode_s / r.counters.windows for r in results),
        weights_gb_s=None if last.counters.drafted else rate * token_bytes / 1e9,
        load_s=first.timings.load_s,
        compile_s=first.timings.compile_s,
        counters=dict(last.counters),
        effective={key: last.effective[key] for key in _EFFECTIVE},
        token_ids=last.token_ids,
        prefill_kernels=kernel_times.of(lambda: generate(max_tokens=0)),
        decode_kernels=decode_kernels,
        traced_windows=traced_windows,
    )


def _run_arm(path: Path, scale: Scale, layout: Layout, arm: Arm, want: list[int] | None) -> Outcome:
    """`want` has the tokens of an earlier arm, if one ran."""
    prompt = np.random.default_rng(0).integers(0, 256, scale.prompt).tolist()
    keys = layout.keys | arm.keys
    if arm.replayed is not None:
        if want is None:
            return Outcome(layout.name, arm.name, skipped="no tokens to replay")
        keys["draft"] = Replay(prompt + want, arm.replayed)
    try:
        with measure.load(str(path), **keys) as engine:
            figures = _measure(engine, prompt, scale)
    except Exception as error:  # whatever a card does is a finding, and the other arms may still run
        return Outcome(layout.name, arm.name, error=f"{type(error).__name__}: {error}")
    if want is not None and figures.token_ids != want:
        return Outcome(layout.name, arm.name, figures, error="its tokens differ from the first arm's")
    return Outcome(layout.name, arm.name, figures)


def _run_layout(path: Path, scale: Scale, layout: Layout, deadline: float) -> Iterator[Outcome]:
    want = None
    for arm in layout.arms:
        if time.monotonic() >= deadline:
            yield Outcome(layout.name, arm.name, skipped="out of time")
            continue
        outcome = _run_arm(path, scale, layout, arm, want)
        if want is None and outcome.figures:
            want = outcome.figures.token_ids
        yield outcome


def outcomes(scale: Scale, deadline: float) -> Iterator[Outcome]:
    """Of each arm of each layout. The layouts share the time up to `deadline`, on the monotonic clock."""
    layouts, by_depth = gpu_layouts.layouts(scale), collections.defaultdict(list)
    seconds = (deadline - time.monotonic()) / len(layouts)
    for layout in layouts:
        try:
            depth = gpu_layouts.deepest(scale, layout, seconds)
        except StrataError as obstacle:
            yield from (Outcome(layout.name, arm.name, skipped=str(obstacle)) for arm in layout.arms)
        else:
            by_depth[depth].append(layout)
    for depth, sharing in by_depth.items():
        with tempfile.TemporaryDirectory(prefix="strata-jax-") as folder:
            path = Path(folder) / "model.gguf"
            if time.monotonic() < deadline:
                files.build(path, scale.shape(depth))
            for layout in sharing:
                yield from _run_layout(path, scale, layout, deadline)
