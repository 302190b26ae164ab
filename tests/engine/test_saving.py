"""Saving never costs users a file: not theirs, not their last save, and not another writer's."""

import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

from strata_jax import Engine, ExpertProfile, StrataError, convert, generate
from strata_jax.api import chat_store
from strata_jax.base.writing import staged
from strata_jax.planning.profile import add_to_file
from tests.support.common import DATA
from tests.support.pretrained import full_disk
from tests.support.saves import edit_manifest

PROFILE = ExpertProfile(np.array([[1, 2]]))
SMALL_FLAGS = ["--context", "128", "--prefill_chunk", "16"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def engine(load):
    return load("llama")


def run_main(module, *flags):
    module._main(module._parser().parse_args(list(map(str, flags))))


def chat_after(engine, text):
    chat = engine.chat(max_tokens=2)
    chat.send(text)
    return chat


def said_in(engine, path):
    return engine.load_chat(path).messages[-2]["content"]


@pytest.mark.parametrize(
    "theirs",
    ["not JSON", '{"version": 1, "turns": []}', '{"format": "strata-jax conversation", "version": 99}'],
)
def test_someone_elses_folder_is_left_as_it_is(engine, tmp_path, theirs):
    (tmp_path / "conversation.json").write_text(theirs)
    (tmp_path / "thesis.txt").write_text("years of work")
    before = contents(tmp_path)
    with pytest.raises(StrataError, match="exists already"):
        engine.chat().save(tmp_path)
    assert contents(tmp_path) == before


def test_someone_elses_file_is_left_as_it_is(engine, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    (tmp_path / "empty").touch()
    safetensors.numpy.save_file({"weight": np.ones(2)}, tmp_path / "model.safetensors")
    engine.chat().save(tmp_path / "newer")
    edit_manifest(tmp_path / "newer", {"version": 99})
    before = contents(tmp_path)
    for path in [tmp_path, *before]:
        with pytest.raises(StrataError, match="exists already"):
            engine.chat().save(path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_save_over_a_folder_removes_only_its_manifest(engine, tmp_path, capsys, version):
    path = shutil.copytree(DATA / f"version{version}/conversation", tmp_path / "saved")
    (path / "notes.txt").write_text("mine")
    before = contents(path)
    for text in ("new", "newer"):
        chat_after(engine, text).save(path)
        assert said_in(engine, path) == text
    assert {file.name for file, _ in before.items() - contents(path).items()} == {"conversation.json"}
    assert capsys.readouterr().err.count("no longer used") == 1


def test_an_interrupt_in_a_save_over_a_folder_leaves_the_old_or_the_new(engine, tmp_path, monkeypatch):
    path, new = shutil.copytree(DATA / "version2/conversation", tmp_path / "saved"), chat_after(engine, "new")
    for step, found in [("replace", "b"), ("unlink", "new")]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, step, mock.Mock(side_effect=KeyboardInterrupt))
            new.save(path)
        assert said_in(engine, path) == found and (path / "conversation.json").exists()


def test_saves_and_loads_at_once(engine, tmp_path):
    chats, path = [chat_after(engine, text) for text in "ab"], tmp_path / "saved"

    def save_and_load(chat):
        chat.save(path)
        return said_in(engine, path)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, chats * 8)) <= {"a", "b"}
    assert os.listdir(tmp_path) == ["saved"] and path.is_file()


def test_a_load_follows_a_save_that_overtakes_it(engine, tmp_path, monkeypatch):
    path, read = shutil.copytree(DATA / "version2/conversation", tmp_path / "saved"), chat_store._read_folder

    def overtaken(file):
        chat_after(engine, "new").save(path)
        return read(file)

    monkeypatch.setattr(chat_store, "_read_folder", overtaken)
    assert said_in(engine, path) == "new"


def test_a_save_on_a_full_disk_is_one_line_and_leaves_the_last(engine, tmp_path):
    chat_after(engine, "old").save(path := tmp_path / "saved")
    (chat := chat_after(engine, "new")).save(tmp_path / "to-compile")
    with full_disk(5000), pytest.raises(StrataError) as raised:
        chat.save(path)
    assert str(raised.value) == f"cannot write {path}: File too large"
    assert said_in(engine, path) == "old" and not list(tmp_path.glob(".*"))


def test_two_runs_that_record_one_profile_are_both_counted(model, tmp_path, monkeypatch):
    flags = ["--model", model("granitemoe"), *SMALL_FLAGS, "--max_tokens", 0]
    flags += ["--prompt_ids", "1,2,3", "--record_profile", tmp_path / "p.json"]
    both_have_begun, routing = threading.Barrier(2, timeout=300), Engine.routing

    def routing_in_step(*args):
        routed = routing(*args)
        both_have_begun.wait()
        return routed

    monkeypatch.setattr(Engine, "routing", routing_in_step)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: run_main(generate, *flags), range(2)))
    runs, tokens, experts_used = 2, 3, 3
    assert set(ExpertProfile.read(tmp_path / "p.json").counts.sum(axis=1)) == {runs * tokens * experts_used}


