import json
import math

import numpy as np
import pytest

from bench import measure, quality, simulate, workloads
from strata_jax import Tokenizer
from strata_jax.text.template import ChatTemplate
from tests import tiny
from tests.conftest import command


@pytest.mark.parametrize("workload", workloads.WORKLOADS)
def test_a_prompt_has_its_length_and_keeps_its_task(workload):
    tokenizer = Tokenizer(tiny.tokenizer_metadata())
    ids = workloads.prompt_ids(ChatTemplate(tiny.TEMPLATE, tokenizer), workload, 300)
    assert len(ids) == 300 and workloads.WORKLOADS[workload][2] + "<|im_end|>" in tokenizer.decode(ids)


def test_perplexity_and_kl():
    own, reference = np.log([[0.25, 0.75]] * 2) + 3, np.log([[0.6, 0.4]] * 2)
    kl = 0.6 * math.log(0.6 / 0.25) + 0.4 * math.log(0.4 / 0.75)
    assert quality.score(own, reference, [1, 0]) == pytest.approx((4, kl, 0))


def test_the_simulation_at_its_limits():
    def time(acceptance, guess):
        return simulate.simulate(
            simulate.Machine([3, 2, 1], 0, jitter=0), acceptance, spec=2, guess=guess, tokens=2000
        )

    assert [time(0, "never"), time(1, "never"), time(0, "auto")] == [6, 3, 6]
    assert time(1, "auto") == pytest.approx(3 / 2, rel=0.01)  # the slowest stage, for two tokens


def test_text_stays_in_its_cell():
    assert measure.markdown(["h"], [["a|b\n<i>[c](d)"]]).splitlines()[-1] == r"| a\|b &lt;i>[c]\(d) |"


@pytest.mark.slow
def test_gpu_check_at_toy_size(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    code, out, err = command("bench.gpu_check", "--toy", "--output", tmp_path / "record.json")
    assert code == 0, out + err
    assert out.count("| ok |") == 10 + 7 and "not run" not in out and "matmul_rows=16" in out
    record = json.loads((tmp_path / "record.json").read_text())
    assert (record["version"], record["weights"], record["passed"]) == (1, "random", True)
    one, four, mtp, serial, pipelined, *_ = runs = [run["figures"] for run in record["engine"]]
    assert one["weights_gb_s"] > 0 and four["counters"]["windows"] == one["counters"]["windows"] / 4
    assert mtp["counters"]["drafted"] and serial["counters"]["expert_misses"]
    assert not serial["counters"]["guesses"] and pipelined["counters"]["guesses"]
    assert all(run["decode_kernels"] and run["prefill_kernels"] for run in runs)


def test_gpu_check_fails_for_what_it_could_not_run(tmp_path):
    code, out, _ = command("bench.gpu_check", "--toy", "--minutes", 0, "--output", tmp_path / "record.json")
    assert code == 1 and out.count("FAILED: not run") == 10 and out.count("| not run: out of time") == 7
    assert json.loads((tmp_path / "record.json").read_text())["passed"] is False
