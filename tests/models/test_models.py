import jax
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import QuantizedArray, is_quantized
from strata_jax.models.layers.ngram import NgramTable
from strata_jax.models.reader import _MERGED
from strata_jax.models.registry import read_model
from strata_jax.weights.model_file import open_gguf
from tests.support import mtp, tiny
from tests.support.common import DATA
from tests.support.comparisons import WANT, leaves, logits, window_logits


@pytest.mark.parametrize("name", ["llama", "qwen3next", "gpt-oss", "gemma4", "deepseek2"])
def test_reference_matches_llama_cpp(model, unoptimized, name):
    """With `qwen4exp` below, these have every variant of every operation."""
    np.testing.assert_allclose(logits(read_model(open_gguf(model(name))), Kernels()), WANT[name], atol=5e-4)


def test_reference_matches_llama_cpp_chunk_by_chunk(load, unoptimized):
    engine = load("qwen4exp", kernels="xla", kv="f32", draft="none")
    np.testing.assert_allclose(engine.logits(tiny.PROMPT), WANT["qwen4exp"], atol=5e-4)


@pytest.mark.parametrize("name", [name for name, shape in tiny.SHAPES.items() if shape.mtp])
def test_drafts_match_llama_cpp(load, unoptimized, name):
    engine = load(name, kv="f32", draft="mtp", spec_min_p=0)
    for start, want in zip(tiny.DRAFT_STARTS, np.load(DATA / "draft_logits.npz")[name], strict=True):
        got, proposed = mtp.drafts(engine, tiny.PROMPT[: start + 1], len(want))
        np.testing.assert_allclose(got, want, atol=5e-4)
        assert proposed == want.argmax(axis=1).tolist()


@pytest.mark.parametrize("name", ["granitemoe", "qwen35", "qwen4exp"])
def test_native_windows_match_llama_cpp(load, name):
    got = window_logits(load(name, kv="f32", draft="none"))
    np.testing.assert_allclose(got, WANT[name][19:59], atol=5e-4)


def shortfalls(experts, router_logits):
    """For each layer and position: how far the worst expert chosen is behind the last that should have been."""
    cut = np.sort(router_logits)[..., -experts.shape[-1]]
    return cut - np.take_along_axis(router_logits, np.asarray(experts), axis=-1).min(axis=-1)


@pytest.mark.parametrize(
    ("name", "any_logit", "any_token"), [("granitemoe", 0.35, 0.06), ("quantized", 0.15, 0.04)]
)
def test_the_default_path_stays_close(load, name, any_logit, any_token):
    """Bounds are in standard deviations of the logits, at about twice what int8 rounding gives.

    Rounding can flip a router's choice, which moves that position a lot. Such positions are judged apart.
    """
    engine, routers = load(name), np.load(DATA / "router_logits.npz")[name]
    errors = np.abs(np.asarray(engine.logits(tiny.PROMPT)) - WANT[name]) / WANT[name].std()
    assert 0 < np.median(errors.max(axis=1)) < 0.2
    behind = shortfalls(engine.routing(tiny.PROMPT).experts, routers) / routers.std()
    flipped = behind.any(axis=0)
    assert (
        behind.max() < 0.12 and flipped.mean() < 0.25
    )  # few, and near ties: a fault must not pass for a flip
    assert errors.max() < 1.2  # a flip swaps only the lightest of a row's experts
    assert errors[~flipped].max() < any_logit
    assert errors[~flipped].mean(axis=0).max() < any_token  # a small fault in one logit of every row


def test_the_default_path_is_close_in_every_row_of_a_dense_model(load):
    """With no router to flip, only the int8 cache moves a logit: by half this bound at most."""
    engine, want = load("qwen35", draft="none"), WANT["qwen35"]
    np.testing.assert_allclose(engine.logits(tiny.PROMPT), want, atol=0.04 * want.std())
    np.testing.assert_allclose(window_logits(engine), want[19:59], atol=0.04 * want.std())


