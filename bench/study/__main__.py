"""Run a plan into a record, verify a record, or replay one. Without --execute, no engine is started."""

import importlib
from typing import Any

from bench.harness import markdown
from bench.study import inputs, replay
from bench.study.plan import MIN_REPETITIONS, Plan, read_plan
from bench.study.record import Record
from bench.study.runner import Runner
from strata_jax import StrataError
from strata_jax.base.notices import say
from strata_jax.cli import flags


def _parser() -> flags.Parser:
    parser = flags.Parser("bench.study", __doc__)
    parser.add_argument("action", choices=["run", "verify", "replay"])
    parser.add_argument("source", help="to run, a plan: a file, `pipeline` or `order`; else a record")
    parser.add_switch("execute", "run it, and not only print the matrix")
    parser.add_argument("--output", metavar="FOLDER", help="the new record; an unfinished one is resumed")
    parser.add_argument("--minutes", type=float, default=120, help="the time limit (default: 120)")
    parser.add_switch("scaled", "run: use the plan's `scaled` section, for virtual CPU devices")
    parser.add_argument("--model", help="replaces the plan's; to replay, it must have the record's bytes")
    parser.add_argument("--mtp", help="replaces the plan's; to replay, any head for the model will do")
    parser.add_argument("--draft", help="run: replaces the plan's; `mtp` leaves out suffix lookup")
    parser.add_argument("--files", nargs="+", default=[], help="replay: the record's files, on your disk")
    return parser


def _dry_run(plan: Plan) -> int:
    inputs.check(plan)
    starts = [[i, repetition + 1, arm, plan.arms[arm]] for i, (arm, repetition) in enumerate(plan.starts, 1)]
    print(f"{plan.title}\nEvery arm: {plan.keys}\n")
    print(*markdown([["Start", "Repetition", "Arm", "Keys"], *starts]), sep="\n")
    print(f"\nEach start generates {plan.max_tokens} tokens after: {', '.join(map(str, plan.prompts))}")
    say("this was a dry run; add --execute and --output FOLDER")
    return 0


def _given(args: Any, *keys: str) -> dict[str, str]:
    return {key: value for key in keys if (value := getattr(args, key))}


def _run(args: Any) -> int:
    plan = read_plan(args.source, scaled=bool(args.scaled), overrides=_given(args, "model", "mtp", "draft"))
    if len(plan.arms) > 1 and plan.repetitions < MIN_REPETITIONS:
        say(f"with fewer than {MIN_REPETITIONS} repetitions, the report will claim no difference in speed")
    if not args.execute:
        return _dry_run(plan)
    runner = Runner(plan, args.output, args.minutes)
    record = runner.run(runner.describe())
    print((record.folder / "report.md").read_text(encoding="utf-8"), end="")
    return 1 if record.read("figures.json")["failed"] else 0


def _replay(args: Any, record: Record) -> int:
    plan = replay.local_plan(record, args.files, _given(args, "model", "mtp"))
    replay.foresee(record)
    if not args.execute:
        return _dry_run(plan)
    again = replay.run(record, plan, args.output, args.minutes)
    say(f"this machine's speeds are in {again.folder / 'report.md'}")
    if differences := replay.differences(record, again):
        print(*differences, "", *markdown(replay.conditions(record, again)), sep="\n")
        return 1
    print("every request gave the record's ids")
    return 0


def _main(args: Any) -> int:
    if args.execute and args.action != "verify":
        if not args.output or not 0 < args.minutes < 1e6:
            raise StrataError("--execute needs --output FOLDER, and --minutes above 0 and below a million")
        importlib.import_module("strata_jax.base.plots")  # without Matplotlib, fail before the runs
    if args.action == "run":
        return _run(args)
    record = Record(args.source)
    record.verify()
    say(f"{args.source} verifies: its hashes and figures follow from its raw data")
    return _replay(args, record) if args.action == "replay" else 0


if __name__ == "__main__":
    flags.run(_main, _parser())
