"""Saving never costs users a file: not theirs, not their last save, and not another writer's."""

import contextlib
import itertools
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from strata_jax import Engine, ExpertProfile, StrataError, generate
from strata_jax.base.writing import staged
from strata_jax.planning.profile import add_to_file
from tests.support.common import DATA, ROOT

PROFILE = ExpertProfile(np.array([[1, 2]]))
SMALL_FLAGS = ["--context", "128", "--prefill_chunk", "16"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def engine(load):
    return load("qwen4exp", kv="f32")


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


@pytest.mark.parametrize("version", [1, 2])
def test_what_users_put_in_a_save_outlives_the_next(engine, tmp_path, version):
    path, chat = tmp_path / "saved", chat_after(engine, "new")
    if version == 1:
        shutil.copytree(DATA / "version1/conversation", path)
    else:
        chat.save(path)
    (state,) = path.glob("state*")
    shutil.copytree(state, path / "state-backup")
    (path / "drafts").mkdir()
    notes = [path / "notes.txt", path / "drafts/one.txt", state / "d/two.txt"]
    for note in notes:
        note.write_text("mine")
    backup = contents(path / "state-backup")
    chat.save(path)
    assert [note.read_text() for note in notes] == ["mine"] * 3 and contents(path / "state-backup") == backup
    notes[-1].unlink()
    chat.save(path)
    assert not state.exists() and len(list(path.glob("state*"))) == 2 and said_in(engine, path) == "new"


def test_a_state_folder_that_is_a_link_is_not_followed(engine, tmp_path):
    path = shutil.copytree(DATA / "version1/conversation", tmp_path / "saved")
    elsewhere = (path / "state").rename(tmp_path / "elsewhere")
    (path / "state").symlink_to(elsewhere)
    before = contents(elsewhere)
    engine.chat().save(path)
    assert contents(elsewhere) == before


def test_an_interrupt_at_any_rename_leaves_the_old_save_or_the_new(engine, tmp_path, monkeypatch):
    old, new = tmp_path / "old", chat_after(engine, "new")
    chat_after(engine, "old").save(old)

    def interrupting(rename, path, countdown):
        def call(source, target):
            is_seen = any(os.path.dirname(name) in map(str, [path, path.parent]) for name in (source, target))
            if is_seen and next(countdown) == 0:
                raise KeyboardInterrupt
            rename(source, target)
            if is_seen and next(countdown) == 0:
                raise KeyboardInterrupt

        return call

    found = []
    for moment in itertools.count():
        path = shutil.copytree(old, tmp_path / str(moment) / "saved")
        countdown = itertools.count(-moment)
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for name in ("rename", "replace"):
                patch.setattr(os, name, interrupting(getattr(os, name), path, countdown))
            new.save(path)
            break
        found.append(said_in(engine, path))
    assert found == ["old"] * 3 + ["new"] * 3


def test_saves_and_loads_at_once(engine, tmp_path):
    chats, path = [chat_after(engine, text) for text in "ab"], tmp_path / "saved"

    def save_and_load(chat):
        chat.save(path)
        return said_in(engine, path)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, chats * 2)) <= {"a", "b"}
    assert os.listdir(tmp_path) == ["saved"] and len(os.listdir(path)) == 2


def test_a_load_follows_a_save_that_overtakes_it(engine, tmp_path, monkeypatch):
    from strata_jax.weights import orbax_arrays

    chat_after(engine, "old").save(path := tmp_path / "saved")

    def overtaken(folder):
        monkeypatch.undo()
        chat_after(engine, "new").save(path)
        return orbax_arrays.restore(folder)

    monkeypatch.setattr(orbax_arrays, "restore", overtaken)
    assert said_in(engine, path) == "new"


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
    from strata_jax import convert  # a child that imports this file runs it as a script

    folder = tmp_path / name
    chat_after(engine, "old").save(folder / name)
    assert said_in(engine, folder / name) == "old"
    run_main(convert, "--model", model("llama"), "--output", folder / "c")
    load(folder / "c")
    assert os.listdir(tmp_path) == [name]


def is_waiting(thread):
    return any(
        frame.f_code.co_name == "result"
        for frame, _ in traceback.walk_stack(sys._current_frames()[thread.ident])
    )


def test_ctrl_c_waits_for_orbax(engine, tmp_path, monkeypatch):
    from strata_jax.weights import orbax_arrays

    chat = chat_after(engine, "new")
    checkpointer, done = orbax_arrays.checkpointer, []

    def interrupted():
        while not is_waiting(threading.main_thread()):
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        done.append(bool(list(tmp_path.glob(".*.partial"))))
        return checkpointer()

    monkeypatch.setattr(orbax_arrays, "checkpointer", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            chat.save(tmp_path / "saved")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert done == [True] and not os.listdir(tmp_path)


def test_another_users_lock_is_no_obstacle(tmp_path, monkeypatch):
    real = os.open

    def as_a_stranger(name, flags, *args, **keys):
        if str(name).endswith(".lock") and flags & os.O_WRONLY:
            raise PermissionError(name)
        return real(name, flags, *args, **keys)

    monkeypatch.setattr(os, "open", as_a_stranger)
    PROFILE.save(tmp_path / "p.json")
    assert os.listdir(tmp_path) == ["p.json"]


def as_on_a_full_disk(size=20_000):
    """For a child process: a write past this size fails, and does not end it."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


HOST = """
import logging, sys, strata_jax
from tests.test_saving import as_on_a_full_disk

chat = strata_jax.load(sys.argv[1], context=128, prefill_chunk=16, kv="f32").chat(max_tokens=2)
chat.send("old")
chat.save(sys.argv[2])
logging.basicConfig(format="the host's %(message)s")
logging.warning("format")
chat.send("new")
chat.save(sys.argv[2] + "-to-compile")
as_on_a_full_disk(5000)
try:
    chat.save(sys.argv[2])
except strata_jax.StrataError as error:
    print(error)
"""


def test_a_save_leaves_logging_to_the_host_and_on_a_full_disk_is_one_line(engine, model, tmp_path):
    path = tmp_path / "saved"
    done = subprocess.run(
        [sys.executable, "-c", HOST, model("qwen4exp"), path], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == (f"cannot write {path}: File too large\n", "the host's format\n")
    assert said_in(engine, path) == "old" and not list(tmp_path.glob(".*"))


def test_converting_on_a_full_disk_is_one_line(model, tmp_path):
    code = (
        "import runpy, tests.engine.test_saving; tests.engine.test_saving.as_on_a_full_disk()\n"
        "runpy.run_module('strata_jax.convert', run_name='__main__')"
    )
    flags = ["--model", model("llama"), "--output", tmp_path / "c"]
    done = subprocess.run([sys.executable, "-Bc", code, *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == f"strata-jax: error: cannot write {tmp_path / 'c'}: File too large\n"
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_line(model):
    flags = ["--model", model("llama"), *SMALL_FLAGS, "--prompt", "hi"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "strata_jax.generate", *flags],
            cwd=ROOT,
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "No space left" in done.stderr
