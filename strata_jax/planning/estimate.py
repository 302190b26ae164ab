"""What one config would come to: its plan, the RAM that it needs, and the ceiling on its speed."""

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


class Usage(NamedTuple):
    """L layers, with up to E experts each."""

    dense: Int[np.ndarray, " L"]  # bytes that every token reads; the last layer's include the head
    expert: Int[np.ndarray, "L E"]  # bytes; 0 where a layer has no such expert
    chance: Float[np.ndarray, "L E"]  # that a token reads the expert
    tables: int  # bytes, of which a token reads only a few rows
    tied: int  # those of them that are also the head

    @classmethod
    def of(cls, model: Model, config: Config) -> Self:
        """Experts are taken to be chosen as in the profile, or evenly."""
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
            tied=model.tokens.nbytes if model.head.output.weight is model.tokens else 0,
        )

    def resident(self, plan: Plan) -> Bool[np.ndarray, "L E"]:
        held = np.zeros(self.expert.shape, bool)
        for stage in plan.stages:
            for layer, experts in zip(stage.layers, stage.resident, strict=True):
                held[layer, list(experts)] = True
        return held


_PROGRAM = 1 << 30  # Python, JAX and the compiled programs, roughly


class Ram(NamedTuple):
    """Bytes. Weights and tables are mapped: what RAM cannot hold of them is read from the disk again and again."""

    program: int
    state: int  # this and `dense` only where the CPU runs the stages
    dense: int
    experts: int
    tables: int
    free: int

    @classmethod
    def of(cls, usage: Usage, plan: Plan, hardware: Hardware, free: int) -> Self:
        if hardware.gpus:
            offloaded = int(usage.expert[~usage.resident(plan)].sum())
            return cls(_PROGRAM, state=0, dense=0, experts=offloaded, tables=usage.tables, free=free)
        return cls(
            _PROGRAM,
            state=sum(stage.bytes[kind] for stage in plan.stages for kind in IN_RAM),
            dense=int(usage.dense.sum()) + plan.stages[-1].bytes["drafter"],
            experts=int(usage.expert.sum()),
            tables=usage.tables - usage.tied,
            free=free,
        )

    @property
    def needed(self) -> int:
        """For no weight to be read from the disk twice. The tables can stay there at little cost."""
        return self.program + self.state + self.dense + self.experts

    @property
    def short(self) -> int:
        return max(0, self.needed - self.free)

    @property
    def for_weights(self) -> int:
        return max(0, self.free - self.program - self.state)


Source = Literal["cards", "ram", "disk"]


class Read(NamedTuple):
    """What one token takes from one source."""

    bytes: float
    seconds: float


class Ceiling(NamedTuple):
    seconds: float  # of a token; less than its reads' sum, where cards and the CPU work at once
    reads: dict[Source, Read]

    @property
    def tok_s(self) -> float:
        return 1 / self.seconds

    @property
    def limit(self) -> Source:
        return max(self.reads, key=lambda source: self.reads[source].seconds)


def _seconds(size: float, gb_s: float) -> float:
    return size / (gb_s * 1e9)


def ceiling(usage: Usage, plan: Plan, hardware: Hardware, host: Host, ram: Ram) -> Ceiling:
    if not hardware.gpus:
        every = np.ones(usage.expert.shape, bool)
        reads = _host_reads(usage, int(usage.dense.sum()), every, host, ram)
        return Ceiling(sum(read.seconds for read in reads.values()), reads)
    resident = usage.resident(plan)
    reads = _host_reads(usage, 0, ~resident, host, ram)
    dense, experts = _card_reads(usage, plan, hardware, resident)
    # A token passes the stages in turn. Only a layer's own experts overlap with those that the CPU computes.
    seconds = dense.seconds + max(experts.seconds, sum(read.seconds for read in reads.values()))
    cards = Read(dense.bytes + experts.bytes, dense.seconds + experts.seconds)
    return Ceiling(seconds, {"cards": cards, **reads})


def _card_reads(
    usage: Usage, plan: Plan, hardware: Hardware, resident: Bool[np.ndarray, "L E"]
) -> tuple[Read, Read]:
    """Of dense weights, and of resident experts. A stage's cards each read the first, and share the second."""
    speeds = np.array([hardware.bandwidth(i) for i, stage in enumerate(plan.stages) for _ in stage.layers])
    experts = (usage.expert * usage.chance * resident).sum(axis=1)
    shards = hardware.config.expert_shards
    return (
        Read(float(usage.dense.sum()), float(sum(map(_seconds, usage.dense, speeds)))),
        Read(float(experts.sum()), float(sum(map(_seconds, experts, shards * speeds)))),
    )


def _host_reads(
    usage: Usage, dense: int, on_host: Bool[np.ndarray, "L E"], host: Host, ram: Ram
) -> dict[Source, Read]:
    """At best, RAM keeps what is read most often: the dense weights, and then the likeliest experts."""
    sizes = np.concatenate([[dense], usage.expert[on_host]])
    chances = np.concatenate([[1.0], usage.chance[on_host]])
    order = np.argsort(-chances, kind="stable")
    sizes, chances = sizes[order], chances[order]
    paged = np.clip(sizes.cumsum() - ram.for_weights, 0, sizes)
    from_ram, from_disk = float((sizes - paged) @ chances), float(paged @ chances)
    return {
        "ram": Read(from_ram, _seconds(from_ram, host.ram_bandwidth)),
        "disk": Read(from_disk, _seconds(from_disk, host.disk_bandwidth)),
    }


class Feasible(NamedTuple):
    plan: Plan
    ram: Ram
    ceiling: Ceiling


class Refusal(NamedTuple):
    shortfall: str


Outcome = Feasible | Refusal


def try_out(model: Model, usage: Usage, hardware: Hardware, host: Host) -> Outcome:
    try:
        plan = make_plan(model, hardware.config, hardware.cards)
        if not hardware.gpus:
            check_ram(plan.stages, plan.slots, host.free_ram)
    except DoesNotFit as refusal:
        return Refusal(refusal.shortfall)
    return assess(plan, usage, hardware, host)


def assess(plan: Plan, usage: Usage, hardware: Hardware, host: Host) -> Feasible:
    ram = Ram.of(usage, plan, hardware, host.free_ram)
    return Feasible(plan, ram, ceiling(usage, plan, hardware, host, ram))
