"""Run a plan into a record, verify a record, or replay one. Without --execute, no engine is started."""

import importlib
from typing import Any

from bench import measure
from bench.study import audit
from bench.study.plan import Plan, read_plan
from bench.study.record import Record
from bench.study.runner import Runner
from strata_jax import StrataError
from strata_jax.api import cli
from strata_jax.base.notes import say


def _parser() -> cli.Parser:
    parser = cli.Parser("bench.study", __doc__)
    parser.add_argument("action", choices=["run", "verify", "replay"])
    parser.add_argument(
        "source", help="to run, a plan: a file, `pipeline` or `order`; else a record's folder"
    )
    parser.add_switch("execute", "run it, and not only print the matrix")
    parser.add_argument("--output", metavar="FOLDER", help="the new record; an unfinished one is resumed")
    parser.add_argument("--minutes", type=float, default=120, help="the time limit (default: 120)")
    parser.add_switch("scaled", "run: use the plan's `scaled` section, for virtual CPU devices")
    parser.add_argument("--model", help="run: replaces the plan's")
    parser.add_argument("--mtp", help="run: replaces the plan's")
    parser.add_argument("--draft", help="run: replaces the plan's; `mtp` leaves out suffix lookup")
    parser.add_argument(
        "--files", nargs="+", default=[], help="replay: the record's model files, on this machine"
    )
    return parser


def _matrix(plan: Plan) -> str:
    rows = [
        [i, start.repetition + 1, start.arm, plan.arms[start.arm]] for i, start in enumerate(plan.starts, 1)
    ]
    return (
        f"{plan.title}\nEvery arm: {plan.keys}\n\n{measure.markdown(['Start', 'Repetition', 'Arm', 'Keys'], rows)}\n\n"
        f"Each start generates {plan.max_tokens} tokens after each of: {', '.join(map(str, plan.prompts))}"
    )


def _main(args: Any) -> int:
    if args.action == "run":
        overrides = {key: value for key in ("model", "mtp", "draft") if (value := getattr(args, key))}
        plan = read_plan(args.source, scaled=bool(args.scaled), overrides=overrides)
    else:
        audit.verify(record := Record(args.source))
        say(f"{args.source} verifies: its hashes and figures follow from its raw data")
        if args.action == "verify":
            return 0
        plan = audit.plan_to_replay(record, [*args.files, *filter(None, [args.model, args.mtp])])
    if not args.execute:
        print(_matrix(plan))
        say("this was a dry run; add --execute and --output FOLDER")
        return 0
    if not args.output or not 0 < args.minutes < 1e6:
        raise StrataError("--execute needs --output FOLDER, and --minutes above 0 and below a million")
    importlib.import_module("strata_jax.base.plots")  # fails now, and not after the runs, without Matplotlib
    if args.action == "replay":
        differences = audit.replay(record, plan, args.output, args.minutes)
        print("\n".join(differences) or "every request gave the record's ids")
        return 1 if differences else 0
    runner = Runner(plan, args.output, args.minutes)
    record = runner.run(runner.describe())
    print((record.folder / "report.md").read_text(encoding="utf-8"), end="")
    return 1 if record.read("figures.json")["failed"] else 0


if __name__ == "__main__":
    cli.run(_main, _parser())
