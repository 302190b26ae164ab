"""Plans, records, reports and replays of `bench.study`, with no engine."""

import contextlib
import copy
import shutil
import socket

import pytest

from bench.harness import Redactor
from bench.study import __main__ as study
from bench.study import inputs, report, runner
from bench.study.plan import MIN_REPETITIONS, Plan, read_plan
from bench.study.record import HASHES, Record
from bench.study.runner import Runner
from strata_jax import StrataError
from tests.support.common import DATA, ROOT
from tests.support.mock_hub import REPO

pytestmark = pytest.mark.usefixtures("hub_at")

RESULTS = ROOT / "bench" / "results"
STORED = DATA / "version1"
HEAD = STORED / "head.gguf"


def main(*args):
    return study._main(study._parser().parse_args(list(map(str, args))))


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
        ("figures.json", '"requests": 48', '"requests": 49', True, "figures.json does not follow"),
        ("report.md", "48 with", "49 with", False, "report.md has changed"),
        ("starts/0000.json", '"decode_s": ', '"decode_s": 1e-9, "x": ', True, "figures.json does not follow"),
        ("starts/0000.json", "prose/128", "code/128", True, "serial has 0 requests for prose/128"),
        ("starts/0000.json", "{", "[", True, "damaged"),
        ("manifest.json", '"version": 2', '"version": 3', True, "version 3"),
    ],
)
def test_a_changed_byte_or_figure_fails_verify(tmp_path, name, old, new, rehash, cause):
    record = Record(shutil.copytree(RESULTS / "pipeline-cpu", tmp_path / "copy"))
    (record.folder / name).write_text((record.folder / name).read_text().replace(old, new))
    if rehash:
        record.write(HASHES, record.hashes())
    with pytest.raises(StrataError, match=cause):
        main("verify", record.folder)


def test_a_missing_or_added_file_fails_verify(tmp_path):
    record = Record(shutil.copytree(RESULTS / "pipeline-cpu", tmp_path / "copy"))
    (record.folder / "added").touch()
    with pytest.raises(StrataError, match="added is not listed"):
        record.verify()
    (record.folder / "plot.png").unlink()
    with pytest.raises(StrataError, match=r"plot\.png is missing"):
        record.verify()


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
    assert [inputs.prepare_page_cache([path], condition) for condition in ("as_found", "warm")] == [0, 1]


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
        record.verify()
        return (record.folder / "report.md").read_text()

    simulate.edit = lambda spec, reply: None
    monkeypatch.setattr(runner, "_worker", worker)
    monkeypatch.setattr("strata_jax.base.plots.save", lambda figure, path: None)
    return simulate


def test_only_ranges_that_do_not_overlap_get_a_ratio(simulate):
    page = simulate(
        {"base": [4, 3, 5], "fast": [2, 2, 2.9], "slow": [8, 6, 9], "near": [1, 1, 3], "far": [5, 9, 9]}
    )
    for line in [
        "| Same tokens as the baseline | 30 of 30 |",
        "| Instruction set | avx2 |",
        "| prose/90 | base | 15.0 (12.0-20.0) | baseline |",
        "| prose/90 | fast | 30.0 (20.7-30.0) | **faster**: 2.00 |",
        "| prose/90 | slow | 7.5 (6.7-10.0) | **slower**: 0.50 |",
        "| prose/90 | near | 60.0 (20.0-60.0) | no difference measured |",
        "| prose/90 | far | 6.7 (6.7-12.0) | no difference measured |",
    ]:
        assert line in page


def test_draft_counts_are_shown_and_other_tokens_are_not_compared(simulate):
    def edit(spec, reply):
        if "counters" in reply:
            reply["counters"] |= {"drafted": 4, "accepted": 1 if spec == 2 else 3}
            reply["token_ids"][2] += spec == 3

    simulate.edit = edit
    page = simulate({"base": [4, 3, 5], "drafts": [4, 4, 4], "tokens": [1, 1, 1]})
    rows = {line.split(" | ")[1]: line for line in page.splitlines() if line.startswith("| prose/90")}
    assert "| 9 of 12 |" in rows["base"] and "| 3 of 12 |" in rows["drafts"]
    assert "observation only: the output differs from token 2" in rows["tokens"] and "faster" not in page
    assert "| Same tokens as the baseline | 12 of 18 |" in page


def test_two_repetitions_run_and_claim_nothing(simulate):
    page = simulate({"base": [4, 4], "fast": [1, 1], "slow": [9, 9]})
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
    ("ours", "advice"),
    [
        (["avx2", "avx512"], "set STRATA_JAX_ISA=avx2"),
        (["portable"], "compared with each other"),
        (["portable", "avx2"], None),
    ],
)
def test_replay_explains_other_ids(simulate, model, tmp_path, monkeypatch, capsys, ours, advice):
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
    assert "other, prose/90: the ids differ from token 3" in out
    assert f"| Instruction set | avx2 | {ours[-1]} |" in out
    assert "| Same tokens as the baseline | 4 of 4 | 4 of 4 |" in out


@pytest.mark.parametrize("name", ["study", "study-with-head"])
def test_a_record_of_version_1_verifies_and_can_be_replayed(name, model):
    assert Record(STORED / name).manifest["version"] == 1
    assert main("replay", STORED / name, "--model", model("granitemoe"), "--files", HEAD) == 0


def test_a_changed_speed_up_of_version_1_fails_verify(tmp_path):
    record = Record(shutil.copytree(STORED / "study", tmp_path / "copy"))
    found = record.read("figures.json")
    next(cell for cell in found["cells"] if cell["speed_up"])["speed_up"]["decode_s"] *= 2
    record.write("figures.json", found)
    record.write(HASHES, record.hashes())
    with pytest.raises(StrataError, match="does not follow"):
        record.verify()


def test_an_unfinished_record_of_version_1_ends_as_the_newest(simulate, tmp_path):
    simulate({"base": [1]})
    record = Record(tmp_path / "record")
    record.write("manifest.json", record.manifest | {"version": 1})
    (record.folder / HASHES).unlink()
    simulate({"base": [1]})
    assert Record(record.folder).manifest["version"] == 2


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


@pytest.mark.parametrize("name", ["order-cpu", "pipeline-cpu"])
def test_the_published_records_verify_and_can_be_shown(name):
    record = Record(RESULTS / name)
    record.verify()
    found = record.figures()
    assert report.page(record, found).count("/128 | ") == len(report.plot(found).axes[0].patches) > 0
    if name == "pipeline-cpu":
        assert found["equal_to_baseline"] == found["requests"]
        assert not any(arm["not_run"] for arm in found["arms"].values())
