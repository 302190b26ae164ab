import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from bench.study import __main__ as study
from bench.study import audit, figures, machine, report
from bench.study.plan import read_plan
from bench.study.record import HASHES, Record
from bench.study.redact import Redactor
from bench.study.runner import Runner
from strata_jax import StrataError
from tests.conftest import ROOT

PLAN = """
keys: {platform: cpu, devices: 2, context: 128, prefill_chunk: 16, draft: none}
arms:
  plain: {}
  swapping: {adapt: async, python: PYTHON}
  other: {kv: f32}
  broken: {device_memory: 1kB}
workloads: [prose, code]
lengths: 90
max_tokens: 30
repetitions: 1
options: {temperature: 1}
"""
RESULTS = sorted((ROOT / "bench" / "results").glob("*/"))


def main(*args):
    return study._main(study._parser().parse_args(list(map(str, args))))


@pytest.fixture(scope="module")
def ran(model, tmp_path_factory):
    """A record whose first run was killed after one measured request, and what that run had written."""
    home = tmp_path_factory.mktemp("my secret folder")
    (home / "plan.yaml").write_text(PLAN.replace("PYTHON", sys.executable))
    path = shutil.copy(model("granitemoe"), home / "tiny.gguf")
    args = ["run", home / "plan.yaml", "--model", path, "--execute", "--output", home / "record"]
    # The run stops itself at that point, so that no timing decides where.
    code = (
        "import os, runpy; from bench.study.record import Record; write = Record.write\n"
        "def once(self, name, value): write(self, name, value); value['requests'][1:] and os.kill(os.getpid(), 9)\n"
        "Record.write = once; runpy.run_module('bench.study', run_name='__main__')"
    )
    assert subprocess.run([sys.executable, "-c", code, *map(str, args)], cwd=ROOT).returncode == -9
    (before,) = Record(home / "record").starts()
    assert main(*args) == 1  # since one arm fails
    return Record(home / "record"), before, args


def test_a_killed_run_resumes_without_losing_or_repeating_a_request(ran):
    record, before, args = ran
    first, second, *_ = record.starts()
    assert first == before and [r["prompt"] for r in first["requests"]] == ["warm-up/90", "prose/90"]
    assert [r["prompt"] for r in second["requests"]] == ["warm-up/90", "code/90"]
    audit.verify(record)
    with pytest.raises(StrataError, match="finished record"):
        main(*args)


def test_only_equal_outputs_get_a_ratio(ran):
    found, page = ran[0].read("figures.json"), (ran[0].folder / "report.md").read_text()
    cells = {cell["arm"]: cell for cell in found["cells"]}
    assert cells["swapping"]["speed_up"].keys() == set(figures.PHASES)
    assert (cells["broken"]["speed_up"], cells["broken"]["failed"], found["failed"]) == (None, 1, 3)
    assert found["arms"]["swapping"]["not_run"] == ["adapt: async"] and not found["arms"]["plain"]["not_run"]
    assert "| swapping | `adapt: async` was asked for, but never ran |" in page and "no GPU" in page
    for index, what in [(2, "output"), (0, "warm-up")]:
        starts = ran[0].starts()
        starts[2]["requests"][index]["token_ids"][7] += 1
        changed = figures.compute(ran[0].plan, starts)
        assert changed["cells"][-3]["speed_up"] is None
        assert f"observation only: the {what} differs from token 7" in report.page(ran[0], changed)
    starts[0]["requests"].append(starts[2]["requests"][1] | {"token_ids": [0]})
    assert "the repetitions of prose/90 differ from token 0" in report.page(
        ran[0], figures.compute(ran[0].plan, starts)
    )


def test_no_private_path_survives(ran):
    private = ["secret", str(ROOT), sys.prefix, f"{Path.home()}/", str(ran[0].folder.parents[1])]
    published = b"".join(file.read_bytes() for file in ran[0].folder.rglob("*") if file.is_file())
    assert b"Traceback" in published and b"[folder]/tiny.gguf" in published
    assert not [text for text in private if text.encode() in published]


def test_redaction(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "cpu.example.org")
    redact = Redactor(["/mnt/Ann Lee/m.gguf", "hf://org/repo/m.gguf", "some-org/repo:Q4_K_M"])
    for text, want in {
        "/mnt/Ann Lee/m.gguf is cut short": "[folder]/m.gguf is cut short",
        'File "/home/bob/x/y.py", line 3': 'File "[folder]/y.py", line 3',
        "in /home/bob, ~/a/b.json and ../c/d": "in [folder], [folder]/b.json and [folder]/d",
        "GPU-0a1b2c3d-1111-2222-3333-444455556666 on CPU.example.org": "[uuid] on [host]",
        "some-org/repo:Q4_K_M or https://hf.co/a/b": "some-org/repo:Q4_K_M or https://hf.co/a/b",
        "hf://org/repo/m.gguf at 3 tok/s": "hf://org/repo/m.gguf at 3 tok/s",
    }.items():
        assert redact.text(text) == want
    assert redact.data({"platform": "cpu", "notes": ["at cpu"]}) == {
        "platform": "cpu",
        "notes": ["at [host]"],
    }


