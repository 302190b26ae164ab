"""`bench.gpu_check` with --toy. `unit/test_gpu_check.py` has the parts that such a run does not reach."""

import json

from tests.support.common import command

TOY_CHECKS, ENGINE_RUNS = 12, 7


def test_gpu_check_at_toy_size(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    code, out, err = command("bench.gpu_check", "--toy", "--output", tmp_path / "record.json")
    assert code == 0, out + err
    assert (
        out.count("| ok |") == TOY_CHECKS + ENGINE_RUNS and "not run" not in out and "matmul_rows=16" in out
    )
    record = json.loads((tmp_path / "record.json").read_text())
    assert (record["format"], record["version"], record["passed"]) == ("strata-jax gpu check", 1, True)
    assert record["weights"] == "random" and record["hardware"]["device"] == "cpu"
    runs = [run["figures"] for run in record["engine"]]
    one, four, mtp, serial, pipelined, *_ = runs
    assert one["weights_gb_s"] > 0 and four["counters"]["windows"] == one["counters"]["windows"] / 4
    assert mtp["counters"]["drafted"] and serial["counters"]["expert_misses"]
    assert not serial["counters"]["guesses"] and pipelined["counters"]["guesses"]
    assert all(run["decode_kernels"] and run["prefill_kernels"] for run in runs)
    assert one["traced_windows"] == one["counters"]["windows"]


def test_gpu_check_fails_for_what_it_could_not_run(tmp_path):
    code, out, _ = command("bench.gpu_check", "--toy", "--minutes", 0, "--output", tmp_path / "record.json")
    assert code == 1 and out.count("FAILED: not run") == TOY_CHECKS
    assert out.count("| not run: out of time") == ENGINE_RUNS
    assert json.loads((tmp_path / "record.json").read_text())["passed"] is False
