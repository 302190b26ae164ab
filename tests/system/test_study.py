import contextlib
import copy
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from bench.study import __main__ as study
from bench.study import audit, figures, inputs, page_cache, replay, report, runner
from bench.study.plan import MIN_REPETITIONS, Plan, read_plan
from bench.study.record import HASHES, Record
from bench.study.redact import Redactor
from bench.study.runner import Runner
from strata_jax import StrataError
from tests.support.common import DATA, ROOT
from tests.support.mock_hub import REPO

pytestmark = pytest.mark.usefixtures("hub_at")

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
STORED = DATA / "version1"
HEAD = STORED / "head.gguf"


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
    audit.verify(ran.record)
    with pytest.raises(StrataError, match="finished record"):
        main(*run_args(ran.plan_file, ran.model_file, ran.record.folder))


def test_only_equal_outputs_are_compared(ran):
    found, page = ran.record.read("figures.json"), (ran.record.folder / "report.md").read_text()
    cells = {cell["arm"]: cell for cell in found["cells"]}
    assert cells["swapping"]["objection"] is None
    assert cells["broken"]["objection"] == "a request failed"
    assert (cells["broken"]["failed"], found["failed"]) == (1, 3)
    assert found["arms"]["swapping"]["not_run"] == ["adapt: async"] and not found["arms"]["plain"]["not_run"]
    assert "| swapping | `adapt: async` was asked for, but never ran |" in page and "no GPU" in page
    for index, what in [(2, "output"), (0, "warm-up")]:
        starts = ran.record.starts()
        starts[2]["requests"][index]["token_ids"][7] += 1
        changed = figures.compute(ran.record.plan, starts)
        assert f"observation only: the {what} differs from token 7" in report.page(ran.record, changed)
    starts[0]["requests"].append(starts[2]["requests"][1] | {"token_ids": [0]})
    changed = figures.compute(ran.record.plan, starts)
    assert "the repetitions of prose/90 differ from token 0" in report.page(ran.record, changed)


def test_no_private_path_survives(ran):
    private = ["secret", str(ROOT), sys.prefix, f"{Path.home()}/", str(ran.record.folder.parents[1])]
    published = b"".join(file.read_bytes() for file in ran.record.folder.rglob("*") if file.is_file())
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
        ("manifest.json", '"version": 2', '"version": 3', True, "version 3"),
    ],
)
def test_a_changed_byte_or_figure_fails_verify(ran, tmp_path, name, old, new, rehash, cause):
    record = Record(shutil.copytree(ran.record.folder, tmp_path / "copy"))
    (record.folder / name).write_text((record.folder / name).read_text().replace(old, new))
    if rehash:
        record.write(HASHES, record.hashes())
    with pytest.raises(StrataError, match=cause):
        main("verify", record.folder)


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
    del plan.arms["swapping"], plan.arms["other"], plan.arms["broken"]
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


def test_a_record_names_its_draft_head(model, tmp_path, capsys):
    files = {"model": str(model("granitemoe")), "mtp": str(model("qwen35"))}
    flags = ["--model", files["model"], "--mtp", files["mtp"], "--draft", "mtp"]
    assert main("run", "pipeline", "--scaled", *flags) == 0
    assert "'draft': 'mtp'" in capsys.readouterr().out
    described = Runner(read_plan("pipeline", scaled=True, overrides=files), tmp_path, 1).describe()
    assert described["draft_heads"] == [inputs.sha256(model("qwen35"))]
    assert described["plan"]["keys"]["mtp"] == "[folder]/qwen35.gguf"


def test_the_page_cache_is_measured(tmp_path):
    with (path := tmp_path / "hollow").open("wb") as file:
        file.truncate(1 << 22)
    assert [page_cache.prepare([path], condition) for condition in ("as_found", "warm")] == [0, 1]


def test_the_default_is_a_dry_run(model, capsys, tmp_path):
    assert main("run", "order", "--model", model("granitemoe"), "--output", tmp_path / "new") == 0
    assert not list(tmp_path.iterdir())
    assert "| 9 | 2 | 10-both |" in (out := capsys.readouterr().out) and "| 48 | 6 | 01-plain |" in out


@pytest.mark.parametrize("key", ["model", "mtp", "expert_profile", "python"])
def test_a_dry_run_misses_a_file(key, model, tmp_path):
    (tmp_path / "p.yaml").write_text(f"arms: {{a: , b: {{{key}: ./absent}}}}")
    with pytest.raises(StrataError, match="absent"):
        main("run", tmp_path / "p.yaml", "--model", model("granitemoe"))


