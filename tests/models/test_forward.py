import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.quant.formats import FORMATS
from strata_jax import QuantizedArray, Steer, StrataError, forward
from strata_jax.autodiff.forward import whole
from strata_jax.autodiff.kernels import Differentiable, Fetched, FlatBlocks
from strata_jax.kernels.gpu.operands import Planes
from strata_jax.kernels.reference import attention
from strata_jax.kernels.reference.attention import CachedRows, KVCache
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.specs import AttentionSpec
from tests.support import gradients, tiny
from tests.support.common import DATA

WANT = np.load(DATA / "logits.npz")
EXPERTS = "layers.0.ffn.experts.up"

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.mark.parametrize("name", ["granitemoe", "qwen4exp", "deepseek2"])
def test_forward_matches_llama_cpp(load, name):
    np.testing.assert_allclose(forward(load(name).params, tiny.PROMPT), WANT[name], atol=5e-4)


@pytest.mark.newest
def test_gradients_on_stages_with_host_experts(load):
    gradients.check_engine(load("granitemoe", devices=2, expert_cache=5))


def test_a_program_that_closes_over_params_holds_no_copy_of_a_matrix(load):
    params = load("granitemoe", expert_cache=5).params
    traced = jax.jit(lambda ids: forward(params, ids)).trace(tiny.PROMPT)
    held = [leaf.shape for leaf in traced.jaxpr.consts]
    assert held and not {
        value.data.shape for value in params.values() if isinstance(value, QuantizedArray)
    } & set(held)
    np.testing.assert_allclose(traced.lower().compile()(tiny.PROMPT), WANT["granitemoe"], atol=5e-4)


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
    before |= {x.ctypes.data // 64 * 64 for x in jax.tree.leaves(params) if isinstance(x, np.ndarray)}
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
        kernels, (rows, _) = Differentiable(), whole(len(x))
        products = *kernels.dense(x, [matrix], rows), kernels.experts(x, ids, stack, rows)
        return sum((product**2).sum() for product in products)

    weights = blocks(32768, 1024), GLU(*[blocks(32, 1024, 1024)] * 3)
    program = jax.jit(jax.grad(loss)).lower(jnp.zeros((8, 1024)), *weights).compile()
    whole_matrix = 32768 * 1024 * 4  # bytes, as floats
    assert program.memory_analysis().temp_size_in_bytes < whole_matrix / 2


@pytest.mark.parametrize("name", ["Q6_K", "F16"])
def test_every_form_of_a_matrix_gives_its_floats(name):
    weights, rows = tiny.random_blocks(name, rows=41)[1:], jnp.array([37, 1])
    forms = [form.of(weights) for form in (QuantizedArray, FlatBlocks, Planes, Fetched)]
    for got in jax.jit(lambda forms: [form.take(rows).transposed() for form in forms])(forms):
        np.testing.assert_array_equal(got, np.asarray(weights)[rows].T)


def test_flat_blocks_share_the_memory_of_a_stack_that_is_neither_aligned_nor_whole():
    whole = tiny.random_blocks("Q8_0", rows=24, width=64)
    stack = whole.replace(data=whole.data.reshape(3, 8, -1))[:, 1:5]
    shared = jax.device_put(FlatBlocks.of(stack))
    assert shared.offset and shared.flat.unsafe_buffer_pointer() + 2 * shared.offset == stack.data.ctypes.data
    np.testing.assert_array_equal(shared.take(jnp.arange(3)).data, stack.data)


def test_long_attention_in_batches_equals_the_reference():
    length, spec = 300, AttentionSpec(width=4, sliding_window=70, sinks=True)
    rng, (rows, capacity) = np.random.default_rng(2), whole(length)
    q, k, v = (jnp.asarray(rng.normal(size=(length, heads, 4)), jnp.float32) for heads in (4, 2, 2))
    sinks, empty = jnp.arange(4.0), CachedRows.zeros((capacity.pages, 2, capacity.page, 4), "f32")

    @jax.jit
    def both(q, k, v):
        cache, ours = KVCache(empty.write(k, rows), empty.write(v, rows)), Differentiable()
        got = ours.attend(spec, q, ours.write_kv(spec, cache, k, v, rows), rows, None, sinks)
        return got, attention.attend(spec, q, cache, rows, None, sinks)

    np.testing.assert_allclose(*both(q, k, v), atol=1e-5)


def test_params_outlive_swaps_and_the_engine(load):
    engine = load("granitemoe", devices=2, expert_cache=5, adapt="sync")
    params = engine.params
    assert engine.generate(tiny.PROMPT, max_tokens=40, ignore_eos=True).counters.expert_swaps
    engine.close()
    gc.collect()
    np.testing.assert_allclose(forward(params, tiny.PROMPT), WANT["granitemoe"], atol=5e-4)
    with pytest.raises(StrataError, match="closed"):
        engine.head(np.zeros(3))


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
