"""The answer of `strata-jax plan`, with no weights read: an estimate, the disk space, and advice."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from strata_jax.base.notices import Notices
from strata_jax.base.writing import free_bytes
from strata_jax.config import Config
from strata_jax.models.model import Model
from strata_jax.planning.estimate import Feasible, Outcome, Usage, assess, try_out
from strata_jax.planning.hardware import Hardware, Host
from strata_jax.planning.planner import model_of
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.weights.locate import find_model, find_mtp
from strata_jax.weights.outline import DiskNeed


class Disk(NamedTuple):
    folder: Path  # the first that is written to, of those on it
    to_download: int
    to_import: int
    free: int | None  # some network file systems do not say

    @property
    def needed(self) -> int:
        return self.to_download + self.to_import

    @property
    def short(self) -> int:
        return 0 if self.free is None else max(0, self.needed - self.free)


def disks(needs: Iterable[DiskNeed]) -> list[Disk]:
    by_device = collections.defaultdict(list)
    for need in needs:
        by_device[_existing(need.folder).stat().st_dev].append(need)
    return [_disk(own) for own in by_device.values()]


def _existing(folder: Path) -> Path:
    whole = folder.absolute()
    return next(filter(os.path.exists, [whole, *whole.parents]))


def _disk(needs: list[DiskNeed]) -> Disk:
    return Disk(
        needs[0].folder,
        to_download=sum(need.size for need in needs if need.purpose == "download"),
        to_import=sum(need.size for need in needs if need.purpose == "import"),
        free=free_bytes(_existing(needs[0].folder)),
    )


WORTHWHILE = 0.02  # a smaller gain in the ceiling is not worth a change

_CONTEXTS = (131072, 32768, 8192, 4096, 2048, 1024, 512)
_CHUNKS = (512, 128, 32)  # 128 is too few for missed experts to be uploaded, which frees their slots

Value = int | str
Replan = Callable[[str, Value], Outcome]


class _Lever(NamedTuple):
    setting: str
    values: list[Value]  # the mildest first
    price: str = ""


class Advice(NamedTuple):
    setting: str
    value: Value
    price: str  # what is given up, if anything
    tok_s: float  # the ceiling then


def best_advice(config: Config, now: Outcome, replan: Replan) -> Advice | None:
    """Of the changes that make it fit, or that are worthwhile, the one with the highest ceiling."""
    least = (1 + WORTHWHILE) * now.ceiling.tok_s if isinstance(now, Feasible) else 0
    found = filter(None, (_mildest_that_fits(lever, replan) for lever in _levers(config, now)))
    return max((advice for advice in found if advice.tok_s >= least), key=lambda a: a.tok_s, default=None)


def _mildest_that_fits(lever: _Lever, replan: Replan) -> Advice | None:
    for value in lever.values:
        if isinstance(then := replan(lever.setting, value), Feasible):
            return Advice(lever.setting, value, lever.price, then.ceiling.tok_s)
    return None


def _levers(config: Config, now: Outcome) -> Iterator[_Lever]:
    """Those that cost nothing come first, and so win a tie."""
    if config.expert_cache != "auto":
        yield _Lever("expert_cache", ["auto"])
    if config.split not in ("auto", ()):
        yield _Lever("split", ["auto"])
    if (now.plan.slots if isinstance(now, Feasible) else config.slots) not in (1, "auto"):
        yield _Lever("slots", [1], "requests then run one at a time")
    if config.kv != "int8":
        yield _Lever("kv", ["int8"], "keys and values are then rounded more")
    chunks: list[Value] = [rows for rows in _CHUNKS if rows < config.prefill_chunk]
    yield _Lever("prefill_chunk", chunks, "long prompts are then read more slowly")
    contexts: list[Value] = [tokens for tokens in _CONTEXTS if tokens < config.context]
    yield _Lever("context", contexts, "a prompt and its answer must then fit in that")


FindHardware = Callable[[Config, Model, Notices], Hardware]


class Forecast(NamedTuple):
    hardware: Hardware
    host: Host
    disks: list[Disk]
    outcome: Outcome
    advice: Advice | None
    tok_s_with_ram: float | None  # the ceiling if RAM were not short

    @property
    def runs(self) -> bool:
        return isinstance(self.outcome, Feasible) and not any(disk.short for disk in self.disks)


def _read_outline(config: Config) -> tuple[Model, list[DiskNeed]]:
    found = find_model(config.model)
    main = found.outline()
    sidecar = find_mtp(config.mtp).outline() if config.mtp else None
    model = model_of(config, found, main.file, sidecar.file if sidecar else None)
    Tokenizer(main.file.metadata, name=main.file.path)  # one that a load would refuse is refused now
    return model, [*main.disk, *(sidecar.disk if sidecar else ())]


def forecast(asked: Config, find_hardware: FindHardware, host: Host) -> Forecast:
    model, needs = _read_outline(asked)
    notes, usage = Notices(asked.strict), Usage.of(model, asked)
    hardware = find_hardware(asked, model, notes)
    now = try_out(model, usage, hardware, host)

    def replan(setting: str, value: Value) -> Outcome:
        changed = asked.replace(**{setting: value})
        return try_out(model, usage, find_hardware(changed, model, notes), host)

    with_ram = None
    if isinstance(now, Feasible) and now.ram.short:
        with_ram = assess(now.plan, usage, hardware, host._replace(free_ram=now.ram.needed)).ceiling.tok_s
    return Forecast(hardware, host, disks(needs), now, best_advice(hardware.config, now, replan), with_ram)
