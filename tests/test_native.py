import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.formats import FORMATS
from strata_jax import StrataError
from strata_jax.cpu import library
from strata_jax.ops import checks
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.kv_cache import CachedRows, KVCache
from strata_jax.ops.native import NativeKernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows, Run
from strata_jax.ops.rowwise import Rotation
from tests import tiny
from tests.conftest import DATA

XLA_ONLY = {"F8_E4M3", "IQ1_S", "IQ1_M", "MXFP4", "NVFP4"}
NATIVE = [name for name in FORMATS if name not in XLA_ONLY]
SETS = [NativeKernels(name, 2, 2) for name in library.available()]
dense = jax.jit(lambda kernels, x, w, rows: kernels.dense(x, [w], rows)[0], static_argnums=0)


def rows_of(count, width=8):
    return Rows.of([Run(0, count, 0)], width, prefill=width > 8)


def every_weight(kernels, weights):
    """A product with the identity gives back each weight, and int8 holds its ones and zeros exactly."""
    width = weights.shape[1]
    return np.asarray(dense(kernels, np.eye(width, dtype=np.float32), weights, rows_of(width, width))).T


def test_the_kernels_were_built():
    assert SETS, library.NOT_BUILT
    assert {name for name, format in FORMATS.items() if not library.supports(format)} == XLA_ONLY


@pytest.mark.parametrize("name", NATIVE)
def test_every_weight_matches_ggml_and_the_reference(name):
    many = tiny.random_blocks(name, 1024, 512)  # 65,536 draws from at most 1,024 codebook entries
    cases = [
        (tiny.random_blocks(name), np.load(DATA / "blocks.npz")[name]),
        (many, jax.jit(QuantizedArray.dequantize)(many)),
    ]
    for kernels in SETS:
        before = library.calls()["dense"]
        for weights, want in cases:
            assert checks.relative_error(every_weight(kernels, weights), np.asarray(want)) < 1e-6, kernels
        assert library.calls()["dense"] == before + 2


