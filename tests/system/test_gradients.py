"""`forward` and its gradients on the placements and under the transformations that take long to compile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from strata_jax import forward
from strata_jax.kernels.quantized import is_quantized
from strata_jax.runtime.build import placed_params
from tests.support import gradients, tiny
from tests.support.common import runner_of, stages_of
from tests.support.comparisons import WANT

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.mark.parametrize(
    "name", ["llama", "granite", "qwen2", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe"]
)
def test_forward_matches_llama_cpp_on_the_other_architectures(load, name):
    np.testing.assert_allclose(forward(load(name).params, tiny.PROMPT), WANT[name], atol=5e-4)


def test_gradients_through_planes_on_sharded_experts(load):
    engine = load("granitemoe", devices=4, expert_shards=2, kernels="pallas")
    assert engine.params["layers.3.ffn.experts.up"].sharding.spec == jax.P("expert")
    gradients.check_engine(engine)


@pytest.mark.parametrize(
    "keys",
    [{"devices": 3, "expert_shards": 3}, {"devices": 2, "expert_shards": 2, "expert_cache": 4}],
    ids=str,
)
def test_shards_that_are_padded_or_partial_are_read_from_the_file(load, keys):
    params = load("granitemoe", **keys).params
    np.testing.assert_allclose(forward(params, tiny.PROMPT), WANT["granitemoe"], atol=5e-4)


def test_the_layers_of_other_hosts_are_read_from_the_file(load):
    engine = load("granitemoe", devices=3)
    params = placed_params(runner_of(engine).pipeline.model, stages_of(engine)[1:2])
    assert isinstance(params["head.output"].data, np.ndarray)
    np.testing.assert_allclose(forward(params, tiny.PROMPT), WANT["granitemoe"], atol=5e-4)


def test_jit_vmap_and_forward_mode(load):
    params, batch = load("granitemoe", expert_cache=5).params, tiny.PROMPT.reshape(3, 20)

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


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4"])
def test_every_matrix_can_be_floats_and_moved(load, name):
    params = load(name, devices=2).params
    floats = jax.tree.map(lambda x: x.dequantize() if is_quantized(x) else x, params, is_leaf=is_quantized)
    moved = jax.device_put(params, jax.devices()[3])
    np.testing.assert_allclose(jax.jit(forward)(moved, tiny.PROMPT), WANT[name], atol=5e-4)
    grads = jax.grad(lambda floats: forward(floats, tiny.PROMPT)[-1, 0])(floats)
    assert all(np.isfinite(grad).all() and grad.any() for grad in grads.values())


def test_the_hosts_settings_change_nothing(load):
    params = load("granitemoe").params

    def loss(scale):
        return forward(params, tiny.PROMPT.astype(np.int64), lambda _, hidden: hidden * scale)[-1, 0]

    want = jax.value_and_grad(loss)(np.float32(1))
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        np.testing.assert_allclose(jax.value_and_grad(loss)(np.float32(1)), want, rtol=1e-5)
        assert params["embedding"][:2].dequantize().dtype == np.float32
