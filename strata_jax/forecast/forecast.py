"""From a config to the whole answer, with no weights read."""

from collections.abc import Callable
from typing import NamedTuple

from strata_jax.base.config import Config
from strata_jax.base.notes import Notices
from strata_jax.forecast.advice import Advice, Value, best_advice
from strata_jax.forecast.disk import Disk, disks
from strata_jax.forecast.hardware import Hardware, Host
from strata_jax.forecast.outcome import Feasible, Outcome, assess, try_out
from strata_jax.forecast.usage import Usage
from strata_jax.models.model import Model
from strata_jax.placement.layout import model_of
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.weights.found import DiskNeed
from strata_jax.weights.locate import find_model, find_mtp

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
