"""The product's kernels as the back end's C++, run on the CPU against the reference."""

import functools

import jax
import numpy as np
import pytest

from bench.gpu_check import VARIANTS, every_spec
from bench.gpu_programs import grids
from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels import checks, choice
from strata_jax.kernels.cases import attention_cases, dequantize, linear_cases
from strata_jax.kernels.checks import exact_rows, first_rows, normal, random_weights
from strata_jax.kernels.interface import Needs
from strata_jax.kernels.reference.attention import CachedRows, KVCache
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.rows import PAGE, Rows, Run
from strata_jax.kernels.specs import AttentionSpec, GateSpec, RouterSpec
from tests.support import generated
from tests.support.common import EXHAUSTIVE
from tests.support.rare_specs import BALANCED

pytestmark = pytest.mark.usefixtures("unoptimized")

NEW, OLD = (generated.kernels(tensor_cores=each) for each in (True, False))
EXACT, F16_STEP, INT8_STEP = 5e-6, 2.0**-10, 1 / 127
# What the kernels of each start-up check are called.
LAUNCHED = {
    "attention": {"attend", "merge_spans", "store_rows"},
    "rotation": {"norm_and_rotate"},
    "delta net": {"delta_record", "delta_steps", "delta_chunk"},
    "gating": {"gate_and_round"},
    "routing": {"route"},
    "stream mixing": {"gated_mean_bf16"},
    "product by head": {"matvec_q8_0"},
    "activation": {"glu_f16_f16"},
    "sampling": {"survey_logits", "find_floor", "score_tokens", "choose_tokens"},
}
ON_TENSOR_CORES = {"attention": 4 * F16_STEP, "product by head": F16_STEP, "activation": 2 * F16_STEP}


def param(*values, marks=pytest.mark.newest):
    ids = (each.name if each in (NEW, OLD) else str(each) for each in values)
    return pytest.param(*values, marks=marks, id="-".join(ids))


@pytest.fixture(autouse=True)
def nothing_ran():
    generated.ran.clear()


def products(name, kernels):
    if (name, kernels) in [("IQ3_XXS", NEW), ("Q4_K", OLD), ("BF16", NEW)]:
        return param(name, kernels)
    return param(name, kernels, marks=EXHAUSTIVE)


@pytest.mark.parametrize(("name", "kernels"), [products(name, k) for name in FORMATS for k in (NEW, OLD)])
def test_dense_products_and_experts(name, kernels):
    window, chunk = linear_cases(FORMATS[name], 1280, [44], kernels.rounds_to_int8)
    assert window.error(kernels) < EXACT
    assert {f"matvec_{name}".lower(), f"glu_{name}_{name}".lower()} <= set(generated.ran)
    on_tensor_cores = kernels is NEW and name != "F32"
    assert chunk.error(kernels) < (F16_STEP if on_tensor_cores else EXACT)
    assert (f"matmul_{name.lower()}" in generated.ran) == on_tensor_cores


@pytest.mark.parametrize("name", FORMATS)
def test_every_type_is_decoded(name):
    rng, format = np.random.default_rng(0), FORMATS[name]
    weight = random_weights(rng, format, 43, 3 * max(format.block_size, 32))
    x = exact_rows(rng, 1, weight.shape[1])
    want = [x @ np.asarray(dequantize(weight)).T]
    case = checks.Case(lambda kernels, *args: kernels.dense(*args), (x, [weight], first_rows(1, 1)), 1, want)
    assert case.error(OLD) < EXACT and generated.ran[-1] == f"matvec_{name.lower()}"


SMALL = every_spec(64, 32)
ODD = [AttentionSpec(width=32, latent=96), GateSpec(width=16)]  # a head is padded; two heads share a run
REAL = [*every_spec(256, 128), *VARIANTS, *BALANCED, AttentionSpec(width=80)]


