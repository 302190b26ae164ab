"""Running the whole engine on random weights, in two layouts, each with as many layers as fit this machine."""

import bisect
import collections
import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bench import measure
from bench.gpu import kernel_times
from bench.gpu.kernel_times import KernelTime
from bench.synthetic import files, flash_next
from bench.synthetic.shape import SMALL_HYBRID, Shape
from bench.synthetic.tensors import tensors
from strata_jax import Config, Engine, StrataError
from strata_jax.base import machine
from strata_jax.base.display import format_size
from strata_jax.base.notices import Notices
from strata_jax.base.writing import check_room
from strata_jax.planning import devices
from strata_jax.planning.planner import lay_out

_STAGE_MEMORY = 7 << 30  # what an 8 GiB card's pool holds, with a little to spare
FEWEST_LAYERS = 3  # one for each stage
_DISK_MARGIN = 1.1
_RAM_SHARE = 0.75  # the file must stay in the page cache, beside the buffers for uploads
_SECONDS_A_LAYER = 5.0  # two to write it, and a guess at compiling, loading and running one layout
_TRACED_TOKENS = 12
_EFFECTIVE = ("kernels", "split", "expert_cache", "resident_hash", "draft", "spec", "guess", "notes")
_LONGEST_CELL = 200
COLUMNS = [
    "Engine, random weights",
    "Result",
    "Layers",
    "Prefill, tok/s",
    "Decode, tok/s",
    "A window, ms",
    "Of the bandwidth",
    "Drafts accepted",
    "Expert hits",
]


class Arm(NamedTuple):
    name: str
    keys: dict[str, Any]
    replayed: float | None = None  # drafts are the first arm's tokens, and this share of them is right


class Layout(NamedTuple):
    """A placement of the model. Its arms hold the same experts, so they must give the same tokens."""

    name: str
    keys: dict[str, Any]
    arms: list[Arm]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale:
    shape: Callable[[int], Shape]  # of a number of layers
    layers: int  # at most
    prompt: int
    tokens: int
    repeats: int
    keys: dict[str, Any]
    staged_keys: dict[str, Any] = dataclasses.field(default_factory=dict)


FLASH_NEXT = Scale(
    # A token reads 16 short rows of the n-gram table, so a small one saves 29 GB of disk and changes little.
    shape=functools.partial(flash_next.shape, mtp=True, ngram_rows=20_000),
    layers=flash_next.LAYERS,
    prompt=1025,  # two whole chunks, and the first window's token
    tokens=64,
    repeats=3,
    keys={"repack": 0},  # copying the host experts would take minutes at each load
)
TOY = Scale(
    shape=lambda layers: dataclasses.replace(SMALL_HYBRID, layers=layers, mtp=True),
    layers=FEWEST_LAYERS,
    prompt=17,
    tokens=12,
    repeats=1,
    keys={"context": 64, "prefill_chunk": 16},
    staged_keys={"expert_cache": 12},  # so that some experts are on the host
)
# For the interpreter, in which the kernels of so many storage types would take minutes to compile.
INTERPRETED = dataclasses.replace(
    TOY, shape=lambda layers: Shape("qwen35moe", layers=layers, mtp=True, interval=1)
)


def layouts(scale: Scale) -> list[Layout]:
    """Both layouts. On random weights MTP must be made to draft, and replayed drafts stand in for good ones."""
    mtp = {"draft": "mtp", "spec_min_p": 0}
    serial, pipelined = {"pipeline": False}, {"pipeline": True, "guess": "always"}
    share = devices.settle([jax.devices()[0]] * 3, [None] * 3, Notices(False))[0]
    memory = min(_STAGE_MEMORY, share or _STAGE_MEMORY)
    resident = Layout(
        "all resident",
        scale.keys | {"devices": [0], "expert_cache": "all", "spec": 4},
        [Arm("one row", {"draft": "none"}), Arm("four rows, replay all right", {}, 1.0), Arm("MTP", mtp)],
    )
    staged = Layout(
        f"3 stages of {format_size(memory)}",
        scale.keys | {"devices": [0, 0, 0], "device_memory": memory, "spec": 2} | scale.staged_keys,
        [
            Arm("serial, MTP", serial | mtp),
            Arm("pipelined, MTP", pipelined | mtp),
            Arm("serial, replay 85% right", serial, 0.85),
            Arm("pipelined, replay 85% right", pipelined, 0.85),
        ],
    )
    return [resident, staged]


