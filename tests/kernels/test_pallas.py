"""The Pallas kernels in the interpreter. `test_generated.py` runs them as C++, and `test_emulated.py` as PTX."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels import selection
from pallas_kernels.arithmetic import ROUNDER
from pallas_kernels.quant import layouts
from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels import checks, choice
from strata_jax.kernels.cases import (
    activation_cases,
    attention_cases,
    balanced_routing_cases,
    by_head_cases,
    delta_cases,
    delta_window_cases,
    dequantize,
    expert_cases,
    gating_cases,
    kv_write_cases,
    linear_cases,
    rotation_cases,
    routing_cases,
    stream_cases,
)
from strata_jax.kernels.checks import exact_rows, normal, random_weights
from strata_jax.kernels.gpu.operands import Planes
from strata_jax.kernels.reference.attention import CachedRows, KVCache
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.rows import PAGE, Rows, Run
from strata_jax.kernels.specs import AttentionSpec, DeltaSpec, IndexerSpec
from tests.support import tiny
from tests.support.launches import launches
from tests.support.rare_specs import ATTENTIONS, BALANCED, CLAMPED

pytestmark = pytest.mark.usefixtures("unoptimized")

KERNELS, PTX = (choice.pallas_kernels(None, ptx=ptx) for ptx in (False, True))
F16_STEP = 2.0**-10


def kinds(case, kernels=KERNELS):
    return {name.split("_")[0] for name in launches(case, kernels)}


def window(count, width=8):
    return Rows.of([Run(0, count, 0)], width)


def dense(kernels, x, weights, rows):
    return kernels.dense(x, weights, rows)


@pytest.mark.parametrize("name", ["Q5_K", "IQ2_XS", "IQ4_NL", "F16"])
def test_each_kind_of_type_is_decoded_from_its_planes(name):
    """The rows do not fill a panel, and the blocks neither their loose words nor the last step."""
    rng, format = np.random.default_rng(0), FORMATS[name]
    weight = random_weights(rng, format, 43, 3 * max(format.block_size, 32))
    x, floats = exact_rows(rng, 1, weight.shape[1]), np.asarray(dequantize(weight))
    case = checks.Case(dense, (x, [weight], window(1, 1)), 1, [x @ floats.T])
    rounding = [] if format.is_float else ["round_rows"]
    assert launches(case, KERNELS) == [*rounding, f"matvec_{name.lower()}"]
    assert case.error(KERNELS) < 5e-6


@pytest.mark.parametrize("name", FORMATS)
def test_planes_give_back_the_words_of_the_file(name):
    weight = tiny.random_blocks(name, 43, 3 * max(FORMATS[name].block_size, 32))
    planes = Planes.of(weight)
    assert planes.shape == weight.shape and planes.words.shape == layouts.planes_shape(
        weight.format, *weight.shape
    )
    np.testing.assert_array_equal(jax.jit(lambda planes: planes.as_blocks().data)(planes), weight.data)


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if not format.is_float])
def test_every_scale_times_the_bias_is_exact(name):
    """`scaled_dot` relies on it, on a card."""
    format = FORMATS[name]
    items, runs = tiny.random_blocks(name, 1, 1 << 14).data[0], np.arange(512)[:, None]
    group = layouts.gguf_group(format, items.take, layouts.Codebook(None, None), runs, np.arange(2))
    scales = np.asarray(group.scale)
    assert len(np.unique(scales)) > 2
    np.testing.assert_array_equal(np.float32(ROUNDER) * scales, ROUNDER * scales.astype(np.float64))


def test_planes_take_the_bytes_of_the_file():
    for name in FORMATS:
        weight = tiny.random_blocks(name, 32, 2560)
        assert Planes.of(weight).words.nbytes == weight.nbytes, name


@pytest.mark.parametrize("name", ["Q2_K", "F32"])
def test_windows_and_chunks(name):
    window, chunk = linear_cases(FORMATS[name], heights=[44])
    for case, on_tensor_cores in [(window, False), (chunk, name != "F32")]:
        assert kinds(case) - {"round"} == ({"matmul"} if on_tensor_cores else {"matvec"})
        assert case.error(KERNELS) < (F16_STEP if on_tensor_cores else 5e-6)
    for case in expert_cases(FORMATS[name]):  # XLA runs their products and sums, so the last bits are its own
        assert ("expert" in kinds(case)) == (name != "F32" and bool(case.fetched))
        assert case._replace(is_exact=False).error(KERNELS) < 5e-6


def test_a_row_is_bit_equal_with_any_count_of_live_rows():
    """Through matrices that share a launch, a network whose gate and up differ in kind, and experts."""
    rng = np.random.default_rng(0)

    def weights(name, *shape):
        return random_weights(rng, FORMATS[name], *shape)

    network = GLU(weights("BF16", 32, 64), weights("Q4_1", 32, 64), weights("Q8_0", 64, 32))
    stack = GLU(weights("Q8_0", 3, 32, 64), weights("Q8_0", 3, 32, 64), weights("F16", 3, 64, 32))
    x, ids = normal(rng, 8, 64), rng.integers(-1, 3, (8, 2), np.int32)

    def three_ways(kernels, x, ids, network, stack, rows):
        return (
            kernels.dense(x, [network.gate, network.up], rows),
            kernels.glu(x, network, rows),
            kernels.experts(x, ids, stack, rows),
        )

    def case(first, count):
        own = np.where(np.arange(8)[:, None] < count, np.roll(x, -first, axis=0), np.float32("nan"))
        own_ids = np.roll(ids, -first, axis=0)
        return checks.Case(three_ways, (own, own_ids, network, stack, window(count)), count)

    assert kinds(case(0, 8)) == {"round", "dispatch", "matvec", "glu"} and case(0, 8).error(KERNELS) < 2e-2
    together = jax.tree.leaves(case(0, 8).run(KERNELS))
    for count in range(1, 8):
        for got, want in zip(jax.tree.leaves(case(8 - count, count).run(KERNELS)), together, strict=True):
            np.testing.assert_array_equal(got, want[8 - count :])


def test_a_row_past_the_page_table_is_dropped():
    cache, x = KVCache(*[CachedRows.zeros((2, 1, 4, 32), "int8")] * 2), np.ones((8, 1, 32), np.float32)
    x[1] = 5
    rows = Rows.of([Run(3, 2, 3)], pages=np.int32([[1]]))
    spec = AttentionSpec(width=32)
    case = checks.Case(lambda kernels, *args: kernels.write_kv(spec, *args), (cache, x, x, rows), 2)
    assert launches(case, KERNELS) == ["store_rows"] and case.error(KERNELS) == 0
    assert np.count_nonzero(case.run(KERNELS).keys.scales) == 1


@pytest.mark.parametrize("name", ["BF16", "Q8_0"])
def test_a_router_takes_its_input_unrounded(name):
    rng = np.random.default_rng(0)
    x, router = normal(rng, 12, 64), random_weights(rng, FORMATS[name], 8, 64)
    args = x, [router], Rows.of([Run(0, 11, 0)], 12, prefill=True)
    case = checks.Case(lambda kernels, *args: kernels.score(*args), args, 11)
    assert kinds(case) == {"matvec"} and case.error(KERNELS) < 5e-6


def test_f16_operands_do_not_overflow():
    rng = np.random.default_rng(0)
    x, weight = 1e6 * normal(rng, 16, 64), random_weights(rng, FORMATS["F16"], 8, 64)
    case = checks.Case(dense, (x, [weight], Rows.of([Run(0, 16, 0)], 16, prefill=True)), 16)
    assert kinds(case) == {"matmul"} and case.error(KERNELS) < F16_STEP


@pytest.mark.parametrize(("kv", "kernels"), [("int8", KERNELS), ("f16", PTX)], ids=["int8", "f16-ptx"])
def test_attention(kv, kernels):
    cases = list(attention_cases(AttentionSpec(width=64), kv, heads=10))
    window, chunks = (
        ["attend", "merge_spans"],
        [["attend_together"] if kernels is KERNELS else [], ["attend"]],
    )
    want = [["score_blocks", "choose_blocks", *own] for own in (window, window, *chunks)]
    assert [launches(case, kernels) for case in cases] == want
    assert checks.worst_error(kernels, cases) < 5e-6


@pytest.mark.parametrize(
    ("spec", "kernels"), list(zip(ATTENTIONS, [KERNELS, PTX], strict=True)), ids=["sliding", "latent-ptx"]
)
def test_attention_variants(spec, kernels):
    window, chunk = attention_cases(spec, "int8")
    assert "attend_together" in launches(chunk, KERNELS) and chunk.error(KERNELS) < 5e-6
    assert {"attend", "merge_spans"} <= set(launches(window, kernels)) and window.error(kernels) < 5e-6


def test_each_head_meets_its_own_matrix():
    window, chunk = by_head_cases()
    assert kinds(window) == {"round", "matvec"} and window.error(KERNELS) < 5e-6
    assert kinds(chunk) == {"matmul"} and chunk.error(KERNELS) < F16_STEP


def test_scales_biases_and_limits():
    window, chunk = activation_cases(CLAMPED)
    assert kinds(window) == {"dispatch", "glu", "matvec"} and window.error(KERNELS) < 5e-6
    assert kinds(chunk) == {"matmul", "glu", "matvec"} and chunk.error(KERNELS) < 2 * F16_STEP


def test_attention_with_more_spans_than_programs_is_the_same_in_any_pages():
    rng, heads = np.random.default_rng(0), 8
    pools, q = normal(rng, 2, 48, heads, PAGE, 16), normal(rng, 2, heads, 16) / 2

    def attend(kernels, *args):
        return kernels.attend(AttentionSpec(width=16), *args)

    def case(table):
        cache = KVCache(*(CachedRows(pool[np.argsort(table)], None) for pool in pools))
        rows = Rows.of([Run(1499, 1, 0, 0), Run(6, 1, 0, 1)], 2, pages=table.reshape(2, 24))
        return checks.Case(attend, (q, cache, rows, None), 2)

    scrambled = case(rng.permutation(48))
    assert "attend" in launches(scrambled, KERNELS) and scrambled.error(KERNELS) < 5e-6
    np.testing.assert_array_equal(scrambled.run(KERNELS), case(np.arange(48)).run(KERNELS))


def test_a_chunks_blocks_are_chosen_in_pieces(monkeypatch):
    monkeypatch.setattr(selection, "SCORED_ROWS", 16)
    rng = np.random.default_rng(0)
    q, keys = normal(rng, 36, 2, 16), normal(rng, 3, 16, 16)
    rows = Rows.of([Run(100, 34, 0, 0)], 36, prefill=True, pages=np.array([[2, 0, 1]]))
    spec = IndexerSpec(width=16, block=4, budget=26)
    case = checks.Case(lambda kernels, *args: kernels.select_blocks(spec, *args), (q, keys, rows), 34)
    assert launches(case, KERNELS) == 3 * ["score_blocks", "choose_blocks"] and case.error(KERNELS) == 0


def test_blocks_are_chosen_as_the_reference_chooses_them():
    """Across several steps of the kernel, with ties at the cut, and with too few blocks to drop any."""
    rng = np.random.default_rng(0)
    q, keys = normal(rng, 4, 2, 16), normal(rng, 150, 16, 16)
    pages = rng.permutation(150).reshape(2, 75)
    q[0], keys[pages[0]] = np.round(q[0]), np.round(keys[pages[0]])
    rows = Rows.of([Run(4700, 1, 0, 0), Run(4000, 1, 0, 1), Run(45, 1, 0, 1)], 4, pages=pages)
    spec = IndexerSpec(width=16, block=4, budget=100)
    case = checks.Case(lambda kernels, *args: kernels.select_blocks(spec, *args), (q, keys, rows), 3)
    assert launches(case, KERNELS) == ["score_blocks", "choose_blocks"] and case.error(KERNELS) == 0


@pytest.mark.newest
def test_delta_rule():
    steps, chunk = delta_cases(DeltaSpec(width=64, grouped=True))
    window = next(delta_window_cases(DeltaSpec(width=32)))
    names = [launches(case, KERNELS) for case in (steps, window, chunk)]
    assert names == [["delta_steps"], ["delta_record", "delta_steps"], ["delta_chunk"]]
    assert checks.worst_error(KERNELS, [steps, window, chunk]) < 5e-6


@pytest.mark.parametrize(
    ("cases", "kernel", "tolerance"),
    [
        (rotation_cases, "norm_and_rotate", 5e-6),
        (routing_cases, "route", 5e-6),
        (lambda: kv_write_cases(AttentionSpec(width=16, latent=64)), "store_rows", 5e-6),
        *((functools.partial(balanced_routing_cases, spec), "route", 5e-6) for spec in BALANCED),
        (stream_cases, "gated_mean_bf16", 5e-6),
        (gating_cases, "gate_and_round", 1 / 127),
    ],
)
def test_fused_steps(cases, kernel, tolerance):
    for case in cases():
        assert kernel in launches(case, KERNELS) and case.error(KERNELS) < tolerance


def test_a_nan_survives_the_rounding():
    x = np.ones((1, 96), np.float32)
    x[0, 40] = np.nan
    weight = random_weights(np.random.default_rng(0), FORMATS["Q8_0"], 43, 96)
    assert np.isnan(checks.Case(dense, (x, [weight], window(1, 1)), 1).run(KERNELS)).all()
