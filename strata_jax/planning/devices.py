"""Choosing each stage's devices, and finding how much of each card a new engine may take."""

import collections
import gc
import itertools
import os
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.backend import NEWEST_JAX
from strata_jax.base import cuda_driver, jax_settings
from strata_jax.base.display import format_size
from strata_jax.base.errors import StrataError
from strata_jax.base.notices import Notices, say
from strata_jax.config import Config, device_count
from strata_jax.kernels.experts import AXIS
from strata_jax.planning import startup
from strata_jax.planning.startup import pool_fraction

Device = Any

_GB_S_PER_CORE = 9.0  # NVIDIA cards have about this much memory bandwidth for each multiprocessor
_USUAL_CORES = 40  # for a card that does not say
HOST_GB_S = 40.0


class CardKind(NamedTuple):
    title: str
    memory: int  # that CUDA has to give; 0 if it is not known
    bandwidth: float  # GB/s
    capability: str = ""  # as JAX gives it; empty if it is not known


# MiB, GB/s and compute capability. The memory is the total that CUDA reports on Linux, with ECC as the card is
# shipped: the driver and ECC take up to 9% of what the maker states.
# The 3080's and 4080's are inferred from like cards.
_KINDS = {
    "p4": ("Tesla P4", 7611, 192, "6.1"),
    "p40": ("Tesla P40", 22905, 346, "6.1"),
    "p100": ("Tesla P100", 16276, 732, "6.0"),
    "v100": ("Tesla V100", 16130, 900, "7.0"),
    "t4": ("Tesla T4", 14912, 320, "7.5"),
    "1070": ("GTX 1070", 8111, 256, "6.1"),
    "1080": ("GTX 1080", 8098, 320, "6.1"),
    "1080ti": ("GTX 1080 Ti", 11169, 484, "6.1"),
    "2080ti": ("RTX 2080 Ti", 10825, 616, "7.5"),
    "3060": ("RTX 3060", 11906, 360, "8.6"),
    "3070": ("RTX 3070", 7819, 448, "8.6"),
    "3080": ("RTX 3080", 9860, 760, "8.6"),
    "3090": ("RTX 3090", 24121, 936, "8.6"),
    "4060": ("RTX 4060", 7782, 272, "8.9"),
    "4060ti": ("RTX 4060 Ti", 15944, 288, "8.9"),
    "4070": ("RTX 4070", 11866, 504, "8.9"),
    "4080": ("RTX 4080", 15937, 717, "8.9"),
    "4080s": ("RTX 4080 Super", 15937, 736, "8.9"),
    "4090": ("RTX 4090", 24080, 1008, "8.9"),
    "5060ti": ("RTX 5060 Ti", 15825, 448, "12.0"),
    "5070": ("RTX 5070", 11765, 672, "12.0"),
    "5070ti": ("RTX 5070 Ti", 15808, 896, "12.0"),
    "5080": ("RTX 5080", 15801, 960, "12.0"),
    "5090": ("RTX 5090", 32109, 1792, "12.0"),
    "a6000": ("RTX A6000", 48539, 768, "8.6"),
    "l4": ("L4", 22565, 300, "8.9"),
    "l40s": ("L40S", 45467, 864, "8.9"),
    "a100": ("A100 SXM", 81151, 2039, "8.0"),
    "h100": ("H100 SXM", 81081, 3350, "9.0"),
}
KNOWN = {name: CardKind(title, mib << 20, gb_s, sm) for name, (title, mib, gb_s, sm) in _KINDS.items()}

_BRANDS = re.compile(r"nvidia|geforce|tesla|[gr]tx|[\s_-]")


def listed_card(name: str) -> CardKind | None:
    """Look a card up by its short name or its full one, such as `NVIDIA GeForce RTX 4080 SUPER`."""
    return KNOWN.get(_BRANDS.sub("", name.lower()).replace("super", "s"))


