"""What the scheduler works within, from the config and the plan."""

from collections.abc import Collection

from strata_jax.base.config import Config
from strata_jax.cpu import machine
from strata_jax.decoding.batch import Programs
from strata_jax.ops.experts import FETCH_ROWS
from strata_jax.ops.rows import PAGE
from strata_jax.placement.memory_plan import Plan
from strata_jax.scheduling.prefix_cache import CacheBudget

# `prefix_cache: auto` holds this many times the pool, within this share of the free RAM.
_CACHED_POOLS = 4
_RAM_FOR_PREFIXES = 1 / 8
_SPARE_CHECKPOINTS = 8  # beside two for each slot: for system prompts, and conversations that are at rest


def cache_budget(config: Config, plan: Plan, *, can_cut_back: bool) -> CacheBudget:
    checkpoint = 0 if can_cut_back else plan.slot_bytes
    checkpoints = _SPARE_CHECKPOINTS + 2 * plan.slots
    total = config.prefix_cache
    if total == "auto":
        useful = _CACHED_POOLS * plan.capacity.pages * plan.page_bytes + checkpoints * checkpoint
        total = min(useful, int(_RAM_FOR_PREFIXES * machine.available_memory()))
    return CacheBudget(total, plan.page_bytes, checkpoint, checkpoints)


def programs_of(config: Config, plan: Plan, widths: Collection[int], *, is_native: bool) -> Programs:
    """Native kernels round every row alike, however a prompt is cut.

    Other kernels take a delta net's rows in groups. They also round an expert that a long chunk fetches
    differently from one that the CPU computes for a short chunk.
    """
    lengths = set(widths)
    if not is_native and plan.resident_experts < plan.experts and config.prefill_chunk >= FETCH_ROWS:
        lengths.add(FETCH_ROWS - 1)
    depth = len(plan.stages) if config.pipeline else 1
    return Programs(depth, tuple(sorted(lengths)), grain=1 if is_native else PAGE)
