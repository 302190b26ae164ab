"""Running the whole engine on random weights, in two layouts, each with as many layers as fit this machine."""

import bisect
import collections
import dataclasses
import functools
import operator
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import ProfileData

from bench import measure
from bench.harness import Json, Table
from bench.synthetic import files, flash_next
from bench.synthetic.shape import SMALL_HYBRID, Shape
from bench.synthetic.tensors import tensors
from strata_jax import Config, Engine, Result, StrataError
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
_LISTED = 12  # kernels in a table
# XLA numbers the copies of a kernel. The digit that ends a storage type's name, as in Q2_0, is no such number.
_COPY = re.compile(r"(?:(?<![Qq]\d)[._]+\d+)+$")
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
    share = devices.budget_devices([jax.devices()[0]] * 3, [None] * 3, Notices(False))[0]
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


def _events(profile: ProfileData) -> Iterator[Any]:
    """What ran on the cards' streams, copies too; with no card, XLA's operations on the host."""
    cards = [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]
    for plane in cards or profile.planes:
        for line in plane.lines:
            if not cards:
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif line.name.startswith("Stream"):
                yield from line.events


def kernel_times(profile: ProfileData, after: Sequence[Json] = ()) -> list[Json]:
    """Each kernel's launches and time, the longest first. Its first launches, as many as `after` has, are left out."""
    skipped = collections.Counter({kernel["name"]: kernel["launches"] for kernel in after})
    durations = collections.defaultdict(list)
    for event in sorted(_events(profile), key=operator.attrgetter("start_ns")):
        name = _COPY.sub("", event.name)
        if skipped[name]:
            skipped[name] -= 1
        else:
            durations[name].append(event.duration_ns)
    times = [{"name": name, "launches": len(ns), "seconds": sum(ns) / 1e9} for name, ns in durations.items()]
    return sorted(times, key=operator.itemgetter("seconds"), reverse=True)


def _profile(request: Callable[[], Result], after: Sequence[Json] = ()) -> tuple[list[Json], Result]:
    """Time the kernels of a request.

    Under the profiler XLA launches kernels one by one, not as CUDA graphs, so the gaps between them mean nothing.
    """
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False  # a stage's program is large, and only names are needed
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            result = request()
        profile = ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        return kernel_times(profile, after), result


def _measure(engine: Engine, prompt: list[int], scale: Scale) -> Json:
    """One arm's figures, as the record holds them. Rates and times are medians."""
    generate = functools.partial(engine.generate, prompt, ignore_eos=True)
    first = generate(max_tokens=2)
    results = [generate(max_tokens=scale.tokens) for _ in range(scale.repeats)]
    last, rate = results[-1], float(np.median(measure.rates(results)))
    prefill_kernels, _ = _profile(lambda: generate(max_tokens=0))
    # The engine does not wait for a stream's reader, so a trace cannot be made to begin at a window.
    decode_kernels, traced = _profile(lambda: generate(max_tokens=_TRACED_TOKENS), after=prefill_kernels)
    return {
        "layers": engine.plan.stages[-1].layers.stop,
        "prefill_tok_s": float(np.median(measure.rates(results, "prefill"))),
        "decode_tok_s": rate,
        "window_ms": measure.window_ms(results),
        # Known only for one-row windows, since rows may share experts.
        "weights_gb_s": None if last.counters.drafted else rate * measure.bytes_per_token(engine) / 1e9,
        "load_s": first.timings.load_s,
        "compile_s": first.timings.compile_s,
        "counters": dict(last.counters),
        "effective": {key: last.effective[key] for key in _EFFECTIVE},
        "token_ids": last.token_ids,
        "prefill_kernels": prefill_kernels,
        "decode_kernels": decode_kernels,
        "traced_windows": traced.counters.windows,
    }