@pytest.mark.parametrize(
    ("spec", "kernels"),
    [
        *(param(spec, OLD) for spec in SMALL + ODD),
        param(SMALL[0], NEW),
        *(param(spec, kernels, marks=EXHAUSTIVE) for spec in REAL + ODD for kernels in (NEW, OLD)),
    ],
)
def test_each_start_up_check(spec, kernels):
    ((name, suite),) = choice.suites_for(kernels, Needs(weights=[], kv="int8", specs=[spec])).items()
    tolerance = (
        INT8_STEP if name == "gating" else ON_TENSOR_CORES.get(name, EXACT) if kernels is NEW else EXACT
    )
    assert checks.worst_error(kernels, suite()) < tolerance
    assert LAUNCHED[name] <= set(generated.ran)
    assert ("attend_together" in generated.ran) == (name == "attention" and kernels is NEW)
    if name == "attention" and not (spec.window or spec.latent):
        assert {"score_blocks", "choose_blocks"} <= set(generated.ran)


@pytest.mark.parametrize("kv", [param(kv, marks=EXHAUSTIVE) for kv in ("f16", "f32")])
def test_attention_over_floats(kv):
    cases = list(attention_cases(AttentionSpec(width=48), kv))
    assert (
        checks.worst_error(OLD, cases) < EXACT
        and checks.worst_error(NEW, cases) < ON_TENSOR_CORES["attention"]
    )


@pytest.mark.parametrize("window", [0, 21])
def test_a_row_attends_with_the_same_bits_wherever_its_chunk_began(window):
    rng, spec = np.random.default_rng(0), AttentionSpec(width=32, window=window)
    cache = KVCache(*(CachedRows(normal(rng, 2, 1, PAGE, 32), None) for _ in "kv"))
    q = normal(rng, 120, 3, 32)

    def from_position(start):
        rows = Rows.of([Run(start, 80 - start, 0)], 40, prefill=True, pages=np.array([[1, 0]]))
        args = q[start : start + 40], cache, rows
        return checks.Case(lambda kernels, *args: kernels.attend(spec, *args), args, 80 - start).run(NEW)

    np.testing.assert_array_equal(from_position(41)[18:], from_position(59))
    assert generated.ran == 2 * ["attend_together"]


@pytest.mark.parametrize("kernels", [param(NEW), param(OLD)])
def test_a_chunks_experts_give_the_same_bits_in_a_stack_of_any_size(kernels):
    """So `expert_shards` changes none."""
    rng, format = np.random.default_rng(0), FORMATS["Q8_0"]
    gate = random_weights(rng, format, 160, 64, 2048)
    stack = GLU(gate, gate, random_weights(rng, format, 160, 256, 64))
    x, ids, rows = normal(rng, 40, 2048), np.tile(np.int32([0, 1]), (40, 2)), first_rows(1, 40)

    def among(count):
        args = x, np.where(rows.live[:, None], ids, -1), stack.take(slice(count)), rows
        return checks.Case(lambda kernels, *args: kernels.experts(*args), args, 1).run(kernels)

    np.testing.assert_array_equal(among(2), among(160))


def test_a_short_matrix_is_multiplied_in_parts():
    rng = np.random.default_rng(0)
    args = normal(rng, 16, 13 * 128), [random_weights(rng, FORMATS["BF16"], 4, 13 * 128)], first_rows(9, 16)
    case = checks.Case(lambda kernels, *args: kernels.dense(*args), args, 9)
    assert case.error(NEW) < F16_STEP
    interpreted = functools.partial(case.function, choice.pallas_kernels(None))
    assert list(grids(jax.make_jaxpr(interpreted)(*case.operands(NEW)))) == [("matmul_bf16", 3)]


def test_a_nan_is_not_hidden_by_a_maximum():
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 1, 96), random_weights(rng, FORMATS["Q8_0"], 43, 96)
    x[0, 40] = np.nan
    run = functools.partial(checks.Case, live=1)
    product = run(lambda kernels, *args: kernels.dense(*args), (x, [weight], first_rows(1, 1)))
    routing = run(
        lambda kernels, *args: kernels.route(RouterSpec(used=2, scale=1.0), *args), (x, first_rows(1, 1))
    )
    assert np.isnan(product.run(OLD)).all() and np.isnan(routing.run(OLD).weights).all()
    assert generated.ran == ["round_rows", "matvec_q8_0", "route"]