@pytest.mark.parametrize(
    ("name", "old", "new", "rehash", "cause"),
    [
        ("starts/0000.json", '"length"', '"lengtH"', False, "starts/0000.json has changed"),
        ("figures.json", '"requests": 13', '"requests": 14', True, "figures.json does not follow"),
        ("report.md", "13 with", "14 with", True, "report.md does not follow"),
        ("starts/0000.json", '"decode_s": ', '"decode_s": 1e-9, "x": ', True, "figures.json does not follow"),
        ("starts/0000.json", "prose/90", "code/90", True, "plain has 0 requests for prose/90"),
        ("starts/0000.json", "{", "[", True, "damaged"),
        ("manifest.json", '"version": 1', '"version": 2', True, "version 2"),
    ],
)
def test_a_changed_byte_or_figure_fails_verify(ran, tmp_path, name, old, new, rehash, cause):
    record = Record(shutil.copytree(ran[0].folder, tmp_path / "copy"))
    (record.folder / name).write_text((record.folder / name).read_text().replace(old, new))
    if rehash:
        record.write(HASHES, record.hashes())
    with pytest.raises(StrataError, match=cause):
        main("verify", record.folder)


def test_replay_compares_ids(ran, model, tmp_path):
    record, path = Record(shutil.copytree(ran[0].folder, tmp_path / "copy")), ran[2][3]
    with pytest.raises(StrataError, match=r"needs tiny\.gguf"):
        audit.plan_to_replay(record, [])
    other = shutil.copy(model("llama"), tmp_path / "tiny.gguf")
    with pytest.raises(StrataError, match="SHA-256 differs"):
        main("replay", record.folder, "--files", other, "--execute", "--output", tmp_path / "new")
    start = record.starts()[1]
    start["requests"][1]["token_ids"][5] += 1
    record.write("starts/0001.json", start)
    plan = audit.plan_to_replay(record, [str(path)])
    del plan.arms["swapping"], plan.arms["other"], plan.arms["broken"]
    assert audit.replay(record, plan, tmp_path / "new", 5) == ["plain, code/90: the ids differ from token 5"]


def test_the_time_limit_and_the_gpu_guard_stop_a_run(ran, tmp_path, monkeypatch):
    args = [*ran[2][:-1], tmp_path / "new"]
    with pytest.raises(StrataError, match="time limit"):
        main(*args, "--minutes", 1e-9)
    assert not Record(tmp_path / "new").starts()
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '4242, train.py'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "gpu.yaml").write_text("arms: {a: }\nlengths: 90")
    with pytest.raises(StrataError, match=r"another job is using a GPU \(4242"):
        main("run", tmp_path / "gpu.yaml", *args[2:-1], tmp_path / "gpu")
    with pytest.raises(StrataError, match="begun with other plan settings"):
        main("run", tmp_path / "gpu.yaml", *args[2:])


def test_a_record_names_its_draft_head(model, tmp_path, capsys):
    files = {"model": str(model("granitemoe")), "mtp": str(model("qwen35"))}
    assert main("run", "pipeline", "--scaled", "--mtp", files["mtp"], "--draft", "mtp") == 0
    assert "'draft': 'mtp'" in capsys.readouterr().out
    described = Runner(read_plan("pipeline", scaled=True, overrides=files), tmp_path, 1).describe()
    assert described["draft_heads"] == [digest := machine.sha256(model("qwen35"))]
    assert described["plan"]["keys"]["mtp"] == "[folder]/qwen35.gguf"
    record = Record(RESULTS[1])
    record.manifest |= {"draft_heads": described["draft_heads"]}
    assert f"| Draft head, SHA-256 | {digest} |" in report.page(record, record.read("figures.json"))


def test_the_page_cache_is_measured(tmp_path):
    with (path := tmp_path / "hollow").open("wb") as file:
        file.truncate(1 << 22)
    assert [machine.prepare_page_cache([path], condition) for condition in ("as_found", "warm")] == [0, 1]


def test_the_default_is_a_dry_run(capsys, tmp_path):
    assert main("run", "order", "--output", tmp_path / "new") == 0 and not list(tmp_path.iterdir())
    assert "| 9 | 2 | 10-both |" in (out := capsys.readouterr().out) and "| 48 | 6 | 01-plain |" in out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("arms: {a: {pipline: off}}", "arm a: unknown config key 'pipline'"),
        ("arms: {a: , a: }", "given twice"),
        ("arms: {a: }\nlenghts: 5", "did you mean 'lengths'"),
        ("arms: {a: }\nlengths: 9000", "context of 8192"),
        ("title: x", "arms must be"),
        ("- 1", "not a plan"),
    ],
)
def test_a_bad_plan_is_named(tmp_path, text, cause):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(StrataError, match=cause):
        read_plan(str(tmp_path / "p.yaml"), scaled=False, overrides={})


def test_the_published_records_verify():
    assert [folder.name for folder in RESULTS] == ["order-cpu", "pipeline-cpu", "pipeline-mtp-cpu"]
    for folder in RESULTS:
        audit.verify(Record(folder))
    for folder in RESULTS[1:]:
        found = json.loads((folder / "figures.json").read_text())
        assert found["equal_to_baseline"] == found["requests"]
        assert not any(arm["not_run"] for arm in found["arms"].values())
