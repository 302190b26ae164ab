"""Every stored format survives a kill at each file-system call of its writer.

The writer is stopped before each call, and its folder copied: the copy is what a kill there would have left.
"""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from bench.study.record import Record
from strata_jax import ExpertProfile, StrataError
from strata_jax.weights.checkpoint import open_checkpoint
from tests.support import writers
from tests.support.common import DATA, ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")

NOTES = "my notes"


def listing(folder):
    return tuple((path, path.is_file() and hash(path.read_bytes())) for path in sorted(folder.rglob("*")))


def hidden(folder):
    return [path for path in folder.rglob(".*") if path.name != ".zarray"]


def what_kills_leave(home, model, folders):
    """For each folder, a copy of each state that it passes through."""
    shim = home / "stop.so"
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-o", shim, ROOT / "tests/support/stop_at_calls.cc", "-ldl"], check=True
    )
    arguments = [sys.executable, "-m", "tests.support.writers", shim, model, *folders]
    writer = subprocess.Popen(arguments, cwd=ROOT, env=os.environ | {"LD_PRELOAD": str(shim)})
    copies = {folder: {} for folder in folders}
    try:
        while True:
            status = os.waitpid(writer.pid, os.WUNTRACED)[1]
            for folder, seen in copies.items():
                if (state := listing(folder)) not in seen:
                    seen[state] = shutil.copytree(folder, home / "copies" / folder.name / str(len(seen)))
            if not os.WIFSTOPPED(status):
                assert status == 0
                return {folder.name: list(seen.values()) for folder, seen in copies.items()}
            os.kill(writer.pid, signal.SIGCONT)
    finally:
        writer.kill()


def check_profile(copies):
    read = [ExpertProfile.read(copy / "profile.json").counts.tolist() for copy in copies]
    old, new = [[0, 1, 2], [3, 4, 5]], [[7, 8, 9]]
    assert read == [old] * read.count(old) + [new] * read.count(new) and read[0] != read[-1]
    for copy in copies:
        writers.profile(copy)
        assert not hidden(copy)


def check_checkpoint(copies):
    assert not (copies[0] / "checkpoint").exists() and (copies[-1] / "checkpoint").exists()
    for copy in copies:
        if (copy / "checkpoint").exists():
            ramp = open_checkpoint(copy / "checkpoint").tensors["ramp"]
            np.testing.assert_array_equal(ramp.data.view(np.float32).ravel(), np.arange(64))
        writers.profile(copy)  # any later writer in that folder clears up
        assert not hidden(copy)


def check_study(copies):
    for copy in copies:
        if not (copy / "study").exists() or not Record(copy / "study").finished:
            writers.study(copy)
        record = Record(copy / "study")
        record.verify()
        assert [r["prompt"] for start in record.starts() for r in start["requests"]].count("prose/8") == 1
        with pytest.raises(StrataError, match="finished record"):
            writers.study(copy)
        assert not hidden(copy)


def check_chat(copies, engine, old):
    """`old` is what the user said in the save that was there."""
    said, small = [], engine.chat("small")
    for copy in copies:
        saved = copy / "chat"
        said.append(engine.load_chat(saved).messages[-2]["content"] if saved.exists() else None)
        small.save(saved)
        assert len(engine.load_chat(saved).messages) == 1 and not hidden(copy)
        if saved.is_dir():
            assert (saved / "notes.txt").read_text() == NOTES and not (saved / "conversation.json").exists()
    assert said == [old] * said.count(old) + ["new"] * said.count("new") and said[0] != said[-1]


def test_each_format_survives_a_kill_at_each_call(model, load, tmp_path):
    names = "profile", "checkpoint", "study", "first_chat", "chat_over_chat", "chat_over_version_1"
    for name in names:
        (tmp_path / name).mkdir()
    engine = load(writers.CHAT_MODEL)
    (earlier := engine.chat(max_tokens=2)).send("old")
    earlier.save(tmp_path / "chat_over_chat/chat")
    shutil.copytree(DATA / "version1/conversation", tmp_path / "chat_over_version_1/chat")
    (tmp_path / "chat_over_version_1/chat/notes.txt").write_text(NOTES)
    shutil.copy(DATA / "version1/profile.json", tmp_path / "profile")
    writers.ramp(tmp_path / "checkpoint")

    copies = what_kills_leave(tmp_path, model(writers.CHAT_MODEL), [tmp_path / name for name in names])
    assert all(len(states) > 5 for states in copies.values())  # the writer really was stopped
    check_profile(copies["profile"])
    check_checkpoint(copies["checkpoint"])
    check_study(copies["study"])
    check_chat(copies["first_chat"], engine, old=None)
    check_chat(copies["chat_over_chat"], engine, old="old")
    check_chat(copies["chat_over_version_1"], engine, old="b")
