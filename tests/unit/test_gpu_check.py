"""The parts of `bench.gpu_check` that a run with --toy does not reach."""

import contextlib
import dataclasses
import shutil
import time
import types

import pytest
from jax.profiler import ProfileData

from bench.gpu import engine
from bench.synthetic import flash_next
from strata_jax import Config, StrataError
from strata_jax.base.notices import Notices
from strata_jax.planning.planner import lay_out

GB = 10**9


def profile_of(launches):
    """Each launch is a name, a start and a length in microseconds. A stream has them, and so do lines that are none."""
    ids = {name: i for i, (name, _, _) in enumerate(launches, 1)}
    events = " ".join(
        f"events {{ metadata_id: {ids[name]} offset_ps: {start}000000 duration_ps: {length}000000 }}"
        for name, start, length in launches
    )
    known = " ".join(
        f'event_metadata {{ key: {i} value {{ id: {i} name: "{name}" }} }}' for name, i in ids.items()
    )
    lines = " ".join(f'lines {{ name: "{name}" {events} }}' for name in ("Stream #13(Compute)", "XLA Ops"))
    planes = " ".join(
        f'planes {{ name: "{name}" {lines} {known} }}' for name in ("/device:GPU:0", "/host:CPU")
    )
    return ProfileData.from_text_proto(planes)


def test_a_card_is_timed_by_its_streams_alone():
    names = ["matvec_Q2_0", "matvec_Q2_0__12", "matvec_Q4_1_3", "loop_add_fusion_7", "loop_add_fusion"]
    times = engine.kernel_times(profile_of([(name, 10 * i, i) for i, name in enumerate(names, 1)]))
    assert [(each["name"], each["launches"], each["seconds"]) for each in times] == [
        ("loop_add_fusion", 2, 9e-6),
        ("matvec_Q2_0", 2, 3e-6),
        ("matvec_Q4_1", 1, 3e-6),
    ]


def test_the_prompts_launches_are_left_out_of_the_windows():
    profile = profile_of([("norm", 40, 4), ("norm", 10, 1), ("matmul", 20, 2), ("norm", 30, 3)])
    prompt = [{"name": "norm", "launches": 1}, {"name": "matmul", "launches": 1}]
    assert engine.kernel_times(profile, after=prompt) == [{"name": "norm", "launches": 2, "seconds": 7e-6}]


@pytest.mark.parametrize(
    ("scarce", "layers"),
    [
        ({}, 8),
        ({"disk": 8 * GB}, 4),
        ({"ram": 10.5 * GB}, 5),
        ({"seconds": 34}, 6),
        ({"card": GB}, 0),
    ],
)
def test_the_engine_gets_the_layers_that_fit(monkeypatch, scarce, layers):
    has = {"card": 99 * GB, "disk": 99 * GB, "ram": 99 * GB, "seconds": 999} | scarce
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: types.SimpleNamespace(total=999 * GB, free=has["disk"])
    )
    monkeypatch.setattr(engine.machine, "available_memory", lambda: has["ram"])
    scale = dataclasses.replace(engine.FLASH_NEXT, layers=8, keys={"device_memory": has["card"]})
    resident = engine.layouts(scale)[0]
    if layers:
        assert engine.deepest(scale, resident, has["seconds"]) == layers
    else:
        with pytest.raises(StrataError, match="stage 0 needs"):
            engine.deepest(scale, resident, has["seconds"])


def test_all_resident_means_that_every_expert_fits(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=999 * GB, free=99 * GB))
    monkeypatch.setattr(engine.machine, "available_memory", lambda: 99 * GB)
    five = (
        lay_out(Config(devices=1), flash_next.hollow_model(5, mtp=True), Notices(False)).plan.stages[0].total
    )
    scale = dataclasses.replace(engine.FLASH_NEXT, layers=8, keys={"device_memory": five})
    assert engine.deepest(scale, engine.layouts(scale)[0], 999) == 5


def test_a_run_that_breaks_or_differs_fails_and_the_rest_go_on(monkeypatch):
    said = iter([[1], RuntimeError("no kernel image"), [2], [3], [3], [3], [4]])

    def measure(*_):
        if isinstance(tokens := next(said), Exception):
            raise tokens
        return {"token_ids": tokens}

    monkeypatch.setattr(engine, "_measure", measure)
    monkeypatch.setattr("bench.measure.load", lambda *_, **__: contextlib.nullcontext())
    outcomes = list(engine.outcomes(engine.TOY, time.monotonic() + 600))
    assert [i for i, outcome in enumerate(outcomes) if "error" in outcome] == [1, 2, 6]
    assert engine.row(outcomes[1], 1)[1] == "FAILED: RuntimeError: no kernel image"
