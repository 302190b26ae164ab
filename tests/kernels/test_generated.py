"""The product's kernels as the back end's C++, run on the CPU against the reference."""

import functools

import jax
import numpy as np
import pytest

from bench.gpu_check import every_spec
from bench.gpu_programs import grids
from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels import checks, choice
from strata_jax.kernels.cases import dequantize
from strata_jax.kernels.checks import exact_rows, first_rows, normal, random_weights
from strata_jax.kernels.reference.attention import CachedRows, KVCache
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.rows import PAGE, Rows, Run
from strata_jax.kernels.specs import AttentionSpec, GateSpec, RouterSpec
from tests.support import generated
from tests.support.generated import EXACT, F16_STEP, NEW, OLD, label

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.fixture(autouse=True)
def nothing_ran():
    generated.ran.clear()


@pytest.mark.newest
@pytest.mark.parametrize(("name", "kernels"), [("IQ3_XXS", NEW), ("Q4_K", OLD), ("BF16", NEW)], ids=label)
def test_dense_products_and_experts(name, kernels):
    generated.check_products(name, kernels)


@pytest.mark.parametrize("name", FORMATS)
def test_every_type_is_decoded(name):
    rng, format = np.random.default_rng(0), FORMATS[name]
    weight = random_weights(rng, format, 43, 3 * max(format.block_size, 32))
    x = exact_rows(rng, 1, weight.shape[1])
    want = [x @ np.asarray(dequantize(weight)).T]
    case = checks.Case(lambda kernels, *args: kernels.dense(*args), (x, [weight], first_rows(1, 1)), 1, want)
    rounding = [] if format.is_float else ["round_rows"]
    assert case.error(OLD) < EXACT and generated.ran == [*rounding, f"matvec_{name.lower()}"]


SMALL = every_spec(64, 32)
ODD = [AttentionSpec(width=32, latent=96), GateSpec(width=16)]  # a head is padded; two heads share a run


@pytest.mark.newest
@pytest.mark.parametrize(
    ("spec", "kernels"), [*((spec, OLD) for spec in SMALL + ODD), (SMALL[0], NEW)], ids=label
)
def test_each_start_up_check(spec, kernels):
    generated.check_start_up(spec, kernels)


@pytest.mark.parametrize("window", [0, 21])
def test_a_row_attends_with_the_same_bits_wherever_its_chunk_began(window):
    rng, spec = np.random.default_rng(0), AttentionSpec(width=32, sliding_window=window)
    cache = KVCache(*(CachedRows(normal(rng, 2, 1, PAGE, 32), None) for _ in "kv"))
    q = normal(rng, 120, 3, 32)

    def from_position(start):
        rows = Rows.of([Run(start, 80 - start, 0)], 40, prefill=True, pages=np.array([[1, 0]]))
        args = q[start : start + 40], cache, rows
        return checks.Case(lambda kernels, *args: kernels.attend(spec, *args), args, 80 - start).run(NEW)

    np.testing.assert_array_equal(from_position(41)[18:], from_position(59))
    assert generated.ran == 2 * ["attend_together"]


@pytest.mark.parametrize("kernels", [NEW, OLD], ids=label)
def test_a_chunks_experts_give_the_same_bits_in_a_stack_of_any_size(kernels):
    """So `expert_shards` changes none."""
    rng, format = np.random.default_rng(0), FORMATS["Q8_0"]
    gate = random_weights(rng, format, 160, 32, 2048)
    stack = GLU(gate, gate, random_weights(rng, format, 160, 2048, 32))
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
