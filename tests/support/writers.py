"""A writer of each stored format. As a script, it runs them in turn under `stop_at_calls.cc`."""

import contextlib
import ctypes
import json
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np

import strata_jax
from bench.study import plan, report, runner
from strata_jax.weights.checkpoint import write_checkpoint
from strata_jax.weights.model_file import open_gguf
from tests.support import tiny
from tests.support.common import DATA, ROOT, SMALL

CHAT_MODEL = "llama"


def profile(folder):
    strata_jax.ExpertProfile(np.array([[7, 8, 9]])).save(folder / "profile.json")


def checkpoint(folder):
    write_checkpoint(open_gguf(folder / "ramp.gguf"), folder / "checkpoint")


def ramp(folder):
    return tiny.write(folder / "ramp.gguf", {}, {"ramp": tiny.as_f32(np.arange(64).reshape(2, 32))})


@contextlib.contextmanager
def _canned_worker(*_):
    """It answers as an engine once did, so that a study takes no time."""
    start = json.loads((ROOT / "bench/results/pipeline-cpu/starts/0000.json").read_text())
    loaded = {key: start[key] for key in ("build", "requested", "effective")}
    reply = {key: value for key, value in start["requests"][1].items() if key != "prompt"}
    yield lambda message: loaded if "config" in message else reply


def study(folder):
    """It starts a record, or goes on with one."""
    keys = {"platform": "cpu", "expert_profile": str(DATA / "version1/profile.json")}
    asked = plan.Plan(keys=keys, arms={"a": {}}, lengths=[8], repetitions=1)
    figure = types.SimpleNamespace(savefig=lambda path, format: path.write_text("a plot"))
    with (
        mock.patch.object(runner, "_worker", _canned_worker),
        mock.patch.object(report, "plot", lambda _: figure),
    ):
        run = runner.Runner(asked, folder / "study", minutes=60)
        run.run(run.describe(), {str(prompt): [1, 2] for prompt in asked.prompts})


def main(shim, model, *folders):
    """Each folder is named after its writer, which has run once before it is watched, to import what it needs."""
    armed = ctypes.c_int.in_dll(ctypes.CDLL(shim), "armed")
    chat = strata_jax.load(model, **SMALL).chat(max_tokens=2)
    chat.send("new")
    writers = {"profile": profile, "checkpoint": checkpoint, "study": study}
    for folder in map(Path, folders):
        write = writers.get(folder.name, lambda folder: chat.save(folder / "chat"))
        rehearsal = folder.with_suffix(".rehearsal")
        rehearsal.mkdir()
        ramp(rehearsal)
        write(rehearsal)
        armed.value = 1
        write(folder)
        armed.value = 0


if __name__ == "__main__":
    main(*sys.argv[1:])