@pytest.mark.parametrize("name", ["qwen4exp", "llama"])
def test_merged_names_give_the_same_model(model, tmp_path, name):
    arrays, used = tiny.tensors(tiny.SHAPES[name]), set()
    for layer in range(5):
        for merged, parts in _MERGED.items():
            keys = [f"blk.{layer}.{part}.weight" for part in parts]
            if all(key in arrays for key in keys):
                pieces = [arrays.pop(key) for key in keys]
                arrays[f"blk.{layer}.{merged}.weight"] = QuantizedArray(
                    np.concatenate([p.data for p in pieces], -2), pieces[0].format
                )
                used.add(merged)
    assert used == (set(_MERGED) if name == "qwen4exp" else {"attn_qkv"})
    merged = read_model(open_gguf(tiny.write(tmp_path / "m.gguf", tiny.metadata(tiny.SHAPES[name]), arrays)))
    for got, want in zip(leaves(merged), leaves(read_model(open_gguf(model(name)))), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("own_head", [False, True])
def test_a_sidecar_gives_the_embedded_mtp_block(model, tmp_path, own_head):
    shape = tiny.SHAPES["qwen4exp"]
    arrays, keys = tiny.tensors(shape), tiny.metadata(shape)
    block = {name: array for name, array in arrays.items() if name.startswith("blk.4.")}
    plain = keys | {"qwen4exp.block_count": 4, "qwen4exp.nextn_predict_layers": None}
    main = open_gguf(tiny.write(tmp_path / "main.gguf", plain, arrays | dict.fromkeys(block)))
    ends = {name: arrays[name] for name in ("token_embd.weight", "output.weight") if own_head}
    sidecar = open_gguf(tiny.write(tmp_path / "mtp.gguf", keys, block | ends))
    assert read_model(main).mtp is None
    got, want = read_model(main, sidecar), read_model(open_gguf(model("qwen4exp")))
    assert (got.mtp.output is not None) == is_quantized(got.mtp_tokens) == own_head
    jax.tree.map(np.testing.assert_array_equal, got.mtp.replace(output=None), want.mtp)
    with pytest.raises(StrataError, match="only an MTP block"):
        read_model(sidecar)
    with pytest.raises(StrataError, match="has no MTP block"):
        read_model(main, main)
    with pytest.raises(StrataError, match="but the model has 'llama'"):
        read_model(open_gguf(model("llama")), sidecar)


def test_ngram_rows_with_the_real_constants():
    candidates = np.arange(20000003, 20000172)
    primes = np.uint64([n for n in candidates if (n % np.arange(2, 4473)).all()])
    multipliers = np.uint64([23703573157769, 20109073645365, 8052911324071])
    table = NgramTable(None, multipliers, primes, primes.cumsum() - primes, 248044)
    rows = table.rows(np.int32([198, 846, 248045]), 2)
    assert rows[0, [0, 7, 8, 15]].tolist() == [4864258, 142611781, 179566298, 315105311]


@pytest.mark.parametrize(
    ("keys", "arrays", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"tokenizer.ggml.model": "llama"}, {}, "tokenizer kind 'llama'"),
        ({"tokenizer.ggml.pre": "tekken"}, {}, "pre-tokenizer 'tekken'"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope scaling 'longrope'"),
        ({"llama.block_count": None}, {}, "lacks the key llama.block_count"),
        ({"llama.block_count": 9999}, {}, "lacks the tensor blk.2"),
        ({"llama.attention.head_count": 0}, {}, "head_count = 0"),
        ({"llama.embedding_length": "wide"}, {}, "embedding_length = 'wide'"),
        ({}, {"blk.0.ffn_norm.bias": tiny.as_f32(np.ones(64))}, "tensor blk.0.ffn_norm.bias"),
        ({}, {"blk.1.ffn_norm.weight": None}, "lacks the tensor blk.1.ffn_norm.weight"),
        ({}, {"blk.1.attn_k.weight": tiny.as_f32(np.ones((8, 64)))}, r"attn_k.weight of shape \(8, 64\)"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(load, tmp_path, keys, arrays, message):
    with pytest.raises(StrataError, match=message):
        load(tiny.build(tmp_path / "bad.gguf", "llama", keys, arrays))


@pytest.mark.parametrize(
    ("kernels", "name"), [("native", "attn_k"), ("native", "attn_output"), ("xla", "attn_k")]
)
def test_a_nan_scale_is_an_error_and_never_a_token(load, unoptimized, tmp_path, kernels, name):
    weights = tiny.random_blocks("Q8_0", 32 if name == "attn_k" else 64, 64)
    weights.data[5, 0] = np.float16("nan").view(np.uint16)
    engine = load(
        tiny.build(tmp_path / "nan.gguf", "llama", arrays={f"blk.0.{name}.weight": weights}), kernels=kernels
    )
    for temperature in (0, 1):
        with pytest.raises(StrataError, match="not finite"):
            engine.generate([1, 2, 3], temperature=temperature)
