"""Against llama.cpp's results for larger random models, which are kept outside the repository."""

import json

import jax
import numpy as np
import pytest

from pallas_kernels.quant.formats import FORMATS
from strata_jax import Tokenizer, forward
from strata_jax.kernels import checks, choice
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.weights.model_file import open_gguf
from tests.support import exactness, gradients, mtp
from tests.support.native_sets import SETS, every_weight

MIXED = "qwen4exp-mixed-00002-of-00002"
NAMES = [
    f"{name}-f32"
    for name in ("granitemoe", "qwen3moe", "llama", "qwen35", "qwen35moe", "qwen4exp", "qwen4exp-merged")
]
MORE = [
    *(
        f"more/{name}-f32"
        for name in ("qwen2", "qwen3", "granite", "qwen3moe-yarn", "qwen4exp-yarn", "qwen3next")
    ),
    *(
        f"more/{name}"
        for name in ("gpt-oss-f32", "gpt-oss-mxfp4", "gemma4-f32", "deepseek2-glm-f32", "deepseek2-v3-f32")
    ),
]


def open_fixture(load, shared, name, **keys):
    sidecar = shared / "qwen4exp-mixed-mtp.gguf" if name == MIXED else None
    like_llama_cpp = {"context": 192, "prefill_chunk": 40, "yarn_truncate": "always"}
    return load(shared / f"{name}.gguf", mtp=sidecar, **like_llama_cpp | keys)


def check_mtp(engine, want):
    tokens = want["tokens"]
    for position in range(1, len(tokens), 17):  # each costs a prefill; 17 meets every place in a QSA block
        (first,), _ = mtp.drafts(engine, tokens[: position + 1], 1)
        np.testing.assert_allclose(first, want["mtp_logits"][position], atol=5e-4)
    if "draft_logits" not in want:
        return
    logits, proposed = mtp.drafts(engine, np.append(tokens, want["greedy_tokens"][0]), 3)
    np.testing.assert_allclose(logits, want["draft_logits"], atol=5e-4)
    assert proposed == want["draft_tokens"].tolist()


@pytest.mark.parametrize(("name", "stages"), [(NAMES[0], 1), *((name, 3) for name in [*NAMES, MIXED, *MORE])])
def test_reference_matches_llama_cpp(load, shared, unoptimized, name, stages):
    want = np.load(shared / f"{name.partition('-0000')[0]}.npz")
    engine = open_fixture(load, shared, name, kernels="xla", kv="f32", devices=stages, spec_min_p=0)
    np.testing.assert_allclose(engine.logits(want["tokens"]), want["logits"], atol=5e-4)
    result = engine.generate(want["tokens"], max_tokens=32, ignore_eos=True)
    assert result.token_ids == want["greedy_tokens"].tolist()
    logprobs = jax.nn.log_softmax(want["greedy_logits"]).max(axis=1)
    np.testing.assert_allclose(result.logprobs, logprobs, atol=5e-4)
    if "mtp_logits" in want:
        check_mtp(engine, want)


@pytest.mark.parametrize("name", ["qwen35-f32", "more/gpt-oss-mxfp4"])
def test_forward_and_its_gradients(load, shared, unoptimized, name):
    want = np.load(shared / f"{name.partition('-0000')[0]}.npz")
    params = open_fixture(load, shared, name, kernels="xla", devices=3).params
    np.testing.assert_allclose(forward(params, want["tokens"]), want["logits"], atol=5e-4)
    gradients.check(params, want["tokens"], "layers.0.mixer.output")


def test_drafts_and_a_pipeline_of_four_change_no_bit(load, shared):
    exactness.explore(lambda **keys: open_fixture(load, shared, "qwen4exp-f32", **keys), [4], 12)


def test_blocks(shared, unoptimized):
    stored = np.load(shared / "quant_blocks.npz")
    names = {key.partition(".")[0] for key in stored}
    assert names == FORMATS.keys() - {"F32"}
    pallas = choice.pallas_kernels(None, ptx=False)
    for name in sorted(names):
        format, want = FORMATS[name], stored[f"{name}.values"]
        assert stored[f"{name}.layout"].tolist() == [format.type_id, format.block_size, format.block_bytes]
        weights = QuantizedArray(stored[f"{name}.raw"].view(format.word), format)
        floats = np.asarray(jax.jit(QuantizedArray.dequantize)(weights))
        assert checks.relative_error(floats, want) < 2e-7, name
        # Pallas is given a window, since its prefill rounds the weights to F16.
        got = [every_weight(pallas, pallas.arrange(weights), rows=1)]
        got += [every_weight(kernels, weights) for kernels in SETS]
        assert max(checks.relative_error(each, want) for each in got) < 1e-6, name


def test_tokenizer(shared):
    cases = json.loads((shared / "tokenizer_cases.json").read_text())
    metadata = open_gguf(shared / "llama-f32.gguf").metadata
    assert len(cases["ids"]) == 5
    for pre, ids in cases["ids"].items():
        tokenizer = Tokenizer(metadata | {"tokenizer.ggml.pre": pre})
        assert [tokenizer.encode(text) for text in cases["texts"]] == ids, pre
        assert [tokenizer.decode(tokens) for tokens in ids] == cases["texts"]