def bandwidth(device: Device) -> float:
    """Return a device's GB/s. It is looked up or estimated, since a timing would vary the split from run to run."""
    if device.platform == "cpu":
        return HOST_GB_S
    if listed := listed_card(device.device_kind):
        return listed.bandwidth
    return _GB_S_PER_CORE * getattr(device, "core_count", _USUAL_CORES)


def _start(config: Config) -> str | None:
    """Start JAX with enough CPU devices. If the CUDA plugin failed, return why."""
    if isinstance(config.devices, tuple):
        needed = max(config.devices) + 1
    else:
        needed = device_count(config, default=config.expert_shards)
    return startup.start(cpu_devices=needed)


def _gpus() -> list[Device]:
    try:
        return list(jax.devices("gpu"))
    except RuntimeError:
        return []


def has_gpu(config: Config) -> bool:
    """Whether JAX finds a GPU, once it is started as a load would start it."""
    if failure := _start(config):
        say(f"JAX's CUDA plugin failed to start: {failure}")
    return bool(_gpus())


def may_reorder(config: Config) -> bool:
    """Whether the fastest card may go last, where the head and the drafter also run."""
    is_pinned = isinstance(config.devices, tuple) or isinstance(config.device_memory, tuple)
    return config.split == "auto" and not is_pinned


def _present(config: Config, notes: Notices) -> list[Device]:
    failure = _start(config)
    wants_gpu = config.platform == "gpu" or (config.platform == "auto" and config.kernels != "native")
    if wants_gpu and (gpus := _gpus()):
        return gpus
    try:
        cpus = list(jax.devices("cpu"))
    except RuntimeError as error:  # JAX_PLATFORMS leaves the CPU out
        raise StrataError(f"JAX has no device to run on: {failure or error}") from None
    if wants_gpu and failure:
        notes.differs(f"JAX's CUDA plugin failed to start, so this runs on the CPU: {failure}")
    elif config.platform == "gpu":
        notes.differs(
            "no GPU was found, so this runs on the CPU, with a virtual device for each one asked for"
        )
    return cpus


