"""Checking a record against its own raw data."""

from collections.abc import Iterator

from bench.study import figures, report, version1
from bench.study.record import HASHES, Record
from strata_jax import StrataError
from strata_jax.base.files import read_text


def _changed_files(record: Record) -> Iterator[str]:
    stated, actual = record.read(HASHES), record.hashes()
    for name in sorted(stated.keys() | actual.keys()):
        if name not in actual:
            yield f"{name} is missing"
        elif name not in stated:
            yield f"{name} is not listed"
        elif stated[name] != actual[name]:
            yield f"{name} has changed"


def _problems(record: Record) -> Iterator[str]:
    yield from _changed_files(record)
    plan, starts = record.plan, record.starts()
    for start in plan.starts:
        own = [entry for entry in starts if entry["repetition"] == start.repetition]
        for prompt in plan.prompts:
            count = len(figures.requests_of(own, start.arm, prompt))
            if count == 0 or (count > 1 and not prompt.is_warm_up):  # each new process warms up again
                yield f"{start.arm} has {count} requests for {prompt} in repetition {start.repetition}"
    if record.version == 1:
        compute, page = version1.compute, version1.page
    else:
        compute, page = figures.compute, report.page
    found = compute(plan, starts)
    if found != record.read("figures.json"):
        yield "figures.json does not follow from the requests"
    if page(record, found) != read_text(record.folder / "report.md"):
        yield "report.md does not follow from the requests"


def verify(record: Record) -> None:
    if not record.finished:
        raise StrataError(f"{record.folder} is unfinished: it has no {HASHES}")
    with record.reading():
        if problem := next(_problems(record), None):
            raise StrataError(f"{record.folder} does not verify: {problem}")
