"""What a forecast is for: this machine's devices or cards named by the user, and the host beside them."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from strata_jax.base.display import format_size
from strata_jax.base.errors import StrataError, brief
from strata_jax.base.notices import Notices
from strata_jax.base.settings import Size, between, parse
from strata_jax.config import Config, device_count
from strata_jax.kernels import choice
from strata_jax.kernels.interface import Kernels
from strata_jax.models.model import Model
from strata_jax.planning import devices, kv_resident
from strata_jax.planning.devices import KNOWN, CardKind, listed_card
from strata_jax.planning.planner import StageResources, budgets, fit_config, needs_of_one_slot, survey

Bandwidth = Annotated[float, between(0.001, 1e6)]  # GB/s
_LEAST_MEMORY = 70 << 20  # less would leave a budget that is rounded down to nothing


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
    """The CPU, and the RAM and the disk from which it reads weights."""

    free_ram: int
    ram_bandwidth: float  # GB/s
    disk_bandwidth: float
    cores: int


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

    def memory(self) -> devices.CardMemory | None:
        return devices.idle_memory(self.kind.memory) if self.kind.memory else None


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
    on_xla = not choice.gets_gpu_kernels(config.kernels, device, notes)
    return Gpu(device.device_kind, budget, devices.bandwidth(device), on_xla)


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
    shares = devices.divide(chosen, sizes, _AbsentCard.memory, notes)
    gpus = [
        Gpu(card.kind.title, share, speed, _on_xla(card, config, notes))
        for card, share, speed in zip(chosen, shares, speeds, strict=False)
    ]
    on_xla = any(gpu.on_xla for gpu in gpus)
    needs = needs_of_one_slot(model, config, len(stages))
    windows = Kernels.windows if on_xla else choice.gpu_windows(needs)
    config = kv_resident.fitted(config, needs, notes, on_our_kernels=not on_xla)
    resources = [
        StageResources(
            min(gpu.budget for gpu in gpus[stage]), min(gpu.bandwidth for gpu in gpus[stage]), windows
        )
        for stage in stages
    ]
    return Hardware(config, resources, gpus, is_present=False)


def _is_too_small(card: _AbsentCard, size: int | None) -> bool:
    return bool(size and (memory := card.memory()) and size > memory.free)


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
