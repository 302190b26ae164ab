"""The promise of equal bits, on the architectures and kernel sets that the engine tier leaves out."""

import functools

import pytest

from tests.support import storm, tiny
from tests.support.exactness import explore, said


@pytest.mark.parametrize(
    "name", ["quantized", "qwen2", "qwen3", "granite", "qwen3next", "gpt-oss", "gemma4", "deepseek2"]
)
def test_drafts_and_the_pipeline_change_no_bit(load, name):
    explore(functools.partial(load, name), [2], 8)


@pytest.mark.parametrize(
    ("name", "keys"), [("qwen4exp", {}), ("qwen35", {"kernels": "xla", "kv": "f16", "prefill_chunk": 128})]
)
def test_a_hybrids_request_gets_what_it_would_alone_on_a_fresh_engine(load, name, keys):
    totals = storm.weather(functools.partial(load, name, **keys), [2], {"draft": "mtp", "spec_min_p": 0})
    assert all(totals[path] for path in [*storm.PATHS, "checkpoints_loaded"]), totals


def test_short_prompts_in_a_batch_take_the_sparse_path_of_one_alone(load, tmp_path):
    keys = {"qwen4exp.attention.indexer.top_k": 512, "qwen4exp.context_length": 1024}
    engine = load(
        tiny.build(tmp_path / "wide.gguf", "qwen4exp", keys), kernels="xla", context=1024, draft="none"
    )
    prompts = [tiny.PROMPT[:length].tolist() for length in (3, 9, 21)]
    options = {"max_tokens": 8, "ignore_eos": True}
    batch = engine.generate_batch(prompts, **options)
    assert [said(result) for result in batch] == [said(engine.generate(p, **options)) for p in prompts]
    assert batch[0].counters.windows_shared
