"""The most tokens a second that one request could decode without drafts, if only reading weights took time."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool

from strata_jax.forecast.hardware import Hardware, Host
from strata_jax.forecast.ram import Ram
from strata_jax.forecast.usage import Usage
from strata_jax.placement.memory_plan import Plan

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
