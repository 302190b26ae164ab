"""How much of each card a new engine may take: what is free in JAX's pool there, not the card's size."""

import collections
import gc
import os
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from strata_jax.base import driver
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import Notices
from strata_jax.base.sizes import format_size
from strata_jax.placement.devices import Device
from strata_jax.placement.startup import pool_fraction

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
    free = driver.free_bytes(device.local_hardware_id)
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