def _obstacle(shape: Shape, layout: Layout, seconds: float) -> str | None:
    """Why a model of this shape cannot run here, if it cannot."""
    if shape.layers * _SECONDS_A_LAYER > seconds:
        return "out of time"
    size = sum(tensor.nbytes for tensor in tensors(shape).values())
    if size > _RAM_SHARE * machine.available_memory():
        return f"too little RAM to cache {format_size(size)}"
    try:
        check_room(tempfile.gettempdir(), round(_DISK_MARGIN * size), "TMPDIR")
        lay_out(Config(**layout.keys), files.unwritten(shape), Notices(False))
    except StrataError as refusal:
        return str(refusal)
    return None


def deepest(scale: Scale, layout: Layout, seconds: float) -> int:
    """The most layers that the card, the disk, RAM and the time allow. Raises what keeps the fewest out."""
    counts = range(FEWEST_LAYERS, scale.layers + 1)
    obstacle = functools.cache(lambda layers: _obstacle(scale.shape(layers), layout, seconds))
    fitting = bisect.bisect_left(counts, True, key=lambda layers: obstacle(layers) is not None)
    if not fitting:
        raise StrataError(obstacle(counts[0]))
    return counts[fitting - 1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Figures:
    """What one arm measured. Rates and times are medians."""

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

    def row(self, bandwidth: float) -> list[object]:
        """The outcome's cells under `COLUMNS`. `bandwidth` is the card's, in GB/s."""
        name, figures = f"{self.layout}: {self.arm}", self.figures
        result = f"FAILED: {self.error}"[:_LONGEST_CELL] if self.error else "ok"
        if figures is None:
            return [name, f"not run: {self.skipped}" if self.skipped else result, *[""] * len(COLUMNS[2:])]
        counters = figures.counters
        return [
            name,
            result,
            figures.layers,
            f"{figures.prefill_tok_s:.0f}",
            f"{figures.decode_tok_s:.1f}",
            f"{figures.window_ms:.2f}",
            "" if figures.weights_gb_s is None else f"{figures.weights_gb_s / bandwidth:.0%}",
            f"{counters['accepted']} of {counters['drafted']}",
            f"{counters['expert_hits'] / (counters['expert_hits'] + counters['expert_misses']):.0%}",
        ]


def _trace_decoding(engine: Engine, prompt: list[int]) -> tuple[list[KernelTime], int]:
    """Profile the windows after the first, which comes with the prompt. Returns their number too."""
    stream = engine.stream(prompt, max_tokens=_TRACED_TOKENS, ignore_eos=True)
    steps = [next(stream)]
    times = kernel_times.of(lambda: steps.extend(stream))
    assert steps[-1].result
    return times, steps[-1].result.counters.windows - 1


def _measure(engine: Engine, prompt: list[int], scale: Scale) -> Figures:
    generate = functools.partial(engine.generate, prompt, ignore_eos=True)
    first = generate(max_tokens=2)
    results = [generate(max_tokens=scale.tokens) for _ in range(scale.repeats)]
    last, rate = results[-1], float(np.median(measure.rates(results)))
    decode_kernels, traced_windows = _trace_decoding(engine, prompt)
    return Figures(
        layers=engine.plan.stages[-1].layers.stop,
        prefill_tok_s=float(np.median(measure.rates(results, "prefill"))),
        decode_tok_s=rate,
        window_ms=measure.window_ms(results),
        weights_gb_s=None if last.counters.drafted else rate * measure.bytes_per_token(engine) / 1e9,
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
    """Run one arm. `want` has the tokens of an earlier one, if any ran."""
    prompt = np.random.default_rng(0).integers(0, 256, scale.prompt).tolist()
    keys = layout.keys | arm.keys
    if arm.replayed is not None:
        if want is None:
            return Outcome(layout.name, arm.name, skipped="no tokens to replay")
        keys["draft"] = measure.Replay(prompt + want, measure.right_at(arm.replayed))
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
    """Run each arm of each layout. The layouts share the time up to `deadline`, on the monotonic clock."""
    wanted, by_depth = layouts(scale), collections.defaultdict(list)
    seconds = (deadline - time.monotonic()) / len(wanted)
    for layout in wanted:
        try:
            depth = deepest(scale, layout, seconds)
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
