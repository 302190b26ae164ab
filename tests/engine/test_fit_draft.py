import codecs
import contextlib
import dataclasses
import shutil
import sys

import jax
import numpy as np
import pytest

from bench.workloads import QUESTIONS, UNSEEN, WORKLOADS
from strata_jax import Config, StrataError, fit_draft
from strata_jax.api import fitting
from strata_jax.api.fitting import Teacher
from strata_jax.autodiff.forward import whole
from strata_jax.autodiff.kernels import Differentiable
from strata_jax.models import draft_head
from strata_jax.models.registry import read_model
from strata_jax.training import material, recording, trainer
from strata_jax.training.material import Material
from strata_jax.training.workspace import Recording, Role, Workspace
from strata_jax.weights.model_file import open_gguf
from tests.support import tiny
from tests.support.common import SMALL
from tests.support.heads import RECIPE, on_host, random_head
from tests.support.mtp import drafts
from tests.support.pretrained import edit

PROMPTS = [f"{word} {number}" for word in ("the", "other") for number in range(5)]
MATERIAL = Material(held_out=["in 12", "it's 7"], training=PROMPTS * 2, is_text=False)
FOR_EVER = 1e9  # seconds, so that the data and the epochs end each step, and not the clock


def fit(model, output, given=MATERIAL):
    return fitting.fit(Config(model=model, **SMALL), given, output, FOR_EVER, RECIPE)


@pytest.fixture(scope="module")
def fitted_head(model, tmp_path_factory):
    output = tmp_path_factory.mktemp("fitted") / "head.gguf"
    return output, fit(model("granitemoe"), output)


@pytest.fixture(scope="module")
def unfinished(model, tmp_path_factory):
    """The folder of a fit that Ctrl-C ended in its tenth step."""
    output, sample = tmp_path_factory.mktemp("unfinished") / "head.gguf", trainer._sample

    def interrupted(data, recipe, step):
        if step == 9:
            raise KeyboardInterrupt
        return sample(data, recipe, step)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "_sample", interrupted)
        fit(model("granitemoe"), output)
    assert [path.name for path in output.parent.iterdir()] == ["head.gguf.fit"]
    return output.parent / "head.gguf.fit"


@pytest.fixture
def folder(unfinished, tmp_path):
    return shutil.copytree(unfinished, tmp_path / unfinished.name)


def test_a_fitted_head_drafts_as_well_as_it_reported_and_changes_no_token(load, fitted_head):
    head, found = fitted_head
    assert [path.name for path in head.parent.iterdir()] == [head.name]
    engine = load("granitemoe", mtp=head, draft="mtp", spec=2, spec_min_p=0)
    results, plain = engine.generate_batch(MATERIAL.held_out), load("granitemoe", draft="none")
    assert [r.token_ids for r in results] == [r.token_ids for r in plain.generate_batch(MATERIAL.held_out)]
    # A window skips the draft after one that is accepted, so each position is asked for its own.
    chances, hits = [], []
    for prompt, result in zip(MATERIAL.held_out, results, strict=True):
        tokens = engine.render(prompt) + result.token_ids
        for end in range(result.prompt_tokens, len(tokens)):
            (logits,), _ = drafts(engine, tokens[:end], 1)
            chances.append(jax.nn.softmax(logits).max())
            hits.append(logits.argmax() == tokens[end])
    assert found.accepted > 0.15 and found.drafts == len(hits)
    assert [np.mean(hits), np.mean(chances)] == pytest.approx([found.accepted] * 2, abs=0.02)


def test_the_file_is_quantized_and_ranks_the_tokens(model, fitted_head, unfinished):
    host = on_host(model("granitemoe"), fitted_head[0])
    tensors = open_gguf(fitted_head[0]).tensors.values()
    assert {tensor.format.name for tensor in tensors if len(tensor.shape) == 2} == {"Q8_0"}
    data = Recording.joined(Workspace(unfinished.with_suffix(""), host, MATERIAL.digest()).training())
    counts = np.bincount(data.tokens)
    assert counts[host.common_tokens].tolist() == sorted(counts[counts > 0], reverse=True)


