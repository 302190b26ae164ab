import functools
import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from strata_jax.runtime.pipeline import Pipeline, StageInput
from tests.support import storm
from tests.support.common import ROOT, SMALL
from tests.support.exactness import intervened
from tests.support.loopback import free_address, without_proxies

KEYS = SMALL | {"context": storm.CONTEXT, "slots": 3, "guess": "always", "spec_min_p": 0}


@pytest.mark.parametrize(
    ("error", "cause"), [(OSError("no room"), "no room"), (MemoryError(), "MemoryError")]
)
def test_the_next_host_hears_why_a_stage_failed(error, cause):
    stage, peers = mock.Mock(**{"running.side_effect": error}), mock.Mock()
    pipeline = Pipeline(None, [stage, None], {}, [0, 1], peers, mock.Mock(), through_host=False)
    batch = StageInput(
        number=7,
        moves=[],
        runs=[],
        sequences=[],
        chunk=0,
        pages=None,
        tokens=np.zeros(8),
        ngrams=None,
        watch=None,
        edits=None,
    )
    assert pipeline.launch(batch).latest.exception() is error
    pipeline.close()
    peers.send.assert_called_once_with("7.1", 1, (None, f"process 0 failed: {cause}", False))


def test_two_processes_weather_the_storm_and_then_one_dies(model, load, tmp_path):
    calls = storm.calls(seed=1, count=10)
    wanted = [storm.alone(functools.partial(load, "qwen4exp", context=storm.CONTEXT), call) for call in calls]
    task = tmp_path / "task.json"
    keys, small = KEYS | {"expert_cache": 16}, str(model("granitemoe"))
    task.write_text(json.dumps([free_address(), str(model("qwen4exp")), keys, calls, wanted, small]))
    env = without_proxies() | {"STRATA_JAX_PEER_TIMEOUT": "8"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.two_hosts", str(rank), task],
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env=env,
        )
        for rank in range(2)
    ]
    try:
        reports = [json.loads(worker.communicate(timeout=400)[0].splitlines()[-1]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for rank, report in enumerate(reports):
        assert report["intervened"] == intervened(load("granitemoe"))
        assert report["said"] == [wanted] * 2 and report["stages"] == [rank]
        assert all(report["totals"][path] for path in [*storm.PATHS, "checkpoints_loaded", "expert_misses"])
        assert "must return an array" in report["refused"]
    assert reports[0]["result"] == reports[1]["result"] and all(reports[0]["result"])
    assert reports[1]["pulled"] and "process 1 has not answered for 8 s" in reports[0]["lost"]
