"""The layouts in which `bench.gpu_check` runs the whole engine, and how many layers each can have here."""

import bisect
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from bench.synthetic import files, flash_next
from bench.synthetic.shape import SMALL_HYBRID, Shape
from bench.synthetic.tensors import tensors
from strata_jax import Config, StrataError
from strata_jax.base import machine
from strata_jax.base.display import format_size
from strata_jax.base.notices import Notices
from strata_jax.planning import devices
from strata_jax.planning.planner import lay_out

_STAGE_MEMORY = 7 << 30  # what an 8 GiB card's pool holds, with a little to spare
FEWEST_LAYERS = 3  # one for each stage
_DISK_SHARE = 0.9
_RAM_SHARE = 0.75  # the file must stay in the page cache, beside the buffers for uploads
_SECONDS_A_LAYER = 5.0  # two to write it, and a guess at compiling, loading and running one layout


class Arm(NamedTuple):
    name: str
    keys: dict[str, Any]
    replayed: float | None = None  # drafts are the first arm's tokens, and this share of them is right


class Layout(NamedTuple):
    """Its arms hold the same experts, so they must give the same tokens."""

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
    """Random weights make MTP unsure and wrong, so it is made to draft, and replayed drafts stand in for good ones."""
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
    if shape.layers * _SECONDS_A_LAYER > seconds:
        return "out of time"
    size = sum(tensor.nbytes for tensor in tensors(shape).values())
    if size > _DISK_SHARE * shutil.disk_usage(tempfile.gettempdir()).free:
        return f"TMPDIR has no room for {format_size(size)}"
    if size > _RAM_SHARE * machine.available_memory():
        return f"too little RAM to cache {format_size(size)}"
    try:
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
