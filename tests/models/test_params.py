import copy
import itertools
import pickle
import re

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import treescope

from pallas_kernels.quant.formats import FORMATS
from strata_jax import Params, QuantizedArray, StrataError, forward
from strata_jax.kernels.checks import random_weights
from strata_jax.kernels.quantized import is_quantized
from strata_jax.models import params as params_module
from strata_jax.models.params import params_of, with_params
from strata_jax.models.registry import read_model
from strata_jax.weights.model_file import open_gguf
from tests.support import mtp, tiny
from tests.support.common import DATA, runner_of, stages_of
from tests.support.storm import letters_only

QUERY = "layers.0.mixer.q"
STACK = "layers.3.ffn.experts.up"
THREE_STAGES = {"devices": 3, "expert_cache": 5}


def answer(engine):
    result = engine.generate(tiny.PROMPT, max_tokens=12, ignore_eos=True)
    return result.token_ids, result.logprobs


def test_names_are_distinct_and_stay(model):
    """Users' programs hold them. A new one is added to the file; none is ever changed."""
    seen = set()
    for shape in tiny.SHAPES:
        host = read_model(open_gguf(model(shape)))
        names = list(params_of(host))
        tables = 2 if host.ngrams else 1
        assert names[:tables] == ["embedding", "ngram_embedding"][:tables]
        assert len(names) - tables == len(jax.tree.leaves((host.blocks, host.head))), shape
        seen |= {re.sub(r"^layers\.\d+", "layers.*", name) for name in names[tables:]}
    assert sorted(seen) == (DATA / "param_names.txt").read_text().split()


def test_leaves_are_the_engines_weights_where_they_are(load):
    engine = load("quantized", devices=2)
    params, host = engine.params, runner_of(engine).pipeline.model
    assert isinstance(params, Params) and engine.params is params
    stack = params[f"layers.{params.layer_count - 1}.ffn.experts.up"]
    original = host.blocks[-1].ffn.experts.resident.up
    assert isinstance(stack, QuantizedArray) and stack.storage == original.format.name != "F32"
    assert (stack.shape, stack.dtype, stack.nbytes) == (original.shape, np.float32, original.data.nbytes)
    assert np.shares_memory(np.asarray(stack.data), original.data)
    assert engine.mesh.shape == {"stage": 2, "expert": 1}
    for stage, row in zip(stages_of(engine), engine.mesh.devices, strict=True):
        own = [value for name, value in params.items() if name.startswith(f"layers.{stage.layers[0]}.")]
        for array in own + jax.tree.leaves((stage.weights, stage.state.arrays)):
            mesh = array.sharding.mesh
            assert mesh.axis_names == ("stage", "expert") and mesh.devices.tolist() == [row.tolist()]
    np.testing.assert_array_equal(stack.dequantize(), original.dequantize())
    np.testing.assert_array_equal(params["embedding"][3:5, :].dequantize(), host.tokens[3:5].dequantize())
    paths = [
        jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params, is_leaf=is_quantized)
    ]
    assert paths == [f"[{name!r}]" for name in params]


@pytest.mark.parametrize("shift", [0, 32])
def test_blocks_are_the_mapped_files_own_however_it_aligns_them(load, tmp_path, shift):
    """A CPU device can share only memory that is aligned to 64 bytes, and GGUF promises 32."""
    engine = load(tiny.build(tmp_path / "m.gguf", "granitemoe", {"general.name": "x" * (1 + shift)}))
    query, original = engine.params[QUERY], runner_of(engine).pipeline.model.blocks[0].mixer.q.weight.data
    assert np.shares_memory(np.asarray(query.data), original) and query.data.shape == original.shape
    assert isinstance(query.data, jax.Array) == (original.ctypes.data % 64 == 0)
    assert query.sharding == stages_of(engine)[0].sharding


@pytest.mark.parametrize("keys", [{"devices": 2, "expert_shards": 2}, {"expert_cache": 5}], ids=str)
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