def test_the_recorded_rows_are_each_sequences_own(load, model, unfinished):
    host, engine = on_host(model("granitemoe")), load("granitemoe", draft="none")
    held_out = Workspace(unfinished.with_suffix(""), host, MATERIAL.digest()).held_out()
    _, cut = np.flatnonzero(held_out.roles == Role.FIRST)
    parts = held_out.take(slice(cut)), held_out.take(slice(cut, None))
    for prompt, part in zip(MATERIAL.held_out, parts, strict=True):
        ids, answer = engine.render(prompt), engine.generate(prompt).token_ids
        written = part.take(np.flatnonzero(part.roles == Role.GENERATED)[: len(answer)])
        assert written.tokens.tolist() == [ids[-1], *answer[:-1]]
        residuals = engine.hidden_states(ids + answer[:-1])[0, len(ids) - 1 :]
        want = host.head.connection(residuals, whole(len(answer))[0], Differentiable())[0]
        np.testing.assert_allclose(written.hidden, want, rtol=2e-3, atol=2e-3)
    first, second = (engine.render(prompt) for prompt in MATERIAL.held_out)
    shared = next(i for i in range(len(first)) if first[i] != second[i])  # only the last is kept again
    assert shared > 1 and parts[0].tokens[: len(first)].tolist() == first
    assert parts[1].tokens[: len(second) - shared + 1].tolist() == second[shared - 1 :]


def test_a_resumed_fit_ends_as_if_it_had_not_stopped(model, fitted_head, folder, monkeypatch):
    steps, sample = [], trainer._sample
    monkeypatch.setattr(trainer, "_sample", lambda *args: steps.append(args[-1]) or sample(*args))
    monkeypatch.setattr(fitting, "gather", None)
    (folder / "notes.txt").write_text("mine")
    assert fit(model("granitemoe"), folder.with_suffix("")) == fitted_head[1]
    assert steps[0] == 9 and folder.with_suffix("").read_bytes() == fitted_head[0].read_bytes()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_gathering_stops_at_the_limit_on_data_and_goes_on_from_there(model, tmp_path, monkeypatch):
    path, given = model("granitemoe"), MATERIAL._replace(training=PROMPTS)

    def gathered():
        workspace = Workspace(tmp_path / "head.gguf", on_host(path), given.digest())
        with contextlib.closing(Teacher(Config(model=path, **SMALL), given)) as teacher:
            run = teacher.run_training
            teacher.run_training = lambda start: starts.append(start) or run(start)
            recording.gather(teacher, workspace, FOR_EVER)
        return workspace.manifest.items

    starts = []
    with monkeypatch.context() as patch:
        patch.setattr(recording, "MAX_DATA_BYTES", 1)
        assert gathered() == gathered() == 1
    assert gathered() == len(given.training) and starts == [0, 1]


