"""Starting JAX, and choosing each stage's devices."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from strata_jax._errors import StrataError
from strata_jax._files import cache_folder
from strata_jax._report import Notes
from strata_jax.config import Config
from strata_jax.ops.experts import AXIS

Device = Any

_GB_S_PER_CORE = 9.0  # NVIDIA cards have about this much memory bandwidth for each multiprocessor
HOST_GB_S = 40.0


def bandwidth(device: Device) -> float:
    """In GB/s. Estimated, not timed: the split and the resident experts must be the same in every run."""
    return HOST_GB_S if device.platform == "cpu" else _GB_S_PER_CORE * getattr(device, "core_count", 40)


def memory(device: Device) -> int | None:
    if device.platform == "cpu":
        return None
    if jax.process_count() > 1:
        raise StrataError("on several hosts, set device_memory, so that every process makes the same plan")
    return (device.memory_stats() or {}).get("bytes_limit")


def _start(config: Config) -> None:
    """Settings that only count before JAX's first use. The user's own come first."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")  # JAX would leave a quarter unused
    count = (
        max(config.devices) + 1
        if isinstance(config.devices, tuple)
        else config._device_count or config.expert_shards
    )
    own_count = getattr(jax.config, "jax_num_cpu_devices", -1)
    if (
        own_count < 0
        and "device_count" not in os.environ.get("XLA_FLAGS", "")
        and not jax.distributed.is_initialized()
    ):
        with contextlib.suppress(RuntimeError):  # JAX has started
            jax.config.update("jax_num_cpu_devices", count)
    if getattr(jax.config, "jax_compilation_cache_dir", None) is None:
        with contextlib.suppress(OSError):  # a read-only home only costs time
            (folder := cache_folder("compiled")).mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _present(config: Config, notes: Notes) -> list[Device]:
    if config.platform != "cpu" and (config.kernels != "native" or config.platform == "gpu"):
        with contextlib.suppress(RuntimeError):
            return list(jax.devices("gpu"))
    if config.platform == "gpu":
        notes.differs(
            "no GPU was found, so this runs on the CPU, with a virtual device for each one asked for"
        )
    return list(jax.devices("cpu"))


def choose_devices(config: Config, notes: Notes) -> list[list[Device]]:
    """The devices of each stage, first to last."""
    _start(config)
    present, shards = _present(config, notes), config.expert_shards
    on_gpu = present[0].platform != "cpu"
    if len(present) < shards:
        raise StrataError(f"expert_shards is {shards}, but JAX has {len(present)} devices; lower it")
    everything = len(present) if on_gpu or jax.process_count() > 1 else shards
    count = config._device_count or everything // shards * shards
    if isinstance(config.devices, tuple) and max(config.devices) < len(present):
        chosen = [present[i] for i in config.devices]
    elif on_gpu and isinstance(config.devices, tuple):
        raise StrataError(
            f"there is no GPU {max(config.devices)}; devices takes ids from 0 to {len(present) - 1}"
        )
    elif on_gpu:
        if count > len(present):
            notes.differs(f"{count} GPUs were asked for, but there are {len(present)}; this runs on those")
        chosen = present[: min(count, len(present) // shards * shards)]
        if config.split == "auto" and not isinstance(config.device_memory, tuple):
            chosen.sort(key=bandwidth)  # the last stage also runs the head and the drafter
    else:
        if count > len(present) or isinstance(config.devices, tuple):
            notes.differs(
                f"JAX had already started with {len(present)} CPU device(s), which the stages share"
            )
        chosen = list(itertools.islice(itertools.cycle(present[: len(present) // shards * shards]), count))
    stages = [chosen[i : i + shards] for i in range(0, len(chosen), shards)]
    if any(len({device.process_index for device in stage}) > 1 for stage in stages):
        raise StrataError("the devices of one stage must be in one process; change devices or expert_shards")
    return stages


def sharding(devices: Sequence[Device], *axes: str) -> jax.sharding.Sharding:
    """Over one stage's row of the (stage, expert) mesh. Stages run different programs, so each has its own."""
    if len(devices) == 1:
        return jax.sharding.SingleDeviceSharding(devices[0])
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), (AXIS,)), jax.P(*axes))


def copies_work(source: Device, target: Device) -> bool:
    """Some boards let a copy between two cards succeed and deliver zeros."""
    pattern = np.arange(1, 1 << 16, dtype=np.float32)
    there = jax.device_put(jax.device_put(pattern, source), target)
    return np.array_equal(there, pattern) and np.array_equal(jax.device_put(there, source), pattern)