@pytest.mark.parametrize("keys", [{}, {"expert_cache": 5}, THREE_STAGES], ids=str)
def test_a_changed_tree_generates_as_a_file_with_those_changes_does(load, tmp_path, keys):
    """A dense matrix and a stack of experts as blocks, and another of each as floats. Any that was lost would show."""
    engine, rng = load("granitemoe", **keys), np.random.default_rng(0)
    arrays, tensors = {}, {}
    for name, tensor, kind in [
        (QUERY, "blk.0.attn_q", "Q8_0"),
        (STACK, "blk.3.ffn_up_exps", "Q4_0"),
        ("layers.2.mixer.output", "blk.2.attn_output", "F32"),
        ("layers.1.ffn.experts.down", "blk.1.ffn_down_exps", "F16"),
    ]:
        blocks = tensors[f"{tensor}.weight"] = random_weights(rng, FORMATS[kind], *engine.params[name].shape)
        floats = {"F32": jax.numpy.float32, "F16": np.float16}.get(kind)
        arrays[name] = blocks.dequantize().astype(floats) if floats else blocks
    changed = load("granitemoe", params=engine.params.replace(arrays), **keys)
    from_file = load(tiny.build(tmp_path / "changed.gguf", "granitemoe", arrays=tensors), **keys)
    assert answer(changed) == answer(from_file) != answer(engine)
    assert set(changed.effective.changed_weights) == set(arrays) and not from_file.effective.changed_weights
    assert len(changed.plan.stages) == keys.get("devices", 1)
    assert bool(changed.generate([1], max_tokens=4).counters.expert_misses) == ("expert_cache" in keys)
    jax.tree.map(np.testing.assert_array_equal, changed.params, from_file.params)
    assert changed.params[STACK].storage == "Q4_0" != engine.params[STACK].storage


def retrained(folder, name):
    """Write a model in which every tensor has other values, but for those of an MTP block."""
    shape = tiny.SHAPES[name]
    tensors = tiny.tensors(shape, seed=1)
    main = {key: value for key, value in tensors.items() if not key.startswith(f"blk.{shape.layers}.")}
    return tiny.build(folder / "retrained.gguf", name, arrays=main)


def test_new_blocks_everywhere_reach_repacked_copies_and_swapped_experts(load, tmp_path):
    keys = {"expert_cache": 8, "adapt": "sync", "repack": 1 << 30}
    from_file = load(retrained(tmp_path, "quantized"), **keys)
    changed = load("quantized", params=from_file.params, **keys)
    got, want = (each.generate(tiny.PROMPT, max_tokens=30, ignore_eos=True) for each in (changed, from_file))
    assert (got.token_ids, got.logprobs) == (want.token_ids, want.logprobs)
    assert got.counters.expert_swaps and got.counters.expert_misses and got.counters.products_repacked


def test_the_mtp_block_takes_the_changed_embedding_and_head(load, tmp_path):
    from_file = load(retrained(tmp_path, "qwen35"), spec_min_p=0)
    changed = load("qwen35", params=from_file.params, spec_min_p=0)
    got, want = (mtp.drafts(engine, tiny.PROMPT[:19], 2)[0] for engine in (changed, from_file))
    np.testing.assert_array_equal(got, want)


def test_a_tied_matrix_is_two_leaves_and_a_notice_says_when_they_part(load, tmp_path):
    params = load("granitemoe").params
    table = np.asarray(params["embedding"])[::-1]
    both = load("granitemoe", params=params.replace({"embedding": table, "head.output": table}))
    tensors = {"token_embd.weight": tiny.as_f32(table)}
    assert answer(both) == answer(load(tiny.build(tmp_path / "tied.gguf", "granitemoe", arrays=tensors)))
    one = load("granitemoe", params=params.replace({"embedding": table}))
    tensors["output.weight"] = params["head.output"].replace(data=np.asarray(params["head.output"].data))
    assert answer(one) == answer(load(tiny.build(tmp_path / "untied.gguf", "granitemoe", arrays=tensors)))
    assert not both.effective.notes and "replace both to keep them tied" in one.effective.notes[0]


def test_a_write_in_place_is_never_lost(model):
    """Most blocks are read-only views of the file. Those that were reordered as it was read are not."""
    name, path = "layers.0.mixer.beta", model("qwen3next")
    params = params_of(read_model(open_gguf(path)))
    for tree, written in [(copy.deepcopy(params), "layers.1.mixer.q"), (params, name)]:
        tree[written].data[0] = 0
        changed = with_params(read_model(open_gguf(path)), tree)
        assert list(changed.changed) == [written]
    with pytest.raises(ValueError, match="read-only"):
        params_of(changed)[name].data[0] = 1


