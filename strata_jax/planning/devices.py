"""Choosing each stage's devices, and finding how much of each card a new engine may take."""

import collections
import gc
import itertools
import os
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


def bandwidth(device: Device) -> float:
    """In GB/s. Estimated, not timed: the split and the resident experts must be the same in every run."""
    if device.platform == "cpu":
        return HOST_GB_S
    return _GB_S_PER_CORE * getattr(device, "core_count", _USUAL_CORES)


def _start(config: Config) -> str | None:
    """Returns why the CUDA plugin failed."""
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
    """Starts JAX as a load would."""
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
    """The devices of each stage, first to last. Several stages may have the same one."""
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
    """Some boards let a copy between two cards succeed and deliver zeros."""
    pattern = np.arange(1, 1 << 16, dtype=np.float32)
    there = jax.device_put(jax.device_put(pattern, source), target)
    return np.array_equal(there, pattern) and np.array_equal(jax.device_put(there, source), pattern)


# From this JAX on, as far as we have tried, XLA compiles every program for the first card.
_FOR_THE_FIRST_CARD = (0, 11)
_WAY_OUT = "give each kind of card a process of its own, with CUDA_VISIBLE_DEVICES (docs/configuration.md)"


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
    """Refuses a card for which this JAX would compile as for its process's first."""
    is_other_generation = device.compute_capability != first.compute_capability
    if is_other_generation and _FOR_THE_FIRST_CARD <= jax.__version_info__ <= NEWEST_JAX:
        raise StrataError(
            f"{_pair(device, first)}, for which jax {jax.__version__} would compile its programs; "
            f"install jax 0.10.2, or {_WAY_OUT}"
        )


def admit(stages: Sequence[Sequence[Device]]) -> None:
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
    free: int
    limit: int | None  # what JAX would have had on an idle card


def reserve(owner: object, devices: Sequence[Device], size: int) -> None:
    """Keep `size` bytes of each device from later engines, for as long as `owner` lives."""
    _reserved[owner] = dict.fromkeys(devices, size)


def _touch(device: Device) -> None:
    """The pool is taken at the first allocation, in steps of 10% less until it fits beside other programs."""
    jax.device_put(np.zeros(1, np.float32), device).block_until_ready()


def _preallocates() -> bool:
    return os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")


def _room_to_grow(device: Device) -> int | None:
    free = cuda_driver.free_bytes(device.local_hardware_id)
    return None if free is None else max(0, free - _HEADROOM) // _COARSE_GRAIN * _COARSE_GRAIN


def pool(device: Device) -> CardMemory | None:
    """Of one of this process's cards. None if neither JAX nor the driver says."""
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


def idle_pool(memory: int) -> CardMemory:
    """What JAX would have on an idle card with this much."""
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
    pool_of: Callable[[Device], CardMemory | None],
    notes: Notices,
) -> list[int]:
    """Each card's budget: the one asked for, if it is there, or for None an equal share of what is free.

    A card is listed once for each stage that uses it.
    """
    stages, sizes = collections.Counter(cards), list(filter(None, asked))
    if None in asked:
        shares = {card: _automatic(card, pool_of(card), count, notes) for card, count in stages.items()}
        return [shares[card] for card in cards]
    for card in stages:
        _check(card, pool_of(card), [size for other, size in zip(cards, sizes, strict=True) if other == card])
    return sizes


def _own_pool(device: Device) -> CardMemory | None:
    return pool(device) if device.process_index == jax.process_index() else None


def settle(devices: Sequence[Device], asked: Sequence[int | None], notes: Notices) -> Sequence[int | None]:
    """The budgets of this machine's devices. On a CPU, None stays: weights are used where they are mapped."""
    if devices[0].platform == "cpu":
        return asked
    if None in asked and jax.process_count() > 1:
        raise StrataError("on several hosts, set device_memory, so that every process makes the same plan")
    gc.collect()  # an engine that was dropped may still hold its arrays
    return divide(devices, asked, _own_pool, notes)
