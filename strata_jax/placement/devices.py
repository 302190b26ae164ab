"""Choosing each stage's devices."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from strata_jax.base.config import Config, device_count
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import Notices, say
from strata_jax.ops.experts import AXIS
from strata_jax.placement import startup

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


def sharding(devices: Sequence[Device], *axes: str) -> jax.sharding.Sharding:
    """Over one stage's row of the (stage, expert) mesh. Stages run different programs, so each has its own."""
    if len(devices) == 1:
        return jax.sharding.make_single_device_sharding(devices[0])
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), (AXIS,)), jax.P(*axes))


def copies_work(source: Device, target: Device) -> bool:
    """Some boards let a copy between two cards succeed and deliver zeros."""
    pattern = np.arange(1, 1 << 16, dtype=np.float32)
    there = jax.device_put(jax.device_put(pattern, source), target)
    return np.array_equal(there, pattern) and np.array_equal(jax.device_put(there, source), pattern)
