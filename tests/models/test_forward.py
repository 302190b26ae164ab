import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.quant.formats import FORMATS
from strata_jax import QuantizedArray, Steer, StrataError, forward
from strata_jax.autodiff import kernels, matrices
from strata_jax.autodiff.forward import whole
from strata_jax.autodiff.kernels import Differentiable
from strata_jax.autodiff.params import placed_params
from strata_jax.kernels.quantized import is_quantized
from strata_jax.kernels.reference import attention
from strata_jax.kernels.reference.attention import CachedRows, KVCache
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.specs import AttentionSpec
from tests.support import gradients, tiny
from tests.support.common import DATA, EXHAUSTIVE, runner_of, stages_of

WANT = np.load(DATA / "logits.npz")
EXPERTS = "layers.0.ffn.experts.up"

pytestmark = pytest.mark.usefixtures("unoptimized")


IN_CI = {"granitemoe": (), "qwen4exp": pytest.mark.slow, "deepseek2": pytest.mark.slow}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=IN_CI.get(name, EXHAUSTIVE)) for name in tiny.SHAPES]
)
def test_forward_matches_llama_cpp(load, name):
    np.testing.assert_allclose(forward(load(name).params, tiny.PROMPT), WANT[name], atol=5e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        pytest.param({"devices": 3, "expert_cache": 5}, marks=[pytest.mark.slow, pytest.mark.newest]),
        pytest.param({"devices": 4, "expert_shards": 2}, marks=EXHAUSTIVE),
        pytest.param({"devices": 2, "expert_shards": 2, "expert_cache": 4}, marks=EXHAUSTIVE),
        pytest.param({"devices": 3, "expert_shards": 3, "kernels": "xla"}, marks=EXHAUSTIVE),
        pytest.param({"devices": 3, "kernels": "pallas"}, marks=EXHAUSTIVE),
    ],
    ids=str,
)
def test_gradients_on_any_placement(load, keys):
    params = load("granitemoe", **keys).params
    np.testing.assert_allclose(forward(params, tiny.PROMPT), WANT["granitemoe"], atol=5e-4)
    assert isinstance(params["layers.1.ffn.experts.up"], matrices.HostArray) == ("expert_cache" in keys)
    norm = jax.device_put(np.asarray(params["layers.3.to_mixer.norm"]), jax.devices()[0])
    gradients.check(params.replace({"layers.3.to_mixer.norm": norm}), tiny.PROMPT, EXPERTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [{"expert_cache": 5}, pytest.param({"devices": 2, "expert_shards": 2}, marks=pytest.mark.exhaustive)],
    ids=str,
)
def test_jit_vmap_and_forward_mode(load, keys):
    params, batch = load("granitemoe", **keys).params, tiny.PROMPT.reshape(3, 20)

    def logprob(vector, params, ids):
        logits = forward(params, ids, lambda layer, hidden: hidden + vector * (layer == 1))
        return jax.nn.log_softmax(logits[-1])[7]

    vector = jnp.zeros(params["embedding"].shape[1])
    batched = jax.jit(jax.vmap(jax.grad(logprob), (None, None, 0)))
    together = batched(vector, params, batch)
    np.testing.assert_allclose(together[2], jax.grad(logprob)(vector, params, batch[2]), atol=1e-5)
    _, slope = jax.jvp(lambda vector: logprob(vector, params, batch[0]), (vector,), (vector + 1,))
    np.testing.assert_allclose(slope, together[0].sum(), atol=1e-4)
    assert np.isnan(batched(vector, params, batch + tiny.VOCABULARY)).all()
    assert jax.eval_shape(forward, params, [1, 2]).shape == (2, tiny.VOCABULARY)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["quantized", "gpt-oss", "gemma4", "deepseek2"])
def test_every_matrix_can_be_floats_and_moved(load, name):
    params = load(name, devices=2).params
    floats = jax.tree.map(lambda x: x.dequantize() if is_quantized(x) else x, params, is_leaf=is_quantized)
    want = forward(params, tiny.PROMPT)
    for moved in jax.device_put((params, floats), jax.devices()[3]):
        np.testing.assert_allclose(jax.jit(forward)(moved, tiny.PROMPT), want, atol=5e-4)
    grads = jax.grad(lambda floats: forward(floats, tiny.PROMPT)[-1, 0])(floats)
    assert all(np.isfinite(grad).all() for grad in grads.values())
    chosen_by_rank = {key for key in grads if "indexer" in key or key.endswith("balance")}
    assert {key for key, grad in grads.items() if not grad.any()} == chosen_by_rank


def test_a_hook_is_what_steer_and_head_do(load):
    engine, seen = load("granitemoe", kv="f32"), []
    vector = np.random.default_rng(1).normal(size=engine.params["embedding"].shape[1]).astype(np.float32)

    def hook(layer, hidden):
        seen.append(hidden + vector if layer == 1 else hidden)
        return seen[-1]

    logits = forward(engine.params, tiny.PROMPT.tolist(), hook)
    assert abs(logits - WANT["granitemoe"]).max() > 0.1
    np.testing.assert_allclose(logits, engine.logits(tiny.PROMPT, intervene=[Steer(1, vector)]), atol=5e-4)
    lens = engine.head(np.stack(seen)[:, -1])
    assert lens.shape == (len(seen), logits.shape[1])
    np.testing.assert_allclose(lens[-1], logits[-1], atol=1e-5)
    with pytest.raises(StrataError, match=r"shape ends in \(\d+,\), not \(3,\)"):
        engine.head(np.zeros(3))