@pytest.mark.parametrize("name", NATIVE)
def test_rows_do_not_depend_on_their_neighbours_or_on_threads(name):
    format, rng = FORMATS[name], np.random.default_rng(0)
    for width in [w for w in (160, 320, 640, 768) if w % format.block_size == 0]:
        weights = checks.random_weights(rng, format, 150, width)
        groups = rng.integers(-127, 128, (8, width // 16, 16))
        groups[..., 3] = 127  # so that int8 holds the inputs exactly
        x = (groups * 2.0 ** rng.integers(-3, 3, (8, width // 16, 1))).reshape(8, width).astype(np.float32)
        want = x.astype(np.float64) @ every_weight(SETS[0], weights).T
        for kernels in SETS:
            together = np.asarray(dense(kernels, x, weights, rows_of(8)))
            assert checks.relative_error(together, want) < 5e-6
            alone = NativeKernels(kernels.instruction_set, 1, 1)
            for count in range(1, 8):
                part = dense(alone, np.roll(x, count, axis=0), weights, rows_of(count))
                np.testing.assert_array_equal(np.asarray(part)[:count], together[-count:])


@pytest.mark.parametrize(("name", "tolerance"), [("F16", 5e-6), ("IQ3_XXS", 2e-2), ("Q5_1", 2e-2)])
def test_experts(name, tolerance):
    """Block types round their inputs to int8 twice, by up to 0.4% of a group's largest each time."""
    before = library.calls()["experts"]
    for kernels in SETS:
        assert checks.worst_error(kernels, checks.linear_cases(FORMATS[name])) < tolerance
    assert library.calls()["experts"] == before + 2 * len(SETS)


@pytest.mark.parametrize(("kv", "width"), [("int8", 64), ("int8", 48), ("f16", 32), ("f32", 16)])
def test_attention(unoptimized, kv, width):
    before = library.calls()
    for case in checks.attention_cases(kv, width=width):
        want = case.run(Kernels())
        assert max(checks.relative_error(case.run(kernels), want) for kernels in SETS) < 5e-6
    assert library.calls()["attend"] == before["attend"] + 4 * len(SETS)
    assert library.calls()["select"] == before["select"] + 2 * len(SETS)


@pytest.mark.parametrize("size", [16, 80])
def test_delta_rule(size):
    before = library.calls()["delta"]
    for case in checks.delta_cases(size=size):
        want = case.run(Kernels())
        assert max(checks.relative_error(case.run(kernels), want) for kernels in SETS) < 5e-6
    assert library.calls()["delta"] == before + 2 * len(SETS)


def test_rowwise_steps():
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((8, 3, 40), np.float32), rng.standard_normal((3, 40), np.float32)

    def steps(kernels, x, weight, rows):
        turns = [
            kernels.rotate(x, rows.position, Rotation((1.0, 0.1, 0.01), pairs), rows, 0.5)
            for pairs in (False, True)
        ]
        norms = [kernels.norm(x, w, 1e-5, rows) for w in (weight, weight[0])]
        stored = (
            kernels.store(CachedRows.zeros((1, 3, 16, 40), "int8"), x, rows)
            .read(0, rows.position)
            .swapaxes(0, 1)
        )
        return (
            turns,
            norms,
            stored,
            kernels.route(jnp.round(x[:, 0]), 5, 2.0, rows),
            kernels.weighted_sum(x, x[..., 0], rows),
        )

    before = library.calls()["rowwise"]
    assert checks.Case(steps, (x, weight, Rows.of([Run(7, 6, 7)])), 6).error(SETS[-1]) < 1e-6
    assert library.calls()["rowwise"] == before + 7


@pytest.mark.parametrize("kernels", [Kernels(), *SETS[-1:]], ids=lambda kernels: kernels.name)
@pytest.mark.parametrize("kv", ["int8", "f16"])
def test_extreme_rows_stay_finite_in_the_cache(kernels, kv):
    x, rows = np.ones((8, 1, 32), np.float32), rows_of(3)
    x[:3] *= np.float32([0, 1e-9, 1e7])[:, None, None]
    cached = kernels.store(CachedRows.zeros((1, 1, 8, 32), kv), x, rows)
    out = np.asarray(kernels.attend(np.ones_like(x), KVCache(cached, cached), rows, None))[:3, 0, 0]
    np.testing.assert_allclose(out, [0, 5e-10, 1e7] if kv == "int8" else [0, 0, 65504], rtol=1e-5)


def test_a_nan_input_reaches_the_output():
    x = np.ones((8, 512), np.float32)
    x[0, 77] = np.nan
    for kernels in SETS:
        out = np.asarray(dense(kernels, x, tiny.random_blocks("Q4_0"), rows_of(2)))
        assert np.isnan(out[0]).all() and np.isfinite(out[1]).all()


def test_an_idle_pool_sleeps():
    dense(
        SETS[-1], np.ones((8, 512), np.float32), tiny.random_blocks("Q8_0", 4096), rows_of(8)
    ).block_until_ready()
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.1  # a spinning helper would use all of the half second


def test_the_instruction_set_can_be_capped(monkeypatch):
    monkeypatch.setenv("STRATA_JAX_ISA", "Portable")
    assert library.available() == ["portable"]
    monkeypatch.setenv("STRATA_JAX_ISA", "avx3")
    with pytest.raises(StrataError, match="avx2"):
        library.available()


def test_without_the_kernels_a_run_says_how_to_get_them(load, monkeypatch, capsys):
    monkeypatch.setattr(library, "_path", lambda name: None)
    assert load("llama").generate([1, 2], max_tokens=1).effective.kernels == "xla"
    assert "C++20 compiler" in capsys.readouterr().err
    with pytest.raises(StrataError, match="strict"):
        load("llama", kernels="native", strict=True)
    with pytest.raises(StrataError, match="not every expert is resident"):
        load("granitemoe", expert_cache=3)


def test_a_type_without_a_kernel_runs_on_xla_with_a_notice(load, unoptimized, tmp_path):
    odd = checks.random_weights(np.random.default_rng(0), FORMATS["MXFP4"], 32, 64)
    path = tiny.build(tmp_path / "odd.gguf", "llama", arrays={"blk.0.attn_k.weight": odd})
    engine = load(path, kv="f32")
    assert "MXFP4" in engine.effective.notes[0]
    want = load(path, kv="f32", kernels="xla").logits(tiny.PROMPT)
    np.testing.assert_allclose(engine.logits(tiny.PROMPT), want, atol=5e-4)
