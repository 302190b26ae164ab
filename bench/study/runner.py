"""Running a plan into a record, from wherever an earlier run stopped."""

import contextlib
import dataclasses
import datetime
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from bench import workloads
from bench.harness import Json, Redactor, hardware, nvidia_smi
from bench.study import inputs, report
from bench.study.plan import Plan, Prompt, Start
from bench.study.record import Record
from strata_jax import StrataError
from strata_jax.base.files import user_path
from strata_jax.base.notices import say
from strata_jax.base.writing import clear_leftovers, write_text

_WORKER = Path(__file__).with_name("worker.py")


def _freeze_prompts(plan: Plan) -> dict[str, list[int]]:
    template = workloads.template_of(plan.keys["model"])

    def ids(prompt: Prompt) -> list[int]:
        # Copying makes drafts, so they are warmed up too. No measured prompt has this seed.
        workload, seed = ("copy_edit", 1) if prompt.is_warm_up else (prompt.workload, 0)
        return workloads.prompt_ids(template, workload, prompt.length, seed)

    return {str(prompt): ids(prompt) for prompt in plan.prompts}


def _remaining(record: Record, start: Start) -> list[Prompt]:
    """The requests that a start still lacks. A new process warms up again, but repeats no measured request."""
    earlier = (own for own in record.starts() if (own["arm"], own["repetition"]) == start)
    done = {request["prompt"] for own in earlier for request in own["requests"]}
    left = [prompt for prompt in record.plan.measured if str(prompt) not in done]
    wanted = {*left, *(prompt.warm_up for prompt in left)}
    return [prompt for prompt in record.plan.prompts if prompt in wanted]


@contextlib.contextmanager
def _worker(python: str, log: Path, deadline: float) -> Iterator[Callable[[Json], Json]]:
    """Start `worker.py` out of reach of Ctrl-C, and yield a function that sends it a message and gets the reply."""
    with log.open("wb") as errors:
        process = subprocess.Popen(
            [python, "-P", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            bufsize=0,
            start_new_session=True,
        )

    def ask(message: Json) -> Json:
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(message).encode() + b"\n")
        if (line := process.stdout.readline()).endswith(b"\n"):
            return dict(json.loads(line))
        if time.monotonic() >= deadline:
            raise StrataError("the time limit has passed; the same command goes on from here")
        return {"error": f"the engine's process ended with status {process.wait()}", "fatal": True}

    alarm = threading.Timer(deadline - time.monotonic(), process.kill)
    alarm.start()
    with process:
        try:
            yield ask
        finally:
            alarm.cancel()
            process.kill()


def _publish(record: Record) -> None:
    from strata_jax.base import plots

    found = record.figures()
    record.write("figures.json", found, indent=1)
    write_text(record.folder / "report.md", report.page(record, found))
    plots.save(report.plot(found), record.folder / "plot.png")
    record.finish()


class Runner:
    def __init__(self, plan: Plan, folder: str | Path, minutes: float) -> None:
        self._plan = plan
        self._folder = user_path(folder)
        self._deadline = time.monotonic() + 60 * minutes
        pythons = inputs.interpreters(plan)
        keyed = [(key, file) for key, name in plan.files() for file in inputs.files_of(key, name)]
        self._files = [file for _, file in keyed]
        self._heads = [file for key, file in keyed if key == "mtp"]
        names = [name for _, name in plan.files()]
        self._redact = Redactor([*names, *pythons, *map(str, self._files)])

    def describe(self) -> Json:
        """What must be the same for a run to go on where another stopped."""
        digests = {file: inputs.sha256(file) for file in self._files}
        files = [
            {"name": file.name, "bytes": file.stat().st_size, "sha256": digests[file]} for file in self._files
        ]
        described: Json = {"plan": dataclasses.asdict(self._plan), "files": files, "hardware": hardware()}
        if self._heads:
            described["draft_heads"] = [digests[file] for file in self._heads]
        return dict(self._redact.data(described))

    def run(self, described: Json, prompts: dict[str, list[int]] | None = None) -> Record:
        record = self._open(described, prompts)
        with (record.folder / "manifest.json").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StrataError(f"another run is writing {record.folder}") from None
            for number, start in enumerate(self._plan.starts, 1):
                while left := _remaining(record, start):
                    say(f"start {number} of {len(self._plan.starts)}: {start.arm}")
                    self._start(record, start, left)
            _publish(record)
        return record

    def _open(self, described: Json, prompts: dict[str, list[int]] | None) -> Record:
        if not self._folder.exists():
            manifest = {"date": datetime.date.today().isoformat()} | described
            return Record.create(self._folder, manifest, prompts or _freeze_prompts(self._plan))
        record = Record(self._folder)
        for folder in (record.folder.parent, record.folder, record.folder / "starts"):
            clear_leftovers(folder)
        if record.finished:
            raise StrataError(f"{self._folder} is a finished record; choose another --output")
        if changed := [key for key, value in described.items() if record.manifest.get(key) != value]:
            raise StrataError(
                f"{self._folder} was begun with other {changed[0]} settings; choose another --output"
            )
        return record

    def _start(self, record: Record, start: Start, prompts: list[Prompt]) -> None:
        """Run one process. If it dies on a measured request, the requests after that are left for the next."""
        plan = self._plan
        name = f"starts/{len(record.starts()):04}"
        keys = dict(plan.arms[start.arm])
        python = os.path.expanduser(keys.pop("python", sys.executable))
        may_use_gpu = (plan.keys | keys).get("platform") != "cpu"
        if may_use_gpu and (jobs := nvidia_smi("--query-compute-apps=pid,process_name")):
            raise StrataError(f"another job is using a GPU ({jobs[0]}); run this again when it has ended")
        entry: Json = start._asdict() | {
            "page_cache": inputs.prepare_page_cache(self._files, plan.page_cache)
        }
        options = {"ignore_eos": True} | plan.options | {"max_tokens": plan.max_tokens}
        with tempfile.NamedTemporaryFile() as log, _worker(python, Path(log.name), self._deadline) as ask:
            loaded = ask({"config": plan.keys, "keys": keys})
            broken = loaded if "error" in loaded else None
            if not broken:
                entry |= loaded
            entry["requests"] = []
            for prompt in prompts:
                reply = broken or ask({"prompt": record.prompts[str(prompt)], "options": options})
                entry["requests"].append({"prompt": str(prompt)} | reply)
                logged = Path(log.name).read_text(errors="replace")
                write_text(record.folder / f"{name}.log", self._redact.text(logged))
                record.write(f"{name}.json", self._redact.data(entry))
                if reply.get("fatal") and not broken:
                    if not prompt.is_warm_up:
                        return
                    broken = reply  # or every new process would die on the same warm-up
