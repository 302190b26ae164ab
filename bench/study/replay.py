"""Running someone's record again, and comparing the ids."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.harness import FOLDER, Json, Table
from bench.study import figures, report
from bench.study.plan import FILE_KEYS, Plan
from bench.study.record import Record
from bench.study.runner import Runner
from strata_jax import StrataError
from strata_jax.base.notices import say
from strata_jax.kernels.native import library


def _locate(record: Record, key: str, name: str, files: Sequence[str], given: Mapping[str, str]) -> str:
    """What stands here for a file that the record names. A name in the hub can stand for itself."""
    file_names = [Path(name).name]
    if name == record.plan.keys.get("model"):  # it comes first; a repository's file has a name of its own
        file_names += [file["name"] for file in record.manifest["files"][:1]]
    for file in [*files, *given.values()]:
        if Path(file).name in file_names:
            return file
    is_the_only_one = sum(other == key for other, _ in record.plan.files()) == 1
    if key in given and is_the_only_one:
        return given[key]
    if not name.startswith(FOLDER):
        return name
    if key == "mtp" and is_the_only_one and record.draft_heads:
        model = record.plan.keys["model"].replace(FOLDER, "FOLDER")
        raise StrataError(
            "the record needs a draft head, and any head for its model gives the same tokens; "
            f"make one with `python -m strata_jax.fit_draft --model {model} --output head.gguf`, and add "
            "--mtp head.gguf"
        )
    raise StrataError(f"the record needs {Path(name).name}; give its path with --files")


def local_plan(record: Record, files: Sequence[str], given: Mapping[str, str]) -> Plan:
    """The record's plan for this checkout. `files` are matched by their names, and `given` by their keys."""

    def local(keys: Json) -> Json:
        located = {key: _locate(record, key, keys[key], files, given) for key in FILE_KEYS if keys.get(key)}
        return {key: value for key, value in keys.items() if key != "python"} | located

    arms = {name: local(keys) for name, keys in record.plan.arms.items()}
    plan = dataclasses.replace(record.plan, keys=local(record.plan.keys), arms=arms)
    plan.check()
    used = {name for _, name in plan.files()}
    recorded = {file["name"] for file in record.manifest["files"]}  # a later shard is used, but not named
    for file in [*files, *given.values()]:
        if file not in used and Path(file).name not in recorded:
            say(f"{file} is not used, since the record has no file that it could stand for")
    return plan


def foresee(record: Record) -> None:
    """Say before the run if this machine's kernels are not the record's, and how to get those."""
    arms = record.figures()["arms"].values()
    theirs = {name for arm in arms for name in arm["instruction_set"]} - {figures.NONE}
    ours = library.available() or [figures.NONE]
    for name in sorted(theirs - {ours[-1]}):
        remedy = (
            f"set STRATA_JAX_ISA={name} to match it"
            if name in ours
            else "if the ids differ, the arms are still compared with each other"
        )
        say(f"the record's instruction set is {name}, and your {ours[-1]} may round otherwise; {remedy}")


def run(record: Record, plan: Plan, output: str | Path, minutes: float) -> Record:
    """Make a new record of the same prompts. Only a draft head may be another file, as drafts are verified."""
    runner = Runner(plan, output, minutes)
    described = runner.describe()
    have = {file["sha256"] for file in described["files"]}
    others = [file for file in record.manifest["files"] if file["sha256"] not in have]
    for file in others:
        if file["sha256"] not in record.draft_heads:
            raise StrataError(f"this {file['name']} is not the record's: its SHA-256 differs")
    if others:
        say("this draft head is not the record's; that changes speeds and counts of drafts, and no token")
    return runner.run(described, record.prompts)


def differences(record: Record, again: Record) -> list[str]:
    """A line for each arm and prompt whose ids are not the record's."""
    starts = record.starts() + again.starts()
    lines = []
    for arm in again.plan.arms:
        for prompt in again.plan.prompts:
            requests = figures.requests_of(starts, arm, prompt)
            if (position := figures.first_difference(figures.outputs(requests))) is not None:
                lines.append(f"{arm}, {prompt}: the ids differ from token {position}")
            elif any("error" in request for request in requests):
                lines.append(f"{arm}, {prompt}: a request failed")
    return lines


def conditions(record: Record, again: Record) -> Table:
    """The conditions of both runs side by side. Equal ids are promised only under equal conditions."""
    there, here = (report.conditions(each, each.figures()) for each in (record, again))
    return [["Conditions", "In the record", "Here"], *([label, there[label], here[label]] for label in there)]