@pytest.fixture
def hub(publish, model, tmp_path):
    """org/repo with one model. Gives the files that the hub's cache holds."""
    (tmp_path / "repo").mkdir()
    shutil.copy(model("granitemoe"), tmp_path / "repo/tiny-Q8_0.gguf")
    publish(tmp_path / "repo")
    return lambda: [file.name for file in tmp_path.glob("hub/*/snapshots/*/*")]


def test_a_dry_run_asks_the_hub_and_downloads_nothing(hub):
    assert main("run", "pipeline", "--model", REPO) == 0
    for flags, cause in [
        (["--model", "hf://org/typo"], "no such repository"),
        (["--model", f"{REPO}:Q4_K_M"], "with the tag Q4_K_M"),
        (["--model", REPO, "--mtp", f"{REPO}/head.gguf"], "has no file head.gguf"),
    ]:
        with pytest.raises(StrataError, match=cause):
            main("run", "pipeline", *flags)
    assert not hub()


@pytest.fixture
def simulate(model, tmp_path, monkeypatch):
    """Runs a plan with no engine. Each arm is known by its `spec`, and gives the decode times of its starts.

    The function's `edit` may change each reply, as another machine or arm would.
    """
    start = Record(STORED / "study-with-head").starts()[0]
    seconds = {}

    @contextlib.contextmanager
    def worker(*_):
        arm = {}

        def ask(message):
            if "config" in message:
                arm["spec"] = spec = int(message["keys"]["spec"])
                arm["seconds"] = seconds[spec].pop(0) if seconds[spec] else 1
                reply = copy.deepcopy({key: start[key] for key in ("build", "requested", "effective")})
                reply["effective"]["instruction_set"] = "avx2"
            else:
                reply = copy.deepcopy(start["requests"][1])
                del reply["prompt"]
                reply["timings"] |= {"decode_s": arm["seconds"], "decode_tok_s": 60 / arm["seconds"]}
            simulate.edit(arm["spec"], reply)
            return reply

        yield ask

    def simulate(arms, **keys):
        seconds.update({spec: list(times) for spec, times in enumerate(arms.values(), 1)})
        plan = Plan(
            keys={"platform": "cpu", "model": str(model("granitemoe"))} | keys,
            arms={name: {"spec": spec} for spec, name in enumerate(arms, 1)},
            lengths=[90],
            repetitions=len(seconds[1]),
        )
        run = Runner(plan, tmp_path / "record", 5)
        record = run.run(run.describe())
        audit.verify(record)
        return (record.folder / "report.md").read_text()

    simulate.edit = lambda spec, reply: None
    monkeypatch.setattr(runner, "_worker", worker)
    monkeypatch.setattr("strata_jax.base.plots.save", lambda figure, path: None)
    return simulate


def test_only_ranges_that_do_not_overlap_get_a_ratio(simulate):
    page = simulate(
        {"base": [4, 3, 5], "fast": [2, 2, 2.9], "slow": [8, 6, 9], "near": [1, 1, 3], "far": [5, 9, 9]}
    )
    assert page.split("\n\n")[1].startswith(
        "**`fast` decoded faster than `base` on the one prompt. `slow` decoded slower than `base` on the one "
        "prompt.** All 30 requests gave the baseline's tokens."
    )
    for line in [
        "- `fast`: Its decode was faster on the one prompt, at 2.00 times the baseline's speed.\n",
        "- `near`: No difference was measured.\n",
        "about 1 comparison in 10, and this report makes 12.",
        "| Instruction set | avx2 |",
        "| prose/90 | base | 15.0 (12.0-20.0) | baseline |",
        "| prose/90 | fast | 30.0 (20.7-30.0) | **faster**: 2.00 |",
        "| prose/90 | slow | 7.5 (6.7-10.0) | **slower**: 0.50 |",
        "| prose/90 | near | 60.0 (20.0-60.0) | no difference measured |",
        "| prose/90 | far | 6.7 (6.7-12.0) | no difference measured |",
        "| slow | its decode was slower than the baseline's on prose/90 |",
    ]:
        assert line in page
    assert page.count("was slower than the baseline's") == 1 and "draft counts" not in page


def test_other_drafts_are_flagged_and_other_tokens_are_not_compared(simulate):
    def edit(spec, reply):
        if "counters" in reply:
            reply["counters"] |= {"drafted": 4, "accepted": 1 if spec == 2 else 3}
            reply["token_ids"][2] += spec == 3

    simulate.edit = edit
    page = simulate({"base": [4, 3, 5], "drafts": [4, 4, 4], "tokens": [1, 1, 1]})
    assert "**No difference from `base` was measured in decode speed.** Only 12 of 18 requests" in page
    assert "- `drafts`: No difference was measured. Its draft counts differ" in page
    assert "- `tokens`: It cannot be compared on the one prompt: the output differs from token 2.\n" in page
    assert page.count("| its draft counts") == page.count("| drafts | its draft counts") == 1
    assert (
        "| drafts | its draft counts differ from the baseline's: prose/90, 3 of 12 accepted against 9 of 12 |"
        in page
    )


