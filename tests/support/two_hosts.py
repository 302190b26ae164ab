"""One of the two processes of test_hosts.py. Usage: python -m tests.support.two_hosts RANK TASK"""

import collections
import json
import os
import sys
import time
from pathlib import Path

import jax

import strata_jax
from tests.support import storm
from tests.support.common import SMALL, loop_of
from tests.support.exactness import intervened


def failure(engine, **options):
    try:
        engine.generate([1, 2, 3], max_tokens=2, **options)
    except strata_jax.StrataError as error:
        return str(error)


def main(rank, address, path, keys, calls, wanted, small):
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    report, totals = {"said": []}, collections.Counter()
    with strata_jax.load(small, **SMALL) as engine:
        report["intervened"] = intervened(engine)
    mtp = {"draft": "mtp", "draft_vocabulary": 40, "prefix_cache": 0}
    for seed, more in enumerate([mtp, {"draft": storm.drafter(wanted)}]):
        engine = strata_jax.load(path, **keys | more)
        report["said"].append(storm.storm(engine, calls, seed, totals))
    report["refused"] = failure(engine, logits_processor=lambda _, logits: None)
    result = engine.generate([1], max_tokens=4, top_logprobs=2)
    report["result"] = result.text, result.finish_reason, result.top_logprobs
    report["stages"] = sorted({span.stage for span in result.timeline.spans})
    report["pulled"] = loop_of(engine).pipeline.peers.bytes_pulled
    if rank == 0:
        report["lost"] = failure(engine)
    else:
        time.sleep(1)
    print(json.dumps(report | {"totals": totals}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), *json.loads(Path(sys.argv[2]).read_text()))
