"""What one config would come to: a plan with its RAM and its ceiling, or a refusal."""

from typing import NamedTuple

from strata_jax.forecast.ceiling import Ceiling, ceiling
from strata_jax.forecast.hardware import Hardware, Host
from strata_jax.forecast.ram import Ram
from strata_jax.forecast.usage import Usage
from strata_jax.models.model import Model
from strata_jax.placement.memory_plan import Plan
from strata_jax.placement.planner import make_plan
from strata_jax.placement.refusals import DoesNotFit, check_ram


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
