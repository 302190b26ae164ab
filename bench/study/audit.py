"""Checking someone's record: against its own raw data, and by running it again."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.study import figures, report
from bench.study.plan import FILE_KEYS, WARM_UP, Plan
from bench.study.record import HASHES, Json, Record
from bench.study.redact import FOLDER
from bench.study.runner import Runner
from strata_jax import StrataError
from strata_jax.base.files import read_text


def _problems(record: Record) -> Iterator[str]:
    stated, actual = record.read(HASHES), record.hashes()
    for name in sorted(stated.keys() | actual.keys()):
        if name not in actual:
            yield f"{name} is missing"
        elif name not in stated:
            yield f"{name} is not listed"
        elif stated[name] != actual[name]:
            yield f"{name} has changed"
    starts = record.starts()
    for start in record.plan.starts:
        own = [entry for entry in starts if entry["repetition"] == start.repetition]
        for prompt in record.plan.prompts:
            count = len(figures.requests_of(own, start.arm, prompt))
            if count == 0 or (count > 1 and prompt.workload != WARM_UP):  # each new process warms up again
                yield f"{start.arm} has {count} requests for {prompt} in repetition {start.repetition}"
    found = figures.compute(record.plan, starts)
    if found != record.read("figures.json"):
        yield "figures.json does not follow from the requests"
    if report.page(record, found) != read_text(record.folder / "report.md"):
        yield "report.md does not follow from the requests"


def verify(record: Record) -> None:
    if not record.finished:
        raise StrataError(f"{record.folder} is unfinished: it has no {HASHES}")
    with record.reading():
        if problem := next(_problems(record), None):
            raise StrataError(f"{record.folder} does not verify: {problem}")


def plan_to_replay(record: Record, files: Sequence[str]) -> Plan:
    """The record's plan for this checkout, with the files whose folders were redacted found among `files`."""
    here = {Path(file).name: file for file in files}

    def located(key: str, value: object) -> object:
        if key not in FILE_KEYS or not str(value).startswith(FOLDER):
            return value
        if (name := Path(str(value)).name) not in here:
            raise StrataError(f"the record needs {name}; give its path with --files")
        return here[name]

    def local(keys: Json) -> Json:
        return {key: located(key, value) for key, value in keys.items() if key != "python"}

    plan = record.plan
    plan = dataclasses.replace(plan, keys=local(plan.keys), arms={n: local(k) for n, k in plan.arms.items()})
    plan.check()
    return plan


def replay(record: Record, plan: Plan, output: str, minutes: float) -> list[str]:
    """Run the record's prompts again. Returns a line for each arm and prompt whose ids are not the record's."""
    runner = Runner(plan, output, minutes)
    described = runner.describe()
    have = {file["sha256"] for file in described["files"]}
    if other := [file["name"] for file in record.manifest["files"] if file["sha256"] not in have]:
        raise StrataError(f"this {other[0]} is not the record's: its SHA-256 differs")
    new = runner.run(described, record.prompts).starts()
    old = record.starts()
    differences = []
    for arm in plan.arms:
        for prompt in plan.prompts:
            requests = figures.requests_of(old + new, arm, prompt)
            if (position := figures.first_difference(figures.outputs(requests))) is not None:
                differences.append(f"{arm}, {prompt}: the ids differ from token {position}")
            elif any("error" in request for request in requests):
                differences.append(f"{arm}, {prompt}: a request failed")
    return differences
