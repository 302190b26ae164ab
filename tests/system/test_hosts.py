import functools
import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from strata_jax.runtime.pipeline import Orders, Pipeline, Post
from tests.support import storm
from tests.support.common import ROOT, SMALL
from tests.support.exactness import intervened
from tests.support.loopback import free_address, without_proxies

KEYS = SMALL | {"context": storm.CONTEXT, "slots": 3, "guess": "always", "spec_min_p": 0}
WORKER = """
import collections, json, os, sys, time, jax, strata_jax
from tests import storm
from tests.exactness import intervened

rank, (address, path, keys, calls, wanted, small) = int(sys.argv[1]), json.load(open(sys.argv[2]))
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
report, totals = {"said": []}, collections.Counter()
with strata_jax.load(small, context=128, prefill_chunk=16) as engine:
    report["intervened"] = intervened(engine)
mtp = {"draft": "mtp", "draft_vocabulary": 40, "prefix_cache": 0}
for seed, more in enumerate([mtp, {"draft": storm.drafter(wanted)}]):
    engine = strata_jax.load(path, **keys | more)
    report["said"].append(storm.storm(engine, calls, seed, totals))

def failure(**options):
    try:
        engine.generate([1, 2, 3], max_tokens=2, **options)
    except strata_jax.StrataError as error:
        return str(error)

report["refused"] = failure(logits_processor=lambda _, logits: None)
report["stages"] = sorted({span.stage for span in engine.generate([1], max_tokens=2).timeline.spans})
report["pulled"] = engine._runtime.loop.runner.peers.bytes_pulled
if rank == 0:
    report["lost"] = failure()
else:
    time.sleep(1)
print(json.dumps(report | {"totals": totals}), flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(
    ("error", "cause"), [(OSError("no room"), "no room"), (MemoryError(), "MemoryError")]
)
def test_the_next_host_hears_why_a_stage_failed(error, cause):
    stage, peers = mock.Mock(**{"running.side_effect": error}), mock.Mock()
    pipeline = Pipeline(None, [Post(stage, None), None], [0, 1], peers, through_host=False)
    orders = Orders(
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
    assert pipeline.launch(orders).latest.exception() is error
    pipeline.close()
    peers.send.assert_called_once_with("7.1", 1, {"failure": f"process 0 failed: {cause}"})


@pytest.mark.slow
def test_two_processes_weather_the_storm_and_then_one_dies(model, load, tmp_path):
    calls = storm.calls(seed=1, count=10)
    wanted = [storm.alone(functools.partial(load, "qwen4exp", context=storm.CONTEXT), call) for call in calls]
    task = tmp_path / "task.json"
    keys, small = KEYS | {"expert_cache": 16}, str(model("granitemoe"))
    task.write_text(json.dumps([free_address(), str(model("qwen4exp")), keys, calls, wanted, small]))
    env = without_proxies() | {"STRATA_JAX_PEER_TIMEOUT": "8"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, str(rank), task], stdout=subprocess.PIPE, cwd=ROOT, env=env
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
    assert reports[1]["pulled"] and "process 1 has not answered for 8 s" in reports[0]["lost"]