def choose_devices(config: Config, notes: Notices) -> list[list[Device]]:
    """Choose the devices of each stage, first to last. Several stages may have the same one."""
    present = _present(config, notes)
    shards = config.expert_shards
    on_gpu = present[0].platform != "cpu"
    if len(present) < shards:
        raise StrataError(f"expert_shards is {shards}, but JAX has {len(present)} devices; lower it")
    usable = present[: len(present) // shards * shards]  # whole stages only
    count = device_count(config, default=len(usable) if on_gpu or jax.process_count() > 1 else shards)
    if isinstance(config.devices, tuple) and max(config.devices) < len(present):
        chosen = [present[i] for i in config.devices]
    elif on_gpu and isinstance(config.devices, tuple):
        raise StrataError(
            f"there is no GPU {max(config.devices)}; devices takes ids from 0 to {len(present) - 1}"
        )
    elif on_gpu:
        if count > len(present):
            notes.differs(f"{count} GPUs were asked for, but there are {len(present)}; this runs on those")
        chosen = usable[:count]
        if may_reorder(config):
            chosen.sort(key=bandwidth)
    else:
        if count > len(present) or isinstance(config.devices, tuple):
            notes.differs(
                f"JAX had already started with {len(present)} CPU device(s), which the stages share"
            )
        chosen = list(itertools.islice(itertools.cycle(usable), count))
    stages = [chosen[i : i + shards] for i in range(0, len(chosen), shards)]
    if any(len({device.process_index for device in stage}) > 1 for stage in stages):
        raise StrataError("the devices of one stage must be in one process; change devices or expert_shards")
    return stages


def mesh_of(stages: Sequence[Sequence[Device]]) -> jax.sharding.Mesh:
    """Return the (stage, expert) mesh that has a row for each stage."""
    return jax.sharding.Mesh(np.array(stages), ("stage", AXIS))


def sharding(devices: Sequence[Device], *axes: str) -> jax.NamedSharding:
    """Shard over one stage's row of the mesh. Stages run different programs, so no array spans two rows."""
    return jax.NamedSharding(mesh_of([devices]), jax.P(*axes))


def copies_work(source: Device, target: Device) -> bool:
    """Whether a copy between two devices arrives. Some boards let it succeed and deliver zeros."""
    pattern = np.arange(1, 1 << 16, dtype=np.float32)
    there = jax.device_put(jax.device_put(pattern, source), target)
    return np.array_equal(there, pattern) and np.array_equal(jax.device_put(there, source), pattern)


# From this JAX on, as far as we have tried, XLA compiles every program for the first card.
_FOR_THE_FIRST_CARD = (0, 11)
_WAY_OUT = "give each kind of card a process of its own, with CUDA_VISIBLE_DEVICES (docs/placement.md)"


def _computes(device: Device) -> bool:
    """Whether XLA compiles for this card a program that it can run."""
    values = np.arange(256, dtype=np.float32)
    try:
        return np.array_equal(jax.jit(lambda x: 2 * x + 1)(jax.device_put(values, device)), 2 * values + 1)
    except jax.errors.JaxRuntimeError:
        return False


def _pair(device: Device, first: Device) -> str:
    return f"GPU {device.id} ({device.device_kind}) is unlike the first card ({first.device_kind})"


def check_shards(stages: Sequence[Sequence[Device]]) -> None:
    for stage in stages:
        if len(kinds := sorted({device.device_kind for device in stage})) > 1:
            raise StrataError(
                f"the shards of a stage must be cards of one kind, not {' and '.join(kinds)}; "
                "change devices or expert_shards"
            )


def check_generation(device: Device, first: Device) -> None:
    """Refuse a card for which this JAX would compile as for its process's first."""
    is_other_generation = device.compute_capability != first.compute_capability
    if is_other_generation and _FOR_THE_FIRST_CARD <= jax.__version_info__ <= NEWEST_JAX:
        raise StrataError(
            f"{_pair(device, first)}, for which jax {jax.__version__} would compile its programs; "
            f"install jax 0.10.2, or {_WAY_OUT}"
        )


def check_mixed_gpus(stages: Sequence[Sequence[Device]]) -> None:
    """Prepare for the cards that are unlike this process's first, or refuse them. Call it before any compile."""
    check_shards(stages)
    if stages[0][0].platform == "cpu":
        return
    local = jax.local_devices(backend="gpu")
    first = local[0]
    others = [stage[0] for stage in stages if stage[0] in local and stage[0].device_kind != first.device_kind]
    for device in others:
        check_generation(device, first)
        # JAX's keys describe the first card, whichever card a program is for. Ours do not, so stages are still kept.
        jax_settings.turn_off()
        if not _computes(device):
            raise StrataError(f"{_pair(device, first)}, and XLA's programs fail on it; {_WAY_OUT}")


# Budgets are rounded down, so that a few stray arrays do not change the resident experts from run to run.
_GRAIN = 64 << 20
_COARSE_GRAIN = 256 << 20  # for the driver's figure, which moves with every window on a desktop
_HEADROOM = 512 << 20  # outside the pool, for CUDA's own programs, graphs and libraries

# Temporaries take memory only while a program runs, so the pool's figures miss those of an idle engine.
_reserved: weakref.WeakKeyDictionary[object, dict[Device, int]] = weakref.WeakKeyDictionary()


class CardMemory(NamedTuple):
    """The bytes of a card that JAX's allocator can give."""

    free: int
    limit: int | None  # what JAX would have had on an idle card


def reserve(owner: object, devices: Sequence[Device], size: int) -> None:
    """Keep `size` bytes of each device from later engines, for as long as `owner` lives."""
    _reserved[owner] = dict.fromkeys(devices, size)


def _touch(device: Device) -> None:
    """Make JAX take its pool, which it does in steps of 10% less until it fits beside other programs."""
    jax.device_put(np.zeros(1, np.float32), device).block_until_ready()


def _preallocates() -> bool:
    return os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")


def _room_to_grow(device: Device) -> int | None:
    free = cuda_driver.free_bytes(device.local_hardware_id)
    return None if free is None else max(0, free - _HEADROOM) // _COARSE_GRAIN * _COARSE_GRAIN


def card_memory(device: Device) -> CardMemory | None:
    """Measure the memory of one of this process's cards. Return None if neither JAX nor the driver says."""
    _touch(device)
    stats = device.memory_stats() or {}
    limit, held = stats.get("bytes_limit"), stats.get("pool_bytes")
    used = stats.get("bytes_in_use", 0)
    if limit and _preallocates():
        free = (held or limit) - used
    elif (room := _room_to_grow(device)) is not None:
        free = room + (held - used if held else 0)
        if limit:
            free = min(free, limit - used)
    elif limit:
        free = limit - used
    else:
        return None
    reserved = sum(sizes.get(device, 0) for sizes in _reserved.values())
    return CardMemory(max(0, free - reserved), limit)


def _share(free: int, stages: int) -> int:
    return free // stages // _GRAIN * _GRAIN


def idle_memory(memory: int) -> CardMemory:
    """Return what JAX would have on an idle card with this much memory."""
    limit = int(min(pool_fraction(), 1) * memory)
    return CardMemory(limit, limit)


def _automatic(device: Device, found: CardMemory | None, stages: int, notes: Notices) -> int:
    if found is None:
        raise StrataError(
            f"neither JAX nor the driver says how much of GPU {device.id} is free; set device_memory"
        )
    free, limit = found
    if not (share := _share(free, stages)):
        raise StrataError(f"GPU {device.id} has only {format_size(free)} free; close what else is using it")
    if limit and limit - free > _COARSE_GRAIN:
        notes.mention(
            f"GPU {device.id} is partly in use, so the plan is for {format_size(free)} of it, not {format_size(limit)}"
        )
    return share


def _check(device: Device, found: CardMemory | None, sizes: list[int]) -> None:
    if found and sum(sizes) > found.free:
        whom = f" for {len(sizes)} stages" if len(sizes) > 1 else ""
        share = _share(found.free, len(sizes))
        advice = (
            f"lower it to {share >> 20}MiB, or set it to auto" if share else "close what else is using it"
        )
        raise StrataError(
            f"device_memory asks for {format_size(sum(sizes))} of GPU {device.id}{whom}, "
            f"but JAX's pool there has {format_size(found.free)} free; {advice}"
        )


def divide(
    cards: Sequence[Device],
    asked: Sequence[int | None],
    memory_of: Callable[[Device], CardMemory | None],
    notes: Notices,
) -> list[int]:
    """Return each card's budget: the one asked for, if it is there, or for None an equal share of what is free.

    A card is listed once for each stage that uses it.
    """
    stages, sizes = collections.Counter(cards), list(filter(None, asked))
    if None in asked:
        shares = {card: _automatic(card, memory_of(card), count, notes) for card, count in stages.items()}
        return [shares[card] for card in cards]
    for card in stages:
        _check(
            card, memory_of(card), [size for other, size in zip(cards, sizes, strict=True) if other == card]
        )
    return sizes


def _own_memory(device: Device) -> CardMemory | None:
    return card_memory(device) if device.process_index == jax.process_index() else None


def budget_devices(
    devices: Sequence[Device], asked: Sequence[int | None], notes: Notices
) -> Sequence[int | None]:
    """Return the budgets of this machine's devices. On a CPU, None stays: weights are used where they are mapped."""
    if devices[0].platform == "cpu":
        return asked
    if None in asked and jax.process_count() > 1:
        raise StrataError("on several hosts, set device_memory, so that every process makes the same plan")
    gc.collect()  # an engine that was dropped may still hold its arrays
    return divide(devices, asked, _own_memory, notes)
