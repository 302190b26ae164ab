import dataclasses
import types

import jax
import numpy as np
import pytest

from pallas_kernels.formats import FORMATS
from pallas_kernels.launch import Tuning
from strata_jax import StrataError
from strata_jax._report import Notes
from strata_jax.ops import checks, choice
from strata_jax.ops.pallas import PallasKernels
from tests import tiny
from tests.conftest import DATA

pytestmark = pytest.mark.usefixtures("unoptimized")

KERNELS = PallasKernels(Tuning(interpret=True))


def launches(case):
    """The run that follows reuses this trace."""
    traced = jax.jit(case.function, static_argnums=0).trace(KERNELS, *case.args)
    return sum(equation.primitive.name == "pallas_call" for equation in traced.jaxpr.eqns)


@pytest.mark.parametrize("name", FORMATS)
def test_products(name):
    format = FORMATS[name]
    for case in checks.linear_cases(format, width=512 if format.block_size == 256 else 320):
        assert launches(case) >= 3
        assert case.error(KERNELS) < 5e-6


@pytest.mark.parametrize("kv", ["int8", "f16"])
def test_attention(kv):
    cases = list(checks.attention_cases(kv, width=64))
    assert [launches(case) for case in cases] == [1, 1, 0, 1]  # a dense prefill chunk is XLA's
    assert checks.worst_error(KERNELS, iter(cases)) < 5e-6


@pytest.mark.newest
def test_delta_rule():
    window = next(checks.delta_cases(size=64))
    assert launches(window) == 1
    assert window.error(KERNELS) < 5e-6


def test_a_quantized_model_runs_end_to_end(load):
    engine, want = load("quantized", kernels="pallas", kv="f32"), np.load(DATA / "logits.npz")["quantized"]
    result = engine.generate(tiny.PROMPT[:40], max_tokens=1)
    assert (result.effective.kernels, result.token_ids) == ("pallas", [want[39].argmax()])
    np.testing.assert_allclose(result.logprobs, jax.nn.log_softmax(want[39]).max(), atol=5e-4)


@dataclasses.dataclass(frozen=True)
class Faulty(PallasKernels):
    def dense(self, x, weights, rows):
        if weights[0].format.name == "F16":
            raise RuntimeError("ptxas exited\nwith more lines")
        return [y * (1.1 if weights[0].format.name == "BF16" else 1) for y in super().dense(x, weights, rows)]


def test_a_kernel_that_fails_its_start_up_check_is_turned_off():
    weights = [tiny.random_blocks(name) for name in ("F16", "BF16", "F32")]
    needs, notes = choice.Needs(weights=weights, kv="int8", head_width=None, delta_width=None), Notes(False)
    kernels = choice.self_check(Faulty(KERNELS.tuning), needs, notes)
    assert [kernels.handles(weight) for weight in weights] == [False, False, True]
    assert "relative error 0.1" in notes.lines[0] and "(ptxas exited)" in notes.lines[1]


def test_an_old_card_is_told_that_it_runs_on_xla():
    card = types.SimpleNamespace(platform="gpu", device_kind="Tesla P4", compute_capability="6.1")
    needs, notes = choice.Needs(weights=[], kv="int8", head_width=None, delta_width=None), Notes(False)
    assert choice.choose("auto", card, None, needs, notes).name == "xla"
    assert "Tesla P4 runs on XLA" in notes.lines[0]
    assert choice.supports_pallas(types.SimpleNamespace(compute_capability="12.0"))
    with pytest.raises(StrataError, match="runs on the CPU"):
        choice.choose("native", card, None, needs, notes)
