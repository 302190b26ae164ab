"""The Pallas kernels at full breadth: whole models in the interpreter, and every type and real size as C++."""

import jax
import numpy as np
import pytest

from bench.gpu_check import VARIANTS, every_spec
from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels.specs import AttentionSpec
from tests.support import generated, tiny
from tests.support.common import DATA, scripted
from tests.support.comparisons import window_logits
from tests.support.exactness import Replay
from tests.support.generated import NEW, OLD, label


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("qwen3moe", "ptx"),
        ("qwen2", "pallas"),
        ("qwen3next", "ptx"),
        ("gpt-oss", "pallas"),
        ("gemma4", "ptx"),
        ("deepseek2", "pallas"),
    ],
)
def test_each_family_gives_llama_cpps_logits_in_windows(load, unoptimized, name, kernels):
    engine = load(name, kernels=kernels, kv="f32", draft="none")
    np.testing.assert_allclose(window_logits(engine), np.load(DATA / "logits.npz")[name][19:59], atol=5e-4)
    assert engine.effective.kernels == kernels


def test_a_quantized_hybrid_is_as_close_as_native_and_the_same_with_drafts(load, unoptimized):
    want, prompt = jax.nn.log_softmax(np.load(DATA / "logits.npz")["quantized"]), tiny.PROMPT[:20].tolist()
    options = {"max_tokens": 39, "logits_processor": scripted(tiny.PROMPT[20:], 20), "ignore_eos": True}

    def run(kernels, draft):
        result = load("quantized", kernels=kernels, kv="f32", draft=draft).generate(prompt, **options)
        return result, np.abs(np.array(result.logprobs) - want[np.arange(19, 58), tiny.PROMPT[20:59]]).mean()

    serial, error = run("pallas", "none")
    _, native_error = run("native", "none")
    assert serial.effective.kernels == "pallas" and error < 1.25 * native_error
    drafted, _ = run("pallas", Replay(tiny.PROMPT, lambda position: position % 5))
    assert drafted.logprobs == serial.logprobs and 0 < drafted.counters.accepted < drafted.counters.drafted


@pytest.mark.parametrize("name", FORMATS)
def test_products_and_experts_of_every_type(unoptimized, name):
    generated.check_products(name, NEW)


@pytest.mark.parametrize(
    ("spec", "kernels"),
    [
        *((spec, OLD) for spec in every_spec(256, 128)),
        *((spec, NEW) for spec in [*VARIANTS, AttentionSpec(width=80)]),
    ],
    ids=label,
)
def test_each_start_up_check_at_a_real_size(unoptimized, spec, kernels):
    generated.check_start_up(spec, kernels)
