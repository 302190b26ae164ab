"""What one config would come to: its memory plan, the RAM that it needs, and the ceiling on its speed.

The ceiling is a roofline: the bytes of weights that one token reads, over the bandwidth of where they lie.
"""

from typing import Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from strata_jax.config import Config
from strata_jax.models.model import Model
from strata_jax.planning.footprint import expert_sizes, nbytes
from strata_jax.planning.hardware import Hardware, Host
from strata_jax.planning.plan import IN_RAM, DoesNotFit, Plan, check_ram
from strata_jax.planning.planner import make_plan
from strata_jax.planning.profile import counts_by_layer

_PROGRAM = 1 << 30  # bytes of RAM for Python, JAX and the compiled programs, roughly

Tier = Literal["cards", "ram", "disk"]  # where weights are read from


class WeightUse(NamedTuple):
    """How much a token reads of a model's weights. It has L layers, with up to E experts each."""

    dense: Int[np.ndarray, " L"]  # bytes that every token reads; the last layer's include the head
    expert: Int[np.ndarray, "L E"]  # bytes; 0 where a layer has no such expert
    chance: Float[np.ndarray, "L E"]  # that a token reads the expert
    tables: int  # bytes, of which a token reads only a few rows
    tied: int  # those of them that are also the head

    @classmethod
    def of(cls, model: Model, config: Config) -> Self:
        """Measure a model, whose experts are taken to be chosen as in the profile, or else evenly."""
        counts = counts_by_layer(model, config.expert_profile)
        expert, chance = np.zeros(counts.shape, np.int64), np.zeros(counts.shape)
        for layer in model.expert_layers:
            block = model.blocks[layer]
            count, size = expert_sizes(block)
            weights = counts[layer, :count] if counts[layer, :count].any() else np.ones(count)
            expert[layer, :count] = size
            chance[layer, :count] = block.ffn.used * weights / weights.sum()
        dense = np.array([nbytes(block) for block in model.blocks]) - expert.sum(axis=1)
        dense[-1] += nbytes(model.head)
        tables = [model.tokens, model.mtp_tokens, model.ngrams.table if model.ngrams else None]
        return cls(
            dense,
            expert,
            chance,
            tables=sum(table.nbytes for table in tables if table is not None),
            tied=model.tokens.nbytes if model.is_tied else 0,
        )

    def resident(self, plan: Plan) -> Bool[np.ndarray, "L E"]:
        """Which experts the plan puts on a device."""
        held = np.zeros(self.expert.shape, bool)
        for stage in plan.stages:
            for layer, experts in zip(stage.layers, stage.resident, strict=True):
                held[layer, list(experts)] = True
        return held


class Ram(NamedTuple):
    """The bytes of RAM that a run takes. What it cannot hold of the mapped weights is reread from the disk."""

    program: int
    state: int  # this and `dense` only where the CPU runs the stages
    dense: int
    experts: int
    tables: int
    free: int

    @classmethod
    def of(cls, use: WeightUse, plan: Plan, hardware: Hardware, free: int) -> Self:
        if hardware.gpus:
            offloaded = int(use.expert[~use.resident(plan)].sum())
            return cls(_PROGRAM, state=0, dense=0, experts=offloaded, tables=use.tables, free=free)
        return cls(
            _PROGRAM,
            state=sum(stage.bytes[kind] for stage in plan.stages for kind in IN_RAM),
            dense=int(use.dense.sum()) + plan.stages[-1].bytes["drafter"],
            experts=int(use.expert.sum()),
            tables=use.tables - use.tied,
            free=free,
        )

    @property
    def needed(self) -> int:
        """The RAM with which no weight is read from the disk twice. The tables can stay there at little cost."""
        return self.program + self.state + self.dense + self.experts

    @property
    def short(self) -> int:
        return max(0, self.needed - self.free)


class Traffic(NamedTuple):
    """What one token reads from one tier."""

    bytes: float
    seconds: float


class Ceiling(NamedTuple):
    """The highest speed of decoding that the bandwidths allow."""

    tok_s: float
    reads: dict[Tier, Traffic]

    @property
    def limit(self) -> Tier:
        """The tier that takes the most time."""
        return max(self.reads, key=lambda tier: self.reads[tier].seconds)


class Estimate(NamedTuple):
    plan: Plan
    ram: Ram
    ceiling: Ceiling


def estimate(model: Model, use: WeightUse, hardware: Hardware, host: Host) -> Estimate | DoesNotFit:
    """Plan the hardware's config, and find its ceiling. A refusal is returned, not raised."""
    try:
        plan = make_plan(model, hardware.config, hardware.resources)
        if not hardware.gpus:
            check_ram(plan.stages, plan.slots, host.free_ram)
    except DoesNotFit as refusal:
        return refusal
    ram = Ram.of(use, plan, hardware, host.free_ram)
    return Estimate(plan, ram, ceiling(use, plan, hardware, host, ram))


def ceiling(use: WeightUse, plan: Plan, hardware: Hardware, host: Host, ram: Ram) -> Ceiling:
    if not hardware.gpus:
        every = np.ones(use.expert.shape, bool)
        reads = _host_reads(use, int(use.dense.sum()), every, host, ram)
        return Ceiling(1 / sum(read.seconds for read in reads.values()), reads)
    resident = use.resident(plan)
    reads = _host_reads(use, 0, ~resident, host, ram)
    dense, experts = _card_reads(use, plan, hardware, resident)
    # A token passes the stages in turn. Only a layer's own experts overlap with those that the CPU computes.
    seconds = dense.seconds + max(experts.seconds, sum(read.seconds for read in reads.values()))
    cards = Traffic(dense.bytes + experts.bytes, dense.seconds + experts.seconds)
    return Ceiling(1 / seconds, {"cards": cards, **reads})


def _card_reads(
    use: WeightUse, plan: Plan, hardware: Hardware, resident: Bool[np.ndarray, "L E"]
) -> tuple[Traffic, Traffic]:
    """The reads of dense weights, which each card of a stage makes, and of resident experts, which they share."""
    speeds = np.array([hardware.bandwidth(i) for i, stage in enumerate(plan.stages) for _ in stage.layers])
    experts = (use.expert * use.chance * resident).sum(axis=1)
    return _traffic(use.dense, speeds), _traffic(experts, hardware.config.expert_shards * speeds)


def _host_reads(
    use: WeightUse, dense: int, on_host: Bool[np.ndarray, "L E"], host: Host, ram: Ram
) -> dict[Tier, Traffic]:
    """The CPU's reads, if RAM keeps what is read most often: the dense weights, then the likeliest experts."""
    sizes = np.concatenate([[dense], use.expert[on_host]])
    chances = np.concatenate([[1.0], use.chance[on_host]])
    order = np.argsort(-chances, kind="stable")
    sizes, chances = sizes[order], chances[order]
    room = max(0, ram.free - ram.program - ram.state)
    paged = np.clip(sizes.cumsum() - room, 0, sizes)
    return {
        "ram": _traffic((sizes - paged) * chances, host.ram_bandwidth),
        "disk": _traffic(paged * chances, host.disk_bandwidth),
    }


def _traffic(sizes: np.ndarray, gb_s: np.ndarray | float) -> Traffic:
    return Traffic(float(sizes.sum()), float((sizes / (gb_s * 1e9)).sum()))
