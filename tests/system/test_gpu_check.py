"""`bench.gpu_check` with --toy, and the parts that such a run does not reach."""

import dataclasses
import json
import socket
import time
import types

import pytest
from jax.profiler import ProfileData

from bench import gpu_engine, gpu_layouts, gpu_tables, kernel_times
from bench.gpu_record import Record
from bench.synthetic import flash_next
from strata_jax import Config, StrataError
from strata_jax.base.notices import Notices
from strata_jax.planning.planner import lay_out
from tests.support.common import command

GB = 10**9
TOY_CHECKS, ENGINE_RUNS = 11, 7


def test_a_card_is_timed_by_its_streams_alone():
    names = ["matvec_Q2_0", "matvec_Q2_0__12", "matvec_Q4_1_3", "loop_add_fusion_7", "loop_add_fusion"]
    events = " ".join(f"events {{ metadata_id: {i} duration_ps: {i}000000 }}" for i in range(1, 6))
    known = " ".join(
        f'event_metadata {{ key: {i} value {{ id: {i} name: "{name}" }} }}' for i, name in enumerate(names, 1)
    )
    lines = " ".join(f'lines {{ name: "{name}" {events} }}' for name in ("Stream #13(Compute)", "XLA Ops"))
    planes = " ".join(
        f'planes {{ name: "{name}" {lines} {known} }}' for name in ("/device:GPU:0", "/host:CPU")
    )
    times = kernel_times.summarize(ProfileData.from_text_proto(planes))
    assert list(map(dataclasses.astuple, times)) == [
        ("loop_add_fusion", 2, 9e-6),
        ("matvec_Q2_0", 2, 3e-6),
        ("matvec_Q4_1", 1, 3e-6),
    ]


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
    monkeypatch.setattr(gpu_layouts.shutil, "disk_usage", lambda _: types.SimpleNamespace(free=has["disk"]))
    monkeypatch.setattr(gpu_layouts.machine, "available_memory", lambda: has["ram"])
    scale = dataclasses.replace(gpu_layouts.FLASH_NEXT, layers=8, keys={"device_memory": has["card"]})
    resident = gpu_layouts.layouts(scale)[0]
    if layers:
        assert gpu_layouts.deepest(scale, resident, has["seconds"]) == layers
    else:
        with pytest.raises(StrataError, match="stage 0 needs"):
            gpu_layouts.deepest(scale, resident, has["seconds"])


def test_all_resident_means_that_every_expert_fits(monkeypatch):
    monkeypatch.setattr(gpu_layouts.shutil, "disk_usage", lambda _: types.SimpleNamespace(free=99 * GB))
    monkeypatch.setattr(gpu_layouts.machine, "available_memory", lambda: 99 * GB)
    five = (
        lay_out(Config(devices=1), flash_next.hollow_model(5, mtp=True), Notices(False)).plan.stages[0].total
    )
    scale = dataclasses.replace(gpu_layouts.FLASH_NEXT, layers=8, keys={"device_memory": five})
    assert gpu_layouts.deepest(scale, gpu_layouts.layouts(scale)[0], 999) == 5


def test_a_run_that_breaks_or_differs_fails_and_the_rest_go_on(monkeypatch):
    said = iter([[1], RuntimeError("no kernel image"), [2], [3], [3], [3], [4]])

    def measure(*_):
        if isinstance(tokens := next(said), Exception):
            raise tokens
        return types.SimpleNamespace(token_ids=tokens)

    monkeypatch.setattr(gpu_engine, "_measure", measure)
    outcomes = list(gpu_engine.outcomes(gpu_layouts.TOY, time.monotonic() + 600))
    assert [i for i, outcome in enumerate(outcomes) if outcome.error] == [1, 2, 6]
    assert gpu_tables.engine_row(outcomes[1], 1)[1] == "FAILED: RuntimeError: no kernel image"


def test_the_record_names_no_host_or_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "orchard")
    record, error = Record(tmp_path / "record.json", toy=True), f"orchard cannot read {tmp_path}/model.gguf"
    record.add_table(["Result"])
    record.add_row([error])
    record.add_run({"error": error})
    assert [file.name for file in tmp_path.iterdir()] == ["record.json"]
    assert (tmp_path / "record.json").read_text().count("[host] cannot read [folder]/model.gguf") == 2


@pytest.mark.slow
def test_gpu_check_at_toy_size(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    code, out, err = command("bench.gpu_check", "--toy", "--output", tmp_path / "record.json")
    assert code == 0, out + err
    assert (
        out.count("| ok |") == TOY_CHECKS + ENGINE_RUNS and "not run" not in out and "matmul_rows=16" in out
    )
    record = json.loads((tmp_path / "record.json").read_text())
    assert (record["version"], record["weights"], record["passed"]) == (1, "random", True)
    runs = [run["figures"] for run in record["engine"]]
    one, four, mtp, serial, pipelined, *_ = runs
    assert one["weights_gb_s"] > 0 and four["counters"]["windows"] == one["counters"]["windows"] / 4
    assert mtp["counters"]["drafted"] and serial["counters"]["expert_misses"]
    assert not serial["counters"]["guesses"] and pipelined["counters"]["guesses"]
    assert all(run["decode_kernels"] and run["prefill_kernels"] for run in runs)


def test_gpu_check_fails_for_what_it_could_not_run(tmp_path):
    code, out, _ = command("bench.gpu_check", "--toy", "--minutes", 0, "--output", tmp_path / "record.json")
    assert code == 1 and out.count("FAILED: not run") == TOY_CHECKS
    assert out.count("| not run: out of time") == ENGINE_RUNS
    assert json.loads((tmp_path / "record.json").read_text())["passed"] is False