def _change_manifest(**fields):
    return lambda folder: edit(folder / "fit.json", fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_change_manifest(model="0"), "holds a fit for another model"),
        (_change_manifest(material="0"), "holds a fit for other prompts or text"),
        (_change_manifest(version=2), "a draft fit of version 2; upgrade"),
        (_change_manifest(parts=1), "counts no rows to train on"),
        (_change_manifest(parts=3), "cannot read .*rows-00002"),
        (lambda folder: (folder / "fit.json").unlink(), "is in the way"),
        (lambda folder: (folder / "rows-00001.safetensors").write_bytes(b"cut"), "rows-00001.* is damaged"),
        (
            lambda folder: shutil.copy(folder / "rows-00000.safetensors", folder / "state.safetensors"),
            "state.safetensors is damaged: its arrays are not those",
        ),
    ],
)
def test_work_that_is_not_this_fits_is_refused_and_left_alone(model, folder, change, message):
    change(folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(StrataError, match=message):
        fit(model("granitemoe"), folder.with_suffix(""))
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_head_serves_every_quantization_of_its_model_and_no_other(model, tmp_path):
    file, head = open_gguf(model("granitemoe")), tmp_path / "head.gguf"
    random_head(head, read_model(file))

    def changed(name, array):
        return read_model(dataclasses.replace(file, tensors=file.tensors | {name: array}), open_gguf(head))

    requantized = changed("token_embd.weight", tiny.random_blocks("Q8_0", tiny.VOCABULARY, 64))
    assert requantized.mtp and requantized.common_tokens.tolist() == [5, 3, 9]
    for name in ("blk.2.attn_norm.weight", "output_norm.weight"):
        with pytest.raises(StrataError, match="was fitted to another model, 'the model'"):
            changed(name, tiny.as_f32(np.ones(64)))
    with pytest.raises(StrataError, match="holds only a draft head"):
        on_host(head)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", 2, "a draft head of version 2; upgrade"),
        ("common_tokens", [1, tiny.VOCABULARY], "not different ids below"),
        ("common_tokens", [1, 1], "not different ids below"),
        ("attention.head_count", 4, "attn_q.weight of shape"),
    ],
)
def test_a_later_or_damaged_head_is_refused(model, fitted_head, key, value, message):
    head = open_gguf(fitted_head[0])
    head.metadata[f"{draft_head.ARCHITECTURE}.{key}"] = value
    with pytest.raises(StrataError, match=message):
        read_model(open_gguf(model("granitemoe")), head)


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        (["--text", "{file}"], b" \n", "is empty"),
        (["--text", "{file}"], b"a\0b" * 999, "is not text"),
        (["--text", "{file}"], b"\x89PNG", "is not UTF-8"),
        (["--text", "{file}"], b"a few words", "is too short"),
        (["--text", "{file}"], b"a " * 4000, "larger than the limit"),
        (["--text", "{file}", "--prompts", "{file}"], b"", "not allowed with"),
        (["--prompts", "{file}"], b"one\n\none\n", "only one prompt"),
        (["--prompts", "{file}", "--output", "{file}"], b"one\ntwo", "is not a fitted head"),
        (["--output", "{model}"], b"", "is not a fitted head"),
        (["--output", "{file}/head.gguf"], b"", "cannot write"),
        (["--minutes", "0"], b"", "minutes must be"),
        (["--minutes", "nan"], b"", "minutes must be"),
        (["--mtp", "{file}"], b"", "reads no --mtp"),
        (["--model", "{with_block}"], b"", "has an MTP block of its own"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_mistakes_are_found_before_the_model_runs(model, tmp_path, monkeypatch, flags, content, message):
    monkeypatch.setattr(fitting, "Teacher", None)
    monkeypatch.setattr(material, "MAX_BYTES", 4000)
    names = {"file": tmp_path / "given", "model": model("granitemoe"), "with_block": model("qwen35")}
    names["file"].write_bytes(content)
    argv = [flag.format(**names) for flag in ["--model", "{model}", "--output", f"{tmp_path}/out", *flags]]
    with pytest.raises(StrataError, match=message):
        fit_draft._main(fit_draft._parser().parse_args(argv))
    assert list(tmp_path.iterdir()) == [names["file"]] and names["file"].read_bytes() == content


def test_a_prompt_that_cannot_fit_is_found_before_any_is_answered(model, tmp_path):
    with pytest.raises(StrataError, match="cannot use the prompt 'zzz"):
        fit(model("granitemoe"), tmp_path / "out", MATERIAL._replace(training=[*PROMPTS, "z" * 200]))
    assert not list(tmp_path.iterdir())


def test_without_optax_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "optax", None)
    with pytest.raises(StrataError, match=r"pip install .*\[train\]"):
        fit_draft._main(fit_draft._parser().parse_args(["--output", "head.gguf"]))


@pytest.mark.parametrize("read", [Material.of_text, Material.of_prompts])
def test_material_is_split_alike_however_its_file_was_saved(tmp_path, read):
    text, path = "".join(f"  café number {i}\n" for i in range(999)), tmp_path / "given"
    windows, found = text.replace("\n", "\r\n"), []
    for content in (text.encode(), codecs.BOM_UTF8 + windows.encode(), windows.encode("utf-16")):
        path.write_bytes(content)
        found.append(read(path))
    held_out, training, _ = found[0]
    assert found == [found[0]] * 3 and held_out and not set(held_out) & set(training)
    assert sorted(" ".join({*held_out, *training}).split()) == sorted(text.split())


def test_a_short_tail_is_no_passage(tmp_path):
    (tmp_path / "text").write_text("".join(f"{i:09} " for i in range(300)) + "a")
    held_out, training, _ = Material.of_text(tmp_path / "text")
    assert sorted(map(len, held_out + training)) == [1500, 1501]


def test_no_built_in_prompt_is_near_one_of_the_benchmarks():
    def phrases(text):
        words = text.lower().split()
        return set(zip(*(words[i:] for i in range(5)), strict=False))

    ours = set().union(*map(phrases, material.built_in()))
    theirs = [*QUESTIONS, *(opening + task for opening, _, task in WORKLOADS.values())]
    theirs += [prompt for each in UNSEEN.values() for prompt in each]
    assert len(material.built_in()) > 5000 and not ours & set().union(*map(phrases, theirs))