def _run_arm(path: Path, scale: Scale, keys: Json, replayed: float | None, want: list[int] | None) -> Json:
    """Return an arm's `figures`, its `error`, or why it was `skipped`. `want` has an earlier arm's tokens."""
    prompt = np.random.default_rng(0).integers(0, 256, scale.prompt).tolist()
    if replayed is not None:
        if want is None:
            return {"skipped": "no tokens to replay"}
        keys = keys | {"draft": measure.Replay(prompt + want, measure.right_at(replayed))}
    try:
        with measure.load(str(path), **keys) as engine:
            figures = _measure(engine, prompt, scale)
    except Exception as error:  # whatever a card does is a finding, and the other arms may still run
        return {"error": f"{type(error).__name__}: {error}"}
    if want is not None and figures["token_ids"] != want:
        return {"figures": figures, "error": "its tokens differ from the first arm's"}
    return {"figures": figures}


def _run_layout(path: Path, scale: Scale, layout: Layout, deadline: float) -> Iterator[Json]:
    want = None
    for arm in layout.arms:
        outcome: Json = {"skipped": "out of time"}
        if time.monotonic() < deadline:
            outcome = _run_arm(path, scale, layout.keys | arm.keys, arm.replayed, want)
        if want is None and "figures" in outcome:
            want = outcome["figures"]["token_ids"]
        yield {"layout": layout.name, "arm": arm.name} | outcome


def outcomes(scale: Scale, deadline: float) -> Iterator[Json]:
    """Run each arm of each layout. The layouts share the time up to `deadline`, on the monotonic clock."""
    wanted, by_depth = layouts(scale), collections.defaultdict(list)
    seconds = (deadline - time.monotonic()) / len(wanted)
    for layout in wanted:
        try:
            depth = deepest(scale, layout, seconds)
        except StrataError as obstacle:
            yield from ({"layout": layout.name, "arm": a.name, "skipped": str(obstacle)} for a in layout.arms)
        else:
            by_depth[depth].append(layout)
    for depth, sharing in by_depth.items():
        with tempfile.TemporaryDirectory(prefix="strata-jax-") as folder:
            path = Path(folder) / "model.gguf"
            if time.monotonic() < deadline:
                files.build(path, scale.shape(depth))
            for layout in sharing:
                yield from _run_layout(path, scale, layout, deadline)


def row(outcome: Json, bandwidth: float) -> list[object]:
    """An outcome's cells under `COLUMNS`. `bandwidth` is the card's, in GB/s."""
    name, figures = "{layout}: {arm}".format(**outcome), outcome.get("figures")
    result = f"FAILED: {outcome['error']}"[:_LONGEST_CELL] if "error" in outcome else "ok"
    if "skipped" in outcome:
        result = f"not run: {outcome['skipped']}"
    if not figures:
        return [name, result, *[""] * len(COLUMNS[2:])]
    counters, read = figures["counters"], figures["weights_gb_s"]
    return [
        name,
        result,
        figures["layers"],
        f"{figures['prefill_tok_s']:.0f}",
        f"{figures['decode_tok_s']:.1f}",
        f"{figures['window_ms']:.2f}",
        "" if read is None else f"{read / bandwidth:.0%}",
        "{accepted} of {drafted}".format(**counters),
        f"{counters['expert_hits'] / (counters['expert_hits'] + counters['expert_misses']):.0%}",
    ]


def kernel_table(title: str, times: Sequence[Json], repeats: int) -> Table:
    """The longest kernels, and then all together, for each of `repeats`."""
    yield [title, "Launches", "ms", "Share"]
    total: Json = {key: sum(kernel[key] for kernel in times) for key in ("launches", "seconds")}
    if not total["seconds"]:
        yield ["the profiler saw no kernel", "", "", ""]
        return
    for kernel in [*times[:_LISTED], total | {"name": "all kernels"}]:
        launches, ms = kernel["launches"] / repeats, 1e3 * kernel["seconds"] / repeats
        share = kernel["seconds"] / total["seconds"]
        yield [kernel["name"][:_LONGEST_CELL], f"{launches:.0f}", f"{ms:.3f}", f"{share:.0%}"]