def test_writers_take_turns(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_to_file, [tmp_path / "p.json"] * 40, [PROFILE] * 40))
    assert ExpertProfile.read(tmp_path / "p.json").counts.tolist() == [[40, 80]]
    assert os.listdir(tmp_path) == ["p.json"]


def test_a_writer_at_work_is_not_taken_for_a_leftover(tmp_path):
    (theirs := tmp_path / ".thesis.partial").mkdir()
    with staged(tmp_path / "slow") as partial:
        partial.write_text("whole")
        PROFILE.save(tmp_path / "quick")
    assert (tmp_path / "slow").read_text() == "whole" and theirs.exists()


def test_a_file_keeps_its_links_and_its_mode(tmp_path):
    (real := tmp_path / "real.json").touch(mode=0o600)
    (link := tmp_path / "link.json").symlink_to(real)
    PROFILE.save(link)
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o600
    assert ExpertProfile.read(real).counts.tolist() == [[1, 2]]


def test_what_is_no_file_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(StrataError, match="a device or a pipe"):
        PROFILE.save(pipe)
    assert pipe.is_fifo()


def test_a_profile_that_could_not_be_read_does_not_replace_one_that_can(tmp_path):
    PROFILE.save(path := tmp_path / "p.json")
    with pytest.raises(StrataError, match="valid integer"):
        ExpertProfile(np.array([[0.5]])).save(path)
    assert ExpertProfile.read(path).counts.tolist() == [[1, 2]]


@pytest.mark.parametrize("flag", ["--record_profile", "--expert_profile", "--prompt_file"])
def test_a_trace_does_not_replace_an_input(model, tmp_path, flag):
    PROFILE.save(path := tmp_path / "p.json")
    spelled_otherwise = tmp_path / ".." / tmp_path.name / path.name
    flags = ["--model", model("granitemoe"), flag, path, "--trace", spelled_otherwise]
    with pytest.raises(StrataError, match="would overwrite"):
        run_main(generate, *flags)


def test_a_trace_replaces_only_a_trace_in_the_models_folder(model, tmp_path):
    def run(trace):
        run_main(generate, "--model", tmp_path, *SMALL_FLAGS, "--prompt", "hi", "--trace", trace)

    shutil.copy(model("llama"), tmp_path)
    (config := tmp_path / "config.json").write_text("{}")
    with pytest.raises(StrataError, match="would overwrite"):
        run(config)
    (earlier := tmp_path / "trace.json").write_text('{"traceEvents": []}')
    run(earlier)
    assert config.read_text() == "{}" and "stage 0" in earlier.read_text()


@pytest.mark.parametrize("name", ["Projects [2025]", "a\\b", "x.__lock", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_a_folder_may_have_any_name(engine, model, load, tmp_path, name):
    folder = tmp_path / name
    chat_after(engine, "old").save(folder / name)
    assert said_in(engine, folder / name) == "old"
    run_main(convert, "--model", model("llama"), "--output", folder / "c")
    load(folder / "c")
    assert os.listdir(tmp_path) == [name]


def test_another_users_lock_is_no_obstacle(tmp_path, monkeypatch):
    real = os.open

    def as_a_stranger(name, flags, *args, **keys):
        if str(name).endswith(".lock") and flags & os.O_WRONLY:
            raise PermissionError(name)
        return real(name, flags, *args, **keys)

    monkeypatch.setattr(os, "open", as_a_stranger)
    PROFILE.save(tmp_path / "p.json")
    assert os.listdir(tmp_path) == ["p.json"]


def test_a_private_conversation_stays_private_when_its_folder_is_saved_over(engine, tmp_path):
    path = shutil.copytree(DATA / "version2/conversation", tmp_path / "saved")
    (path / "conversation.json").chmod(0o600)
    engine.load_chat(path).save(path)
    assert [stat.S_IMODE(file.stat().st_mode) for file in path.glob("*.safetensors")] == [0o600]


def test_a_turn_that_could_not_be_loaded_again_is_not_added(engine, tmp_path):
    chat = engine.chat()
    for text, answer in [(1, "a"), ("a", object())]:
        with pytest.raises(StrataError):
            chat.add_turn(text, answer)
    chat.add_turn("b", None)
    chat.save(tmp_path / "saved")
    assert said_in(engine, tmp_path / "saved") == "b"
