"""What a forecast is for: this machine's devices or cards named by the user, and the host beside them."""

import re
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from strata_jax.base.display import format_size
from strata_jax.base.errors import StrataError, brief
from strata_jax.base.notices import Notices
from strata_jax.base.settings import Size, between, parse
from strata_jax.config import Config, device_count
from strata_jax.kernels import choice
from strata_jax.models.model import Model
from strata_jax.planning import devices
from strata_jax.planning.planner import StageResources, budgets, fit_config, survey

Bandwidth = Annotated[float, between(0.001, 1e6)]  # GB/s
_LEAST_MEMORY = 70 << 20  # less would leave a budget that is rounded down to nothing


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
    """By its short name or its full one, such as `NVIDIA GeForce RTX 4080 SUPER`."""
    return KNOWN.get(_BRANDS.sub("", name.lower()).replace("super", "s"))


def parse_card(text: str) -> CardKind:
    """Read a listed card's name, or any other's memory and GB/s, as in `20GiB@800`."""
    if "@" in text:
        memory, _, speed = text.partition("@")
        bandwidth = parse("a card's bandwidth in GB/s", Bandwidth, speed.lower().strip().removesuffix("gb/s"))
        size = parse("a card's memory", Size, memory)
        if size < _LEAST_MEMORY:
            raise StrataError(f"a card of {size:,} bytes is too small to plan for")
        return CardKind("card", size, bandwidth)
    if card := listed_card(text):
        return card
    raise StrataError(
        f"unknown card {brief(text)}; use one of {', '.join(KNOWN)}, or give its memory and GB/s, as in 20GiB@800"
    )


_SOME_CARD = CardKind("card", memory=0, bandwidth=360.0)  # one that is known only by `device_memory`


class Host(NamedTuple):
    """The RAM and the disk from which the CPU reads weights."""

    free_ram: int
    ram_bandwidth: float  # GB/s
    disk_bandwidth: float


class Gpu(NamedTuple):
    title: str
    budget: int  # what a plan may take of it
    bandwidth: float  # GB/s
    on_xla: bool  # it gets XLA's slow kernels in place of ours


class _AbsentCard(NamedTuple):
    """A card that is not here, with the attributes that a load's rules read of a JAX device."""

    id: int
    kind: CardKind

    @property
    def device_kind(self) -> str:
        kind = self.kind
        is_described = kind.memory and not kind.capability
        return f"{format_size(kind.memory)} at {kind.bandwidth:g} GB/s" if is_described else kind.title

    @property
    def compute_capability(self) -> str:
        return self.kind.capability

    def pool(self) -> devices.CardMemory | None:
        return devices.idle_pool(self.kind.memory) if self.kind.memory else None


class Hardware(NamedTuple):
    """The devices that a forecast is for."""

    config: Config  # fitted to the model and to these devices
    resources: Sequence[StageResources]  # of each stage, as the planner sees them
    gpus: Sequence[Gpu]  # in stage order; none where the CPU runs it all
    is_present: bool

    def bandwidth(self, stage: int) -> float:
        """The GB/s of the stage's slowest GPU."""
        shards = self.config.expert_shards
        return min(gpu.bandwidth for gpu in self.gpus[stage * shards : (stage + 1) * shards])


def is_for_absent_cards(config: Config, *, named: bool) -> bool:
    """Whether to plan for described cards: always if the user `named` or sized them, and else with no GPU here."""
    for name in config.cards or ():
        parse_card(name)  # a wrong name is refused before any header is fetched
    if config.device_memory != "auto":
        return True
    if not config.cards:
        return False
    return named or (config.platform != "cpu" and not devices.has_gpu(config))


def present(asked: Config, model: Model, notes: Notices) -> Hardware:
    """Describe this machine, just as a load would find it."""
    config, stages, resources = survey(asked, model, notes)
    gpus = [
        _present_gpu(device, own.memory, config, notes)
        for stage, own in zip(stages, resources, strict=True)
        for device in stage
        if device.platform != "cpu" and own.memory
    ]
    return Hardware(config, resources, gpus, is_present=True)


