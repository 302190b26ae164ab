import itertools
import pickle
import re

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from strata_jax import Params, QuantizedArray, StrataError, forward
from strata_jax.autodiff.params import name_of
from strata_jax.kernels.quantized import is_quantized
from strata_jax.models.registry import read_model
from strata_jax.weights.model_file import open_gguf
from tests.support import tiny
from tests.support.common import DATA, runner_of

QUERY = "layers.0.mixer.q"


def test_names_are_distinct_and_stay(model):
    """Users' programs hold them. A new one is added to the file; none is ever changed."""
    seen = set()
    for shape in tiny.SHAPES:
        host = read_model(open_gguf(model(shape)))
        found = jax.tree.leaves_with_path({"layers": host.blocks, "head": host.head}, is_leaf=is_quantized)
        names = [name_of(path) for path, _ in found]
        assert len(set(names)) == len(names), shape
        seen |= {re.sub(r"^layers\.\d+", "layers.*", name) for name in names}
    assert sorted(seen) == (DATA / "param_names.txt").read_text().split()


def test_leaves_are_the_engines_weights_where_they_are(load):
    engine = load("quantized", devices=2)
    params, host = engine.params, runner_of(engine).pipeline.model
    assert isinstance(params, Params) and engine.params is params
    stack = params[f"layers.{params.layer_count - 1}.ffn.experts.up"]
    original = host.blocks[-1].ffn.experts.resident.up
    assert isinstance(stack, QuantizedArray) and stack.storage == original.format.name != "F32"
    assert (stack.shape, stack.dtype, stack.nbytes) == (original.shape, np.float32, original.data.nbytes)
    assert stack.sharding.device_set == {jax.devices()[1]}
    assert 0 <= original.data.ctypes.data - stack.data.unsafe_buffer_pointer() < 64  # the mapping, not a copy
    np.testing.assert_array_equal(stack.dequantize(), original.dequantize())
    np.testing.assert_array_equal(params["embedding"][3:5, :].dequantize(), host.tokens[3:5].dequantize())
    paths = [
        jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params, is_leaf=is_quantized)
    ]
    assert paths == [f"[{name!r}]" for name in params]


@pytest.mark.parametrize("keys", [{}, {"devices": 2, "expert_shards": 2, "expert_cache": 4}], ids=str)
def test_indexing_gives_what_the_floats_would(load, keys):
    engine = load("granitemoe", **keys)
    stack = engine.params["layers.0.ffn.experts.up"]
    floats = np.asarray(stack)
    for index in np.s_[-1, [0, 2], (1, slice(3)), (..., 4, slice(None)), None]:
        np.testing.assert_array_equal(stack[index].dequantize(), floats[index])
    np.testing.assert_array_equal(jax.jit(lambda stack, i: stack[i, 2].dequantize())(stack, 5), floats[5, 2])
    assert len(list(itertools.islice(stack, 100))) == len(stack) == len(floats)
    for index in np.s_[(0, 0, 0), (..., slice(2, 6)), (..., None)]:
        with pytest.raises(StrataError, match="last axis"):
            stack[index]
    table = engine.params["embedding"]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(table)).dequantize(), table.dequantize())
    with pytest.raises(StrataError, match="cannot be traced"):
        jax.jit(engine.logits)(tiny.PROMPT)


def test_orbax_saves_what_is_on_the_host_whole(load, tmp_path, unoptimized):
    params, ids = load("granitemoe", expert_cache=5).params, tiny.PROMPT[:8]
    blank = jax.tree.map(np.zeros_like, params)  # so that nothing can come from the model's file
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        checkpointer.save(tmp_path / "params", params)
        plain, restored = (checkpointer.restore(tmp_path / "params", target) for target in (None, blank))
    for name in ("embedding", "layers.1.ffn.experts.up"):
        assert plain[name]["data"].nbytes == params[name].nbytes
    jax.tree.map(np.testing.assert_array_equal, restored, params)
    np.testing.assert_array_equal(forward(restored, ids), forward(params, ids))


def test_a_program_reads_the_host_weights_that_it_is_given_and_copies_none(load):
    table = load("granitemoe").params["embedding"]
    row = jax.jit(lambda table: table[3].dequantize())
    np.testing.assert_array_equal(row(table), table.dequantize()[3])
    assert not row(jax.tree.map(np.zeros_like, table)).any()
    assert row.lower(table).compile().memory_analysis().argument_size_in_bytes == 0


def test_the_display_joins_layers_that_are_alike(load):
    params = load("granitemoe", devices=2, split=[1], expert_cache=5).params
    changed = params.replace({"layers.2.mixer.q": np.zeros(params[QUERY].shape, np.float32)})
    lines = [line.split() for line in repr(changed).splitlines()]
    assert [(line[1], line[4:]) for line in lines if line[0] == "layers.*.mixer.q"] == [
        ("F32[64,", ["MiB", "cpu:0", "0"]),
        ("F32[64,", ["MiB", "cpu:1", "1,3"]),
        ("float32[64,", ["MiB", "2"]),
    ]
    assert re.search(r"experts\.up</th>.*?<td>host</td><td>0-3</td>", params._repr_html_())
    assert "&lt;b&gt;" in jax.tree.map(lambda _: "<b>", params)._repr_html_()
    assert isinstance(params["layers.2.mixer.q"], QuantizedArray)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"layers.0.mixer.query": np.zeros(1)}, "the nearest name is 'layers.0.mixer.q'"),
        ({QUERY: np.zeros((2, 2))}, r"must have the shape \(64, 64\), not \(2, 2\)"),
        ({QUERY: np.zeros((64, 64), int)}, "must be an array of floats, not int64"),
        ({QUERY: None}, "must be an array of floats, not None"),
        ([QUERY], "a dict from names to arrays"),
    ],
)
def test_replace_names_a_mistake(load, arrays, cause):
    with pytest.raises(StrataError, match=cause):
        load("granitemoe").params.replace(arrays)


def test_forward_checks_what_went_round_replace(load):
    params = load("granitemoe").params
    with pytest.raises(StrataError, match="embedding must have the shape"):
        forward(jax.tree.map(lambda _: np.zeros(1), params, is_leaf=is_quantized), [1])
    with pytest.raises(StrataError, match="the blocks of embedding were changed"):
        forward(jax.tree.map(lambda x: np.asarray(x, np.float32), params), [1])
    with pytest.raises(StrataError, match="an engine's `params`, not dict"):
        forward(dict(params), [1])
    with pytest.raises(KeyError, match=r"nearest name is 'head\.output'"):
        params["head.out"]
