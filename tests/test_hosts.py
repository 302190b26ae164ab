import json
import os
import socket
import subprocess
import sys

from tests.conftest import ROOT
from tests.exactness import SAMPLING
from tests.test_expert_cache import PROMPT

OPTIONS = {"max_tokens": 40, "ignore_eos": True} | SAMPLING[2]
WORKER = """
import json, os, sys, time, jax, strata_jax
from tests.exactness import Replay

rank, (address, path, prompt, options, truth) = int(sys.argv[1]), json.loads(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
keys = {"context": 128, "prefill_chunk": 16, "guess": "always", "expert_cache": 16}
for draft in ["mtp", Replay(truth, lambda position: position % 7)]:
    engine = strata_jax.load(path, draft=draft, spec_min_p=0, **keys)
    result = engine.generate(prompt, **options)
    print(json.dumps(result.to_dict() | {"stages": sorted({span.stage for span in result.timeline.spans})}), flush=True)
if rank == 0:
    try:
        engine.generate(prompt, **options)
    except strata_jax.StrataError as error:
        print(json.dumps(str(error)), flush=True)
else:
    time.sleep(1)
os._exit(0)
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def without_proxies():
    return {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}


def test_two_processes_then_a_dead_peer(model, load):
    want = load("qwen4exp", draft="none").generate(PROMPT, **OPTIONS).token_ids
    task = json.dumps([free_address(), str(model("qwen4exp")), PROMPT, OPTIONS, PROMPT + want])
    env = without_proxies() | {"STRATA_JAX_PEER_TIMEOUT": "8"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, str(rank), task],
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=env,
        )
        for rank in range(2)
    ]
    try:
        printed = [worker.communicate(timeout=300)[0].splitlines() for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    (*first, error), second = ([json.loads(line) for line in lines if line[:1] in '{"'] for lines in printed)
    for rank, results in enumerate([first, second]):
        assert [(result["token_ids"], result["stages"]) for result in results] == [(want, [rank])] * 2
        assert results[0]["counters"]["drafted"]
        assert all(
            results[1]["counters"][name]
            for name in ("accepted", "guesses_held", "rollbacks", "expert_misses")
        )
    assert "process 1 has not answered for 8 s" in error