def test_a_gradient_keeps_one_residual_for_each_layer_and_no_copy(load):
    params = load("granitemoe").params
    width = params["embedding"].shape[1]
    before = {array.unsafe_buffer_pointer() for array in jax.live_arrays() if len(array.devices()) == 1}
    _, pull_back = jax.vjp(lambda v: forward(params, tiny.PROMPT, lambda _, h: h + v), jnp.zeros(width))
    arrays = [x for x in jax.tree.leaves(pull_back) if isinstance(x, jax.Array) and x.size > len(tiny.PROMPT)]
    kept = [x for x in arrays if x.unsafe_buffer_pointer() not in before]
    assert [x.shape for x in kept] == [(len(tiny.PROMPT), width)] * tiny.SHAPES["granitemoe"].layers


def test_only_a_piece_of_a_matrix_exists_as_floats():
    def blocks(*shape):
        format = FORMATS["Q4_K"]
        words = format.row_bytes(shape[-1]) // format.word.itemsize
        return QuantizedArray(jax.ShapeDtypeStruct((*shape[:-1], words), format.word), format)

    def loss(x, matrix, stack):
        ids = jnp.arange(16).reshape(8, 2)
        return (kernels.dense(x, matrix) ** 2).sum() + (kernels.experts(x, ids, stack) ** 2).sum()

    weights = blocks(32768, 1024), GLU(*[blocks(32, 1024, 1024)] * 3)
    program = jax.jit(jax.grad(loss)).lower(jnp.zeros((8, 1024)), *weights).compile()
    whole_matrix = 32768 * 1024 * 4  # bytes, as floats
    assert program.memory_analysis().temp_size_in_bytes < whole_matrix / 2


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("Q6_K", "F16") else EXHAUSTIVE) for name in FORMATS]
)
def test_every_type_and_layout_gives_its_floats(name):
    weights, rows = tiny.random_blocks(name, rows=40), jnp.array([37, 1])
    want = np.asarray(weights.dequantize())
    taken = jax.jit(lambda weights: weights.take(rows).transposed())
    np.testing.assert_array_equal(taken(weights.in_place()), want[rows].T)
    np.testing.assert_array_equal(taken(weights.in_planes()), want[rows].T)


def test_long_attention_in_batches_equals_the_reference():
    length, spec = 300, AttentionSpec(width=4, window=70, sinks=True)
    rng, (rows, capacity) = np.random.default_rng(2), whole(length)
    q, k, v = (jnp.asarray(rng.normal(size=(length, heads, 4)), jnp.float32) for heads in (4, 2, 2))
    sinks, empty = jnp.arange(4.0), CachedRows.zeros((capacity.pages, 2, capacity.page, 4), "f32")

    @jax.jit
    def both(q, k, v):
        cache, ours = KVCache(empty.write(k, rows), empty.write(v, rows)), Differentiable()
        got = ours.attend(spec, q, ours.enter(spec, cache, k, v, rows), rows, None, sinks)
        return got, attention.attend(spec, q, cache, rows, None, sinks)

    np.testing.assert_allclose(*both(q, k, v), atol=1e-5)


@pytest.mark.slow
def test_params_outlive_swaps_and_the_engine(load):
    engine = load("granitemoe", devices=3, expert_cache=5, adapt="sync")
    params = engine.params
    assert engine.generate(tiny.PROMPT, max_tokens=40, ignore_eos=True).counters.expert_swaps
    engine.close()
    gc.collect()
    np.testing.assert_allclose(forward(params, tiny.PROMPT), WANT["granitemoe"], atol=5e-4)
    with pytest.raises(StrataError, match="closed"):
        engine.head(np.zeros(3))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_layers_of_other_hosts_are_read_from_the_file(load):
    engine = load("granitemoe", devices=3)
    params = placed_params(runner_of(engine).pipeline.model, stages_of(engine)[1:2])
    assert isinstance(params["head.output"], matrices.HostArray)
    np.testing.assert_allclose(forward(params, tiny.PROMPT), WANT["granitemoe"], atol=5e-4)
    gradients.check(params, tiny.PROMPT, EXPERTS)


@pytest.mark.slow
def test_the_hosts_settings_change_nothing(load):
    params = load("granitemoe").params

    def loss(scale):
        return forward(params, tiny.PROMPT.astype(np.int64), lambda _, hidden: hidden * scale)[-1, 0]

    want = jax.value_and_grad(loss)(np.float32(1))
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        np.testing.assert_allclose(jax.value_and_grad(loss)(np.float32(1)), want, rtol=1e-5)
        assert params["embedding"][:2].dequantize().dtype == np.float32


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([],), "is empty"),
        (("text",), "engine.render"),
        (([1.5],), "integers"),
        (([tiny.VOCABULARY],), str(tiny.VOCABULARY)),
        ((np.zeros((2, 2), int),), "use jax.vmap"),
        ((tiny.PROMPT, 3), "hook must be a function"),
        ((tiny.PROMPT, lambda layer, hidden: None), "for layer 0 it gave None"),
        ((tiny.PROMPT, lambda layer, hidden: hidden[0]), r"of shape \(60, \d+\)"),
    ],
)
def test_mistakes_are_named(load, arguments, cause):
    with pytest.raises(StrataError, match=cause):
        forward(load("granitemoe").params, *arguments)
