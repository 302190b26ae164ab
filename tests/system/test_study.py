"""`bench.study` with real engines in processes of their own. `unit/test_study.py` has the rest."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from bench.study import __main__ as study
from bench.study import figures, replay, report
from bench.study.record import Record
from strata_jax import StrataError
from tests.support.common import ROOT

pytestmark = pytest.mark.usefixtures("hub_at")

PLAN = """
keys: {platform: cpu, context: 128, prefill_chunk: 16, draft: none}
arms:
  plain: {}
  swapping: {adapt: async, python: PYTHON}
  broken: {device_memory: 1kB}
workloads: [prose, code]
lengths: 90
max_tokens: 30
repetitions: 1
options: {temperature: 1}
"""


def main(*args):
    return study._main(study._parser().parse_args(list(map(str, args))))


class Ran(NamedTuple):
    record: Record
    killed_start: dict  # what the first run had written
    plan_file: Path
    model_file: Path


def run_args(plan_file, model_file, output):
    return ["run", plan_file, "--model", model_file, "--execute", "--output", output]


@pytest.fixture(scope="module")
def ran(model, tmp_path_factory):
    """A study whose first run was killed after one measured request."""
    home = tmp_path_factory.mktemp("my secret folder")
    (home / "plan.yaml").write_text(PLAN.replace("PYTHON", sys.executable))
    path = shutil.copy(model("granitemoe"), home / "tiny.gguf")
    args = run_args(home / "plan.yaml", path, home / "record")
    # The run stops itself at that point, so that no timing decides where.
    code = (
        "import os, runpy; from bench.study.record import Record; write = Record.write\n"
        "def once(self, name, value): write(self, name, value); value['requests'][1:] and os.kill(os.getpid(), 9)\n"
        "Record.write = once; runpy.run_module('bench.study', run_name='__main__')"
    )
    assert subprocess.run([sys.executable, "-c", code, *map(str, args)], cwd=ROOT).returncode == -9
    (before,) = Record(home / "record").starts()
    assert main(*args) == 1  # since one arm fails
    return Ran(Record(home / "record"), before, home / "plan.yaml", path)


def test_a_killed_run_resumes_without_losing_or_repeating_a_request(ran):
    first, second, *_ = ran.record.starts()
    assert first == ran.killed_start
    assert [r["prompt"] for r in first["requests"]] == ["warm-up/90", "prose/90"]
    assert [r["prompt"] for r in second["requests"]] == ["warm-up/90", "code/90"]
    ran.record.verify()
    with pytest.raises(StrataError, match="finished record"):
        main(*run_args(ran.plan_file, ran.model_file, ran.record.folder))


def test_only_equal_outputs_are_compared(ran):
    found, page = ran.record.read("figures.json"), (ran.record.folder / "report.md").read_text()
    cells = {cell["arm"]: cell for cell in found["cells"]}
    assert cells["swapping"]["objection"] is None
    assert cells["broken"]["objection"] == "a request failed"
    assert (cells["broken"]["failed"], found["failed"]) == (1, 3)
    assert found["arms"]["swapping"]["not_run"] == ["adapt: async"] and not found["arms"]["plain"]["not_run"]
    assert "| adapt: async |" in page and "| Platform | cpu |" in page
    for index, what in [(2, "output"), (0, "warm-up")]:
        starts = ran.record.starts()
        starts[2]["requests"][index]["token_ids"][7] += 1
        changed = figures.compute(ran.record.plan, starts)
        assert f"observation only: the {what} differs from token 7" in report.page(ran.record, changed)
    starts[0]["requests"].append(starts[2]["requests"][1] | {"token_ids": [0]})
    changed = figures.compute(ran.record.plan, starts)
    assert changed["cells"][0]["repetitions_differ_at"] == 0


def test_no_private_path_survives(ran):
    private = ["secret", str(ROOT), sys.prefix, f"{Path.home()}/", str(ran.record.folder.parents[1])]
    published = b"".join(file.read_bytes() for file in ran.record.folder.rglob("*") if file.is_file())
    assert b"Traceback" in published and b"[folder]/tiny.gguf" in published
    assert not [text for text in private if text.encode() in published]


def test_replay_compares_ids(ran, model, tmp_path):
    record = Record(shutil.copytree(ran.record.folder, tmp_path / "copy"))
    with pytest.raises(StrataError, match=r"needs tiny\.gguf"):
        replay.local_plan(record, [], {})
    other = shutil.copy(model("llama"), tmp_path / "tiny.gguf")
    with pytest.raises(StrataError, match="SHA-256 differs"):
        main("replay", record.folder, "--files", other, "--execute", "--output", tmp_path / "new")
    start = record.starts()[1]
    start["requests"][1]["token_ids"][5] += 1
    record.write("starts/0001.json", start)
    plan = replay.local_plan(record, [str(ran.model_file)], {})
    del plan.arms["swapping"], plan.arms["broken"]
    again = replay.run(record, plan, tmp_path / "new", 5)
    assert replay.differences(record, again) == ["plain, code/90: the ids differ from token 5"]


def test_the_time_limit_and_the_gpu_guard_stop_a_run(ran, tmp_path, monkeypatch):
    with pytest.raises(StrataError, match="time limit"):
        main(*run_args(ran.plan_file, ran.model_file, tmp_path / "new"), "--minutes", 1e-9)
    assert not Record(tmp_path / "new").starts()
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '4242, train.py'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "gpu.yaml").write_text("arms: {a: }\nlengths: 90")
    with pytest.raises(StrataError, match=r"another job is using a GPU \(4242"):
        main(*run_args(tmp_path / "gpu.yaml", ran.model_file, tmp_path / "gpu"))
    with pytest.raises(StrataError, match="begun with other plan settings"):
        main(*run_args(tmp_path / "gpu.yaml", ran.model_file, tmp_path / "new"))