def _present_gpu(device: devices.Device, budget: int, config: Config, notes: Notices) -> Gpu:
    listed = listed_card(device.device_kind)
    bandwidth = listed.bandwidth if listed else devices.bandwidth(device)
    on_xla = not choice.gets_gpu_kernels(config.kernels, device, notes)
    return Gpu(device.device_kind, budget, bandwidth, on_xla)


def absent(
    asked: Config, model: Model, notes: Notices, bandwidths: Sequence[float] = (), *, named: bool = True
) -> Hardware:
    """Describe the config's `cards`, under a load's rules. `bandwidths` override those in the table.

    Cards that the user has not `named` are only a config's guess, which a larger `device_memory` overrules.
    """
    for note in model.notes:
        notes.mention(note)
    shards = asked.expert_shards
    count = device_count(asked, default=max(shards, len(asked.cards or ())))
    if count % shards:
        raise StrataError(f"expert_shards ({shards}) must divide the number of cards ({count})")
    config = fit_config(asked, model, count // shards, notes)
    first, chosen = _absent_cards(asked, count)
    if not bandwidths and devices.may_reorder(asked):
        chosen.sort(key=lambda card: card.kind.bandwidth)
    speeds = _one_each(bandwidths, count) if bandwidths else [card.kind.bandwidth for card in chosen]
    sizes = budgets(config)
    chosen = chosen[: len(sizes)]  # a shallow model leaves cards over
    if not named and any(map(_is_too_small, chosen, sizes)):
        chosen = [card._replace(kind=_SOME_CARD) for card in chosen]
    stages = [slice(start, start + shards) for start in range(0, len(chosen), shards)]
    devices.check_shards([chosen[stage] for stage in stages])
    for card in chosen:
        if card.compute_capability and first.compute_capability:
            devices.check_generation(card, first)
    shares = devices.divide(chosen, sizes, _AbsentCard.pool, notes)
    gpus = [
        Gpu(card.kind.title, share, speed, _on_xla(card, config, notes))
        for card, share, speed in zip(chosen, shares, speeds, strict=False)
    ]
    resources = [
        StageResources(min(gpu.budget for gpu in gpus[stage]), min(gpu.bandwidth for gpu in gpus[stage]))
        for stage in stages
    ]
    return Hardware(config, resources, gpus, is_present=False)


def _is_too_small(card: _AbsentCard, size: int | None) -> bool:
    return bool(size and (pool := card.pool()) and size > pool.free)


def _on_xla(card: _AbsentCard, config: Config, notes: Notices) -> bool:
    """Whether the card would get XLA's kernels. One of unknown kind is taken to be new enough for ours."""
    if not choice.wants_gpu_kernels(config.kernels):
        return True
    return bool(card.compute_capability) and not choice.takes_gpu_kernels(card, notes)


def _absent_cards(asked: Config, count: int) -> tuple[_AbsentCard, list[_AbsentCard]]:
    """The machine's first card, and those that `devices` chooses."""
    ids = asked.devices if isinstance(asked.devices, tuple) else range(count)
    kinds = [parse_card(name) for name in asked.cards or ()] or [_SOME_CARD]
    if len(kinds) == 1:
        kinds *= max(ids) + 1
    if max(ids) >= len(kinds):
        raise StrataError(f"cards names {len(kinds)} cards, but devices needs {max(ids) + 1}")
    return _AbsentCard(0, kinds[0]), [_AbsentCard(i, kinds[i]) for i in ids]


def _one_each(values: Sequence[float], count: int) -> Sequence[float]:
    if len(values) not in (1, count):
        raise StrataError(f"bandwidth has {len(values)} values for {count} devices")
    return [*values] * (count // len(values))