@pytest.mark.parametrize("name", ["embedding", "layers.1.to_ffn.norm", "head.output"])
def test_a_load_copies_only_what_was_changed_and_reads_nothing_else(load, monkeypatch, name):
    engine, compared = load("granitemoe"), []
    mine = 2 * np.asarray(engine.params[name])
    monkeypatch.setattr(params_module, "_are_equal", lambda *pair: compared.append(pair))
    changed = load("granitemoe", params=engine.params.replace({name: mine}))
    before = answer(changed)
    mine[:] = 0
    assert answer(changed) == before != answer(engine)
    assert len(compared) == 1 and list(runner_of(changed).pipeline.model.changed) == [name]


def test_a_saved_conversation_tells_changed_weights_apart(load):
    def fingerprint(params):
        return load("granitemoe", params=params)._runtime.fingerprint()

    params = load("granitemoe").params
    floats = np.array(params[STACK])
    assert fingerprint(params.replace({STACK: floats})) == fingerprint(None)
    prints = []
    for number in (1.0, 1.0, 2.0):
        floats[5, 3, 2] = number
        prints.append(fingerprint(params.replace({STACK: floats})))
    assert prints[0] == prints[1]
    assert prints[0].differences(prints[2]) == fingerprint(None).differences(prints[0]) == [f"weight {STACK}"]


def test_a_chat_saved_on_the_files_weights_goes_on_with_the_changed_ones(load, tmp_path):
    engine, options = load("granitemoe"), {"max_tokens": 3, "logits_processor": letters_only}
    (chat := engine.chat(**options)).send("one")
    chat.save(tmp_path / "saved")
    changed = load("granitemoe", params=engine.params.replace({QUERY: engine.params[QUERY][::-1]}))
    got = changed.load_chat(tmp_path / "saved").send("two", **options)
    want = changed.chat(messages=chat.messages).send("two", **options)
    assert (got.logprobs, got.reused_tokens) == (want.logprobs, 0)


def test_params_survive_orbax_onto_another_mesh_and_then_generate(load, tmp_path, unoptimized):
    original = load("granitemoe", **THREE_STAGES).params
    params = original.replace({QUERY: original[QUERY][::-1]})
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[::-1], (2, 2)), ("x", "y"))
    target = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P("y"))), params
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "params", params)
        checkpointer.wait_until_finished()
        restored, plain = (checkpointer.restore(tmp_path / "params", like) for like in (target, None))
    assert all(leaf.sharding.mesh == mesh for leaf in jax.tree.leaves(restored))
    jax.tree.map(np.testing.assert_array_equal, restored, params)
    want = answer(load("granitemoe", params=params))
    for tree in restored, plain:
        engine = load("granitemoe", params=tree)
        assert answer(engine) == want and list(runner_of(engine).pipeline.model.changed) == [QUERY]
    np.testing.assert_allclose(forward(restored, [1, 2]), forward(params, [1, 2]), atol=1e-4)


def test_every_placement_gives_the_same_tree(load):
    placements = THREE_STAGES, {"devices": 3, "expert_shards": 3}, {"kernels": "pallas"}, {"kernels": "xla"}
    params = load("granitemoe").params
    for keys in placements:
        jax.tree.map(np.testing.assert_array_equal, load("granitemoe", **keys).params, params)
    jax.tree.map(np.testing.assert_array_equal, pickle.loads(pickle.dumps(params)), params)
    text = treescope.render_to_text(params)
    assert f"'{QUERY}': " in text and "placed" not in text


def test_a_wrong_tree_is_refused_by_name(load, model):
    params, host = load("granitemoe").params, read_model(open_gguf(model("granitemoe")))
    for tree, cause in [
        (load("qwen4exp").params, "the model has no weight 'ngram_embedding'"),
        ({name: params[name] for name in params if name != STACK}, f"params lack {STACK}"),
        (
            dict(params) | {QUERY: params[QUERY][:8]},
            rf"{QUERY} must have the shape \(64, 64\), not \(8, 64\)",
        ),
        (jax.eval_shape(lambda: params), "embedding has no values to load"),
        ([params], "params must map names to arrays"),
    ]:
        with pytest.raises(StrataError, match=cause):
            with_params(host, tree)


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