def test_two_repetitions_run_and_claim_nothing(simulate):
    page = simulate({"base": [4, 4], "fast": [1, 1], "slow": [9, 9]})
    assert "**No difference in speed is claimed: it takes 3 repetitions to tell one from noise" in page
    assert "| fast | 60.0 (60.0-60.0) | too few repetitions to tell |" in page
    assert "faster" not in page and "slower" not in page


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("name", ["order", "pipeline"])
def test_the_shipped_plans_repeat_enough(name, scaled):
    assert read_plan(name, scaled=scaled, overrides={}).repetitions >= MIN_REPETITIONS


def test_replay_fetches_the_model_and_takes_any_head(simulate, hub, model, tmp_path, capsys):
    page = simulate({"base": [1]}, model=REPO, mtp=str(HEAD))
    assert f"| Model | {REPO} |" in page and f"| Draft head, SHA-256 | {inputs.sha256(HEAD)} |" in page
    shutil.rmtree(tmp_path / "hub")
    args = ["replay", tmp_path / "record", "--execute"]
    with pytest.raises(StrataError, match=f"strata_jax.fit_draft --model {REPO} --output"):
        main(*args, "--output", tmp_path / "none")
    (own := tmp_path / "own.gguf").write_bytes(HEAD.read_bytes()[:-1] + b"!")
    args += ["--mtp", own]
    with pytest.raises(StrataError, match="SHA-256 differs"):
        main(*args, "--model", model("llama"), "--output", tmp_path / "other")
    assert main(*args, "--files", tmp_path / "repo/tiny-Q8_0.gguf", "--output", tmp_path / "copy") == 0
    assert not hub()
    assert main(*args, "--output", tmp_path / "fetched") == 0
    assert hub() == ["tiny-Q8_0.gguf"]
    assert "this draft head is not the record's" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ours", "advice", "reason"),
    [
        (
            ["avx2", "avx512"],
            "set STRATA_JAX_ISA=avx2",
            "instruction set: avx512 here, and avx2 in the record",
        ),
        (["portable"], "compared with each other", "instruction set: portable here, and avx2 in the record"),
        (["portable", "avx2"], None, "No condition that tokens depend on is known to differ"),
    ],
)
def test_replay_explains_other_ids(simulate, model, tmp_path, monkeypatch, capsys, ours, advice, reason):
    def round_otherwise(spec, reply):
        if "effective" in reply:
            reply["effective"]["instruction_set"] = ours[-1]
        else:
            reply["token_ids"][3] += 1

    simulate({"base": [1], "other": [1]})
    simulate.edit = round_otherwise
    monkeypatch.setattr("strata_jax.kernels.native.library.available", lambda: ours)
    args = ["--model", model("granitemoe"), "--execute", "--output", tmp_path / "again"]
    assert main("replay", tmp_path / "record", *args) == 1
    out, err = capsys.readouterr()
    if advice:
        assert advice in err
    else:
        assert "instruction set" not in err
    assert "other, prose/90: the ids differ from token 3" in out and reason in out
    assert "Within this replay, 4 of 4 requests gave the baseline's tokens" in out


@pytest.mark.parametrize("name", ["study", "study-with-head"])
def test_a_record_of_version_1_verifies_and_can_be_replayed(name, model):
    assert Record(STORED / name).version == 1
    assert main("replay", STORED / name, "--model", model("granitemoe"), "--files", HEAD) == 0


def test_an_unfinished_record_of_version_1_ends_as_the_newest(simulate, tmp_path):
    simulate({"base": [1]})
    record = Record(tmp_path / "record")
    record.write("manifest.json", record.manifest | {"version": 1})
    (record.folder / HASHES).unlink()
    assert "the plan has only one arm" in simulate({"base": [1]})
    assert Record(record.folder).version == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("arms: {a: {pipline: off}}", "arm a: unknown config key 'pipline'"),
        ("arms: {a: , a: }", "given twice"),
        ("arms: {a: }\nlenghts: 5", "did you mean 'lengths'"),
        ("arms: {a: }\nlengths: 9000", "context of 8192"),
        ("title: x", "arms must be"),
        ("- 1", "not a plan"),
        (r'config: "\UFFFFFFFF"', "not a plan"),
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
