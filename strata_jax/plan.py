"""Print where a model would go, from its headers alone.

With --device_memory, the plan is for cards of that size, whether or not this machine has them.
"""

import json
from typing import Annotated, Any

from strata_jax import Config, Plan, StrataError
from strata_jax.api import cli
from strata_jax.base.config import device_count
from strata_jax.base.notes import Notes
from strata_jax.base.settings import Some, between, parse
from strata_jax.models.model import Model
from strata_jax.placement.fit import budgets, fit_config
from strata_jax.placement.layout import lay_out, read_weights
from strata_jax.placement.planner import Card, make_plan

_SOME_CARD_GB_S = 360.0
_Speeds = Some[Annotated[float, between(1, 1e6)]]


def _parser() -> cli.Parser:
    parser = cli.Parser("strata_jax.plan", __doc__)
    parser.add_switch("json", "print JSON instead of a table")
    parser.add_argument("--bandwidth", metavar="192,936", help="GB/s of each absent card, for split: auto")
    parser.add_config()
    return parser


def _for_absent_cards(asked: Config, model: Model, bandwidth: str | None, notes: Notes) -> Plan:
    shards = asked.expert_shards
    config = fit_config(asked, model, device_count(asked, default=shards) // shards, notes)
    count, sizes = device_count(config), budgets(config)
    speeds = parse("bandwidth", _Speeds, bandwidth or _SOME_CARD_GB_S)
    if len(speeds) == 1:
        speeds *= count
    if len(speeds) != count:
        raise StrataError(f"bandwidth has {len(speeds)} values for {count} devices")
    stages = (slice(i, i + shards) for i in range(0, count, shards))
    return make_plan(model, config, [Card(min(filter(None, sizes[own])), min(speeds[own])) for own in stages])


def _main(args: Any) -> None:
    asked = cli.config_from(args)
    if args.bandwidth and asked.device_memory == "auto":
        raise StrataError("--bandwidth describes absent cards, so it needs --device_memory")
    _, model = read_weights(asked)
    notes = Notes(asked.strict)
    if asked.device_memory != "auto":
        plan = _for_absent_cards(asked, model, args.bandwidth, notes)
    else:
        plan = lay_out(asked, model, notes).plan
    print(json.dumps(plan.to_dict()) if args.json else plan)


if __name__ == "__main__":
    cli.run(_main, _parser())
