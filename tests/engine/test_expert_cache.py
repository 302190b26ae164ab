import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from strata_jax import ExpertProfile, StrataError
from strata_jax.kernels.native import library
from strata_jax.kernels.rows import Rows
from strata_jax.runtime.stage import program
from tests.support import tiny
from tests.support.common import runner_of, stages_of
from tests.support.exactness import assert_same, run
from tests.support.pipelining import OPTIONS, PROMPT, pipelined


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("quantized", {"expert_cache": 0}),
        ("quantized", {"expert_cache": 8, "adapt": "sync"}),
        ("quantized", {"expert_cache": 8, "adapt": "async"}),
        ("granitemoe", {"devices": 4, "expert_shards": 2}),
        ("gpt-oss", {"devices": 4, "expert_shards": 2, "expert_cache": 7, "adapt": "sync"}),  # with biases
    ],
)
def test_placement_changes_no_bit(load, compiles, name, keys):
    want = run(load(name, draft="none"), PROMPT, **OPTIONS)
    engine = pipelined(load, name, want, **keys)
    engine.generate([1], max_tokens=1)
    compiles.clear()
    got = run(engine, PROMPT, **OPTIONS)
    assert_same(got, want)
    counters, cache = got[0].counters, keys.get("expert_cache", "all")
    assert (counters.expert_hits > 0, counters.expert_misses > 0) == (cache != 0, cache != "all")
    assert (counters.expert_swaps > 0) == ("adapt" in keys) and not compiles
    assert counters.accepted and counters.guesses_held and counters.rollbacks


@pytest.mark.parametrize(
    ("adapt", "step", "error"),
    [("sync", "_swapped", KeyboardInterrupt), ("async", "_as_placed", MemoryError)],
)
def test_after_a_swap_that_fails_the_next_request_works(load, monkeypatch, adapt, step, error):
    want = load("quantized", draft="none").generate(PROMPT, **OPTIONS)
    engine = load("quantized", expert_cache=8, adapt=adapt, draft="none")
    cache, calls = stages_of(engine)[0].cache, itertools.count()
    original = getattr(cache, step)

    def fail_once(*args):
        if next(calls) == 1:
            raise error
        return original(*args)

    monkeypatch.setattr(cache, step, fail_once)
    if adapt == "sync":
        with pytest.raises(error):
            engine.generate(PROMPT, **OPTIONS)
    results = [engine.generate(PROMPT, **OPTIONS) for _ in range(2)]
    assert all((got.token_ids, got.logprobs) == (want.token_ids, want.logprobs) for got in results)
    assert next(calls) > 2 and (adapt == "sync" or "upload of experts failed" in engine.effective.notes[0])


def test_a_full_chunk_uploads_its_missed_experts_and_a_short_one_computes_them(load):
    """The experts' biases go with them."""
    keys = {"context": 300, "prefill_chunk": 256}
    prompt, engine = np.resize(tiny.PROMPT, 290), load("gpt-oss", expert_cache=5, **keys)
    before = library.host_work()
    got = engine.logits(prompt)
    computed, uploaded = np.subtract(library.host_work(), before)
    routing, resident = np.asarray(engine.routing(prompt).experts), engine.plan.stages[0].resident
    layers = list(zip(routing, resident, strict=True))
    assert uploaded == sum(len(np.setdiff1d(ids[:256], held)) for ids, held in layers) > 0
    assert computed == sum(np.isin(ids[256:], held, invert=True).sum() for ids, held in layers) > 0
    np.testing.assert_array_equal(got, load("gpt-oss", **keys).logits(prompt))


@pytest.mark.parametrize(("cache", "calls"), [("all", False), (10, True)])
def test_only_a_stage_with_misses_calls_the_host(load, cache, calls):
    engine = load("granitemoe", expert_cache=cache)
    stage, x = stages_of(engine)[0], runner_of(engine).pipeline.model.tokens[np.zeros(8, int)]
    rows = Rows.of([], pages=np.zeros((1, 2), np.int32))
    text = program(stage.kernels).lower(stage.weights, stage.state.arrays, x, None, rows).as_text()
    assert ("strata_experts_start" in text) == calls


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_no_resident_expert_on_one_core(model):
    args = "--expert_cache 0 --devices 2 --cpu_workers 2 --prefill_chunk 16 --context 128"
    args += " --max_tokens 120 --ignore_eos --prompt_ids 1 --json"
    core = {min(os.sched_getaffinity(0))}
    script = f"import os, runpy; os.sched_setaffinity(0, {core}); "
    script += "runpy.run_module('strata_jax.generate', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", script, "--model", model("granitemoe"), *args.split()],
        capture_output=True,
        timeout=300,
    )
    result = json.loads(done.stdout)
    assert len(result["token_ids"]) == 120
    assert result["counters"]["expert_hits"] == 0 < result["counters"]["expert_misses"]


def test_a_profile_has_no_line_for_a_dense_layer(load, tmp_path):
    plain = load("deepseek2", draft="none")
    profile, want = plain.profile([PROMPT], **OPTIONS), plain.generate(PROMPT, **OPTIONS)
    profile.save(tmp_path / "profile.json")
    placed = load("deepseek2", expert_cache=3, expert_profile=tmp_path / "profile.json", draft="none")
    (counts,), (dense, held) = profile.counts, placed.plan.stages[0].resident
    assert not dense and sorted(counts[list(held)]) == sorted(counts)[-3:]
    got = placed.generate(PROMPT, **OPTIONS)
    assert got.logprobs == want.logprobs and got.counters.expert_misses


def test_a_profile_picks_the_resident_experts(load, tmp_path):
    plain = load("granitemoe", expert_cache=12)
    profile, path = plain.profile([PROMPT], **OPTIONS), tmp_path / "profile.json"
    profile.save(path)
    placed = load("granitemoe", expert_cache=12, expert_profile=path)
    held = [
        profile.counts[layer, list(experts)] for layer, experts in enumerate(placed.plan.stages[0].resident)
    ]
    assert sorted(np.concatenate(held)) == sorted(profile.counts.ravel())[-12:]
    assert placed.effective.resident_hash != plain.effective.resident_hash
    assert (
        placed.generate(PROMPT, **OPTIONS).counters.expert_hits
        > plain.generate(PROMPT, **OPTIONS).counters.expert_hits
    )
    with pytest.raises(StrataError, match="is for 4 layers of 8 experts, but the model has 2"):
        load("qwen3moe", expert_profile=path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[1]", "not an expert profile"),
        ('{"format": "strata-jax expert profile", "version": 2}', "version 2"),
        ('{"format": "strata-jax expert profile", "version": 1, "counts": [[-1]]}', "damaged"),
    ],
)
def test_a_bad_profile_is_named(tmp_path, content, cause):
    (path := tmp_path / "p.json").write_text(content)
    with pytest.raises(StrataError, match=cause):
        ExpertProfile.read(path)


def test_adaptation_is_off_when_everything_is_resident(load):
    effective = load("granitemoe", adapt="async").effective
    assert effective.adapt == "off" and "every expert is resident" in effective.notes[0]
