"""The answer of `strata-jax plan`, with no weights read: an estimate, the disk space, and advice."""

import collections
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from strata_jax.base.notices import Notices
from strata_jax.base.writing import free_bytes
from strata_jax.config import Config
from strata_jax.models.model import Model
from strata_jax.planning.estimate import Estimate, WeightUse, ceiling, estimate
from strata_jax.planning.hardware import Hardware, Host
from strata_jax.planning.plan import DoesNotFit
from strata_jax.planning.planner import model_of
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.weights.locate import find_model, find_mtp
from strata_jax.weights.outline import DiskNeed

WORTHWHILE = 0.02  # a smaller gain in a request's time is not worth a change

_CONTEXTS = (131072, 32768, 8192, 4096, 2048, 1024, 512)
_CHUNKS = (512, 128, 32)  # 128 is too few for missed experts to be uploaded, which frees their slots
_LONG_CHUNKS = (2048,)  # a chunk reads or uploads an expert once, for however many rows

FindHardware = Callable[[Config, Model, Notices], Hardware]


class Disk(NamedTuple):
    """The bytes that one file system must take, and those that it has free."""

    folder: Path  # the first that is written to, of those on it
    to_download: int
    to_import: int
    free: int | None  # some network file systems do not say

    @property
    def short(self) -> int:
        return 0 if self.free is None else max(0, self.to_download + self.to_import - self.free)


class Advice(NamedTuple):
    """One setting to change."""

    setting: str
    value: int | str
    price: str  # what is given up, if anything
    tok_s: float  # the ceilings then
    prefill_tok_s: float


class Forecast(NamedTuple):
    """All that `strata-jax plan` reports."""

    hardware: Hardware
    host: Host
    disks: list[Disk]
    estimate: Estimate | DoesNotFit
    advice: Advice | None
    tok_s_with_ram: float | None  # the ceiling if RAM were not short

    @property
    def runs(self) -> bool:
        return isinstance(self.estimate, Estimate) and not any(disk.short for disk in self.disks)


def forecast(asked: Config, find_hardware: FindHardware, host: Host) -> Forecast:
    model, needs = _read_outline(asked)
    notes, use = Notices(asked.strict), WeightUse.of(model, asked)
    hardware = find_hardware(asked, model, notes)
    now = estimate(model, use, hardware, host)

    # Of each setting's mildest change that fits, the advice is the one with which a request takes least time.
    advice, best = None, now.request_s / (1 + WORTHWHILE) if isinstance(now, Estimate) else math.inf
    for setting, values, price in _changes(hardware.config.replace(kv_resident=asked.kv_resident), now):
        for value in values:
            then = estimate(model, use, find_hardware(asked.replace(**{setting: value}), model, notes), host)
            if isinstance(then, Estimate):
                if then.request_s < best:
                    advice, best = (
                        Advice(setting, value, price, then.ceiling.tok_s, then.prefill.tok_s),
                        then.request_s,
                    )
                break

    with_ram = None
    if isinstance(now, Estimate) and now.ram.short and not now.ram.is_capped:
        with_ram = ceiling(use, now.plan, hardware, host, now.ram._replace(free=now.ram.needed)).tok_s
    return Forecast(hardware, host, list(_disks(needs)), now, advice, with_ram)


def _read_outline(config: Config) -> tuple[Model, list[DiskNeed]]:
    """The model with hollow weights, and what must be written before it can be loaded."""
    found = find_model(config.model)
    main = found.outline()
    sidecar = find_mtp(config.mtp).outline() if config.mtp else None
    model = model_of(config, found, main.file, sidecar.file if sidecar else None)
    Tokenizer(main.file.metadata, name=main.file.path)  # one that a load would refuse is refused now
    return model, [*main.disk, *(sidecar.disk if sidecar else ())]


def _changes(config: Config, now: Estimate | DoesNotFit) -> Iterator[tuple[str, Sequence[int | str], str]]:
    """Each setting to try, its values from the mildest, and its price. The free ones come first, to win a tie."""
    for setting in ("expert_cache", "expert_ram", "kv_resident"):
        if getattr(config, setting) != "auto":
            yield setting, ["auto"], ""
    if config.split not in ("auto", ()):
        yield "split", ["auto"], ""
    if (now.plan.slots if isinstance(now, Estimate) else config.slots) not in (1, "auto"):
        yield "slots", [1], "requests then run one at a time"
    if config.kv != "int8":
        yield "kv", ["int8"], "keys and values are then rounded more"
    chunks = [rows for rows in _CHUNKS if rows < config.prefill_chunk]
    yield "prefill_chunk", chunks, "long prompts are then read more slowly"
    chunks = [rows for rows in _LONG_CHUNKS if config.prefill_chunk < rows <= config.context]
    yield "prefill_chunk", chunks, "running answers then wait longer behind a prompt"
    contexts = [tokens for tokens in _CONTEXTS if tokens < config.context]
    yield "context", contexts, "a prompt and its answer must then fit in that"


def _disks(needs: Iterable[DiskNeed]) -> Iterator[Disk]:
    """Add up the needs that fall on each file system."""
    by_device = collections.defaultdict(list)
    for need in needs:
        by_device[_nearest_existing(need.folder).stat().st_dev].append(need)
    for own in by_device.values():
        yield Disk(
            own[0].folder,
            to_download=sum(need.size for need in own if need.purpose == "download"),
            to_import=sum(need.size for need in own if need.purpose == "import"),
            free=free_bytes(_nearest_existing(own[0].folder)),
        )


def _nearest_existing(folder: Path) -> Path:
    whole = folder.absolute()
    return next(filter(os.path.exists, [whole, *whole.parents]))
