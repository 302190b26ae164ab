"""Safetensors folders: whatever would change ids or logits is applied, or refused by name."""

import json
import os
import pwd
import shutil
import time

import gguf
import ml_dtypes
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels.quant.formats import FORMATS
from strata_jax import StrataError
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.server.settings import default_options
from strata_jax.text.template import ChatTemplate
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.weights.locate import open_model
from tests.support import pretrained, tiny
from tests.support.common import DATA
from tests.support.pretrained import (
    BOS,
    BYTES,
    CONFIG,
    LLAMA3,
    TEXT,
    edit,
    edit_tensors,
    full_disk,
    processor,
    shard,
    split,
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("strata_jax.weights.importer.cache.cache_folder", lambda name: tmp_path / name)
    return pretrained.save(tmp_path / "granite")


def assert_refused(folder, cause):
    with pytest.raises(StrataError, match=cause):
        open_model(str(folder))
    assert not list(folder.parent.glob("imports/*"))


def tokenizer_of(folder):
    return Tokenizer(open_model(str(folder)).metadata)


def rounded_as_imported(name, array):
    values = array.data.view(np.float32)
    if name == "output_norm.weight":
        return tiny.as_f32(values.astype(ml_dtypes.bfloat16))
    if values.ndim == 1 or "ffn_gate_inp" in name or values.shape[-1] % 32:
        return array
    return QuantizedArray(
        gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0).view(np.uint16), FORMATS["Q8_0"]
    )


def test_safetensors_are_imported_once(load, folder, capsys):
    arrays = {
        name: rounded_as_imported(name, a) for name, a in tiny.tensors(tiny.SHAPES["granitemoe"]).items()
    }
    engine = load(folder)
    direct = load(tiny.build(folder.parent / "direct.gguf", "granitemoe", arrays=arrays))
    np.testing.assert_array_equal(engine.logits(tiny.PROMPT), direct.logits(tiny.PROMPT))
    assert {tiny.IM_END, tiny.TURN} <= engine.tokenizer.stop_ids
    assert (
        engine.tokenizer.encode(tiny.TEXTS[1])
        == json.loads((DATA / "token_ids.json").read_text())["gpt-2"][1]
    )
    assert open_model(str(folder / "model.safetensors")).tensors["blk.0.attn_q.weight"].format.name == "Q8_0"
    assert capsys.readouterr().err.count("importing") == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", json.dumps(CONFIG | {"model_type": "gpt2"}), "model_type 'gpt2'"),
        ("config.json", json.dumps(CONFIG | {"rope_scaling": {"type": "dynamic"}}), "scaling 'dynamic'"),
        ("config.json", '{"model_type": "llama"}', "lack 'num_hidden_layers'"),
        ("tokenizer.json", '{"model": {"type": "Unigram"}}', "Unigram tokenizer"),
        ("tokenizer.json", "<html>", "not valid JSON"),
        ("tokenizer.json", "[" * 100_000, "not valid JSON"),
        ("tokenizer_config.json", "[]", "holds no object"),
        ("tokenizer_config.json", '{"chat_template": "\\ud800"}', "not valid JSON"),
        ("model.safetensors", "version https://git-lfs", "damaged"),
    ],
    ids=lambda value: value[:24],
)
def test_a_refused_import_leaves_nothing(folder, name, content, cause):
    (folder / name).write_text(content)
    assert_refused(folder, cause)


YARN = {"type": "yarn", "factor": 4}
NFC = {"type": "NFC"}


REFUSED_KEYS = {
    "config.json": [
        ({"sliding_window": 8}, "sliding_window 8"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types.1 is 'sliding_attention'"),
        ({"is_causal": False}, "is_causal False"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "full_attention"),
        ({"rope_parameters": {"rope_theta": 9.0}, "rope_scaling": {"rope_theta": 8.0}}, "differ in rope_theta"),
        ({"rope_scaling": {"factor": 4.0}}, "factor is 4.0"),
        ({"rope_scaling": YARN | {"beta_fast": 1, "beta_slow": 64}}, "YaRN over 512 positions"),
        ({"rope_scaling": YARN | {"attn_factor": 0.9}}, "attn_factor is 0.9"),
        ({"rope_scaling": YARN | {"factor": 0.5}}, "factor is 0.5"),
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 1}}, "YaRN over 1 positions"),
        ({"rope_scaling": YARN, "sliding_window": 512}, "sliding_window 512"),
        ({"rope_scaling": {"type": "linear"}}, "lack 'factor'"),
        ({"use_mrope": True}, "use_mrope"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"tie_word_embeddings": False}, "lack the tensor lm_head.weight"),
        ({"attention_bias": True}, "lack the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"residual_multiplier": 0}, "residual_multiplier is 0"),
        ({"num_hidden_layers": 3}, "model.layers.3.* is no part of the model"),
        ({"intermediate_size": 32}, "where config.json calls for"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"vocab_size": 10**12}, "vocab_size is 1000000000000"),
    ],
    "generation_config.json": [
        ({"begin_suppress_tokens": [5]}, "begin_suppress_tokens"),
        ({"top_p": 7}, "top_p is 7"),
        ({"forced_bos_token_id": 0}, "forced_bos_token_id 0"),
        ({"eos_token_id": [1, 2, 3, 4]}, "eos_token_id of more than 3"),
        ({"eos_token_id": "2"}, "eos_token_id.0 is '2'"),
    ],
    "tokenizer.json": [
        ({"normalizer": {"type": "Sequence", "normalizers": [NFC, {"type": "NFKC"}]}}, "normalizer NFKC"),
        ({"pre_tokenizer": BYTES}, "use_regex': False"),
        ({"pre_tokenizer/add_prefix_space": True}, "add_prefix_space"),
        ({"pre_tokenizer": split("qwen2", {"type": "ByteLevel"})}, "pre_tokenizer"),
        ({"pre_tokenizer": split("qwen2", behavior="MergedWithNext")}, "MergedWithNext"),
        ({"post_processor": processor(TEXT, BOS)}, "post_processor"),
        ({"post_processor": processor(BOS, TEXT, ids=[1, 2])}, "adds 2 tokens"),
        ({"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
        ({"decoder": {"type": "Metaspace"}}, "decoder Metaspace"),
        ({"model/dropout": 0.1}, "dropout"),
        ({"model/end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
        ({"model/continuing_subword_prefix": "##"}, "continuing_subword_prefix"),
        ({"model/ignore_merges": True, "model/vocab/xyz": 300}, "ignore_merges True .* 'xyz'"),
        ({"pre_tokenizer": split("llama-bpe"), "model/vocab/xyz": 300}, "ignore_merges False"),
        ({"pre_tokenizer": split("glm4"), "model/vocab/xyz": 300}, "ignore_merges False with the glm4"),
        ({"model/vocab": {"a": 0}, "model/merges": [], "model/unk_token": "a"}, "unk_token"),
        ({"model/merges/0": "x y"}, "the merge"),
        ({"model/vocab/xyz": 5}, "have one id"),
        ({"added_tokens/0/lstrip": True}, "lstrip"),
        ({"added_tokens/0/rstrip": True}, "rstrip"),
        ({"added_tokens/0/single_word": True}, "single_word"),
        ({"added_tokens/6/content": "a<|", "added_tokens/6/normalized": True}, "normalized token 'a<"),
        ({"added_tokens/6/id": 320}, "'</think>' has the id 320"),
        ({"added_tokens/6/content": "a"}, "'a' has the ids"),
    ],
    "tokenizer_config.json": [
        ({"add_eos_token": True}, "add_eos_token"),
        ({"add_prefix_space": True}, "add_prefix_space"),
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"eos_token": "<|stop|>"}, "special token .* has no id"),
        ({"added_tokens_decoder": {"300": {"content": "<x>", "rstrip": True}}}, "rstrip"),
        ({"chat_template": 5}, "chat_template"),
    ],
    "adapter_config.json": [({"r": 8}, "adapter")],
    "model.safetensors.index.json": [
        ({"weight_map": {"lm_head.weight": "model.safetensors"}}, "lack the tensor lm_head.weight"),
        ({"weight_map": {"a": "model.safetensors", "b": "head.safetensors"}}, "head.safetensors is missing"),
        ({"weight_map": {"a": "../model.safetensors"}}, "the file name"),
    ],
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [pytest.param(name, *case, id=case[1]) for name, cases in REFUSED_KEYS.items() for case in cases],
)
def test_a_key_that_cannot_be_applied_is_refused_by_name(folder, name, keys, cause):
    edit(folder / name, keys)
    assert_refused(folder, cause)


NORM, VALUES = "model.norm.weight", "model.layers.1.self_attn.v_proj.weight"


@pytest.mark.parametrize(
    ("name", "key", "array", "cause"),
    [
        ("model", "model.layers.0.self_attn.q_proj.bias", np.ones(64, "f4"), "is no part"),
        ("model", "model.layers.0.self_attn.q_norm.weight", np.ones(16, "f4"), "is no part"),
        ("model", "model.norm.bias", np.ones(64, "f4"), "is no part"),
        ("model", NORM, None, ""),
        ("model", NORM, np.ones(64, "i1"), "is I8"),
        ("model", NORM, np.ones(64, ml_dtypes.float8_e4m3fn), "is F8_E4M3"),
        ("model", NORM, np.full(64, 1e300), "holds inf"),
        ("model", VALUES, np.where(np.eye(32, 64), np.nan, 1), "holds nan"),
        ("model", VALUES, np.where(np.eye(32, 64), -1e7, 1), "holds -1.* too large"),
        ("model-old", NORM, np.ones(64, "f4"), "is there twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_cannot_be_applied_is_refused_by_name(folder, name, key, array, cause):
    edit_tensors(folder / f"{name}.safetensors", {key: array})
    assert_refused(folder, f"the tensor {key} ?{cause}")


def test_what_changes_nothing_is_accepted_and_unknown_keys_are_named(folder, capsys):
    plain = open_model(str(folder))
    assert capsys.readouterr().err.count("\n") == 1
    config = {
        "sliding_window": 512, "layer_types": ["full_attention"] * 4, "partial_rotary_factor": 1.0, "mlp_bias": False,
        "rope_scaling": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500}, "hidden_act": "swish",
        "quantization_config": {}, "torch_dtype": "bfloat16", "_name_or_path": "x", "trainer_version": "7",
        "use_rope": False, "architectures": ["OtherModel"], "auto_map": {"AutoModelForMaskedLM": "own.Model"},
    }  # fmt: skip
    edit(folder / "config.json", config)
    edit(folder / "generation_config.json", {"num_beams": 4, "suppress_tokens": [], "pad_token_id": -1})
    edit(folder / "tokenizer.json", {
        "normalizer": {"type": "Sequence", "normalizers": []}, "post_processor": processor(TEXT), "decoder": BYTES,
        "model/ignore_merges": True, "model/byte_fallback": True, "model/dropout": 0.0, "model/end_of_word_suffix": "",
        "added_tokens/6/normalized": True,
    })  # fmt: skip
    edit_tensors(folder / "model.safetensors", {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)})
    edit(folder / "model.safetensors.index.json", {"weight_map": {NORM: "model-00001-of-00009.safetensors"}})
    varied = open_model(str(folder))
    assert varied.path != plain.path and varied.path.read_bytes() == plain.path.read_bytes()
    said = capsys.readouterr().err
    assert "not applied: trainer_version, use_rope\n" in said and "not applied: num_beams\n" in said
    assert "is for OtherModel" in said


def test_a_bos_that_is_asked_for_must_exist(folder):
    edit(folder / "config.json", {"bos_token_id": None})
    edit(folder / "tokenizer_config.json", {"add_bos_token": True, "bos_token": None})
    assert_refused(folder, r"tokenizer_config\.json: add_bos_token with no bos_token")


def test_the_index_says_which_files_are_the_model(folder, capsys):
    plain = open_model(str(folder))
    first, second = shard(folder)
    edit_tensors(stray := folder / "model-old.safetensors", {"lm_head.weight": np.ones((320, 64), "f4")})
    assert open_model(str(second)).fingerprint() == plain.fingerprint()
    assert "no part of the model: model-old.safetensors" in capsys.readouterr().err
    with pytest.raises(
        StrataError, match=f"model-old.safetensors: the model of its folder is in {first.name}"
    ):
        open_model(str(stray))


def test_a_file_that_is_gone_is_named(folder):
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to("gone")
    assert_refused(folder, "cannot read .*generation_config.json")
    (folder / "generation_config.json").unlink()
    shard(folder)[1].unlink()
    assert_refused(folder, "model-00002-of-00002.safetensors is missing")
    (folder / "model.safetensors.index.json").unlink()
    assert_refused(folder, "model-00002-of-00002.safetensors is missing")


def test_biases_and_a_head_are_applied(folder):
    edit(folder / "config.json", {"attention_bias": True, "tie_word_embeddings": True})
    heights = {"q": 64, "k": 32, "v": 32}
    biases = {
        f"model.layers.{layer}.self_attn.{name}_proj.bias": np.arange(height, dtype="f4")
        for layer in range(4)
        for name, height in heights.items()
    }
    edit_tensors(folder / "model.safetensors", biases | {"lm_head.weight": np.ones((320, 64), "f2")})
    tensors = open_model(str(folder)).tensors
    starts = {name: tensors[f"blk.3.attn_{name}.bias"].data.view("f4")[:4].tolist() for name in heights}
    assert starts == {"q": [0, 8, 1, 9], "k": [0, 8, 1, 9], "v": [0, 1, 2, 3]}
    assert tensors["output.weight"].shape == (320, 64)


@pytest.mark.parametrize("where", ["rope_scaling/", ""])
def test_llama3_rope_keeps_fast_pairs_and_slows_slow_ones(folder, where):
    keys = {"rope_theta": 5e5, "rope_scaling": dict(LLAMA3), f"{where}original_max_position_embeddings": 8192}
    edit(folder / "config.json", keys)
    divisors = open_model(str(folder)).tensors["rope_freqs.weight"].data.view("f4")
    np.testing.assert_allclose(divisors, [1, 1, 1, 1, 3.2923, 32, 32, 32], rtol=1e-4)


@pytest.mark.parametrize(
    ("rope", "context", "expected"),
    [
        ({"type": "linear", "factor": 2.5}, 512, {"type": "linear", "factor": 2.5}),
        (YARN | {"beta_fast": 32, "mscale": 2}, 2048, {"original_context_length": 512}),
        (YARN | {"beta_fast": 16}, 2048, {"original_context_length": 512, "yarn_beta_fast": 16}),
        (YARN | {"beta_slow": 2}, 2048, {"original_context_length": 512, "yarn_beta_slow": 2}),
        (YARN | {"truncate": False}, 2048, {"original_context_length": 512, "yarn_truncate": False}),
        (YARN | {"original_max_position_embeddings": 64}, 512, {"original_context_length": 64}),
        (YARN | {"attention_factor": 1}, 2048, {"original_context_length": 512, "attn_factor": 0.878249}),
        (YARN | {"mscale": 2, "mscale_all_dim": 1}, 2048, {"original_context_length": 512, "attn_factor": 0.985177}),
    ],
)  # fmt: skip
def test_rope_scaling_is_carried_into_the_keys(folder, rope, context, expected):
    edit(folder / "config.json", {"rope_scaling": rope})
    metadata, prefix = open_model(str(folder)).metadata, "granitemoe.rope.scaling."
    scaling = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    assert scaling == pytest.approx(YARN | expected) and metadata["granitemoe.context_length"] == context


@pytest.mark.parametrize("name", pretrained.DENSE)
def test_a_dense_model_is_imported_as_its_gguf_would_be(folder, name, capsys):
    arrays = pretrained.make_dense(folder, name)
    file = open_model(str(folder))
    assert "not applied" not in capsys.readouterr().err
    assert file.tensors.keys() == arrays.keys()
    for key, values in arrays.items():
        assert (
            file.tensors[key].data.tobytes() == rounded_as_imported(key, tiny.as_f32(values)).data.tobytes()
        )
    assert file.metadata["general.architecture"] == name and f"{name}.expert_count" not in file.metadata
    assert file.metadata.get(f"{name}.logit_scale") == (4 if name == "granite" else None)


@pytest.mark.parametrize(("first_to_slide", "is_refused"), [(1, True), (2, False)])
def test_qwens_window_counts_only_if_a_layer_has_it(folder, first_to_slide, is_refused):
    pretrained.make_dense(folder, "qwen2")
    edit(folder / "config.json", {"use_sliding_window": True, "max_window_layers": first_to_slide})
    if is_refused:
        assert_refused(folder, "sliding_window 8")
    else:
        assert open_model(str(folder)).tensors


def test_nfc_gives_the_ids_of_the_folders_own_tokenizer(folder, capsys):
    flags = dict.fromkeys(["normalized", "lstrip", "rstrip", "single_word"], False)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit(folder / "tokenizer.json", {
        "version": "1.0", "normalizer": NFC, "added_tokens": [token | flags for token in added],
        "pre_tokenizer": split("qwen2", BYTES | {"add_prefix_space": False, "trim_offsets": False}),
    })  # fmt: skip
    tokenizer, theirs = tokenizer_of(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    assert tokenizer.encode("e\u0301") == tokenizer.encode("\xe9") and "NFC" not in capsys.readouterr().err

    @given(
        st.lists(st.sampled_from([*"e \xe9\u0301\u0323\u0338\u212b\u1112\u1161\ufb01>", " the", "<think>"]))
    )
    def check(pieces):
        text = "".join(pieces)
        assert tokenizer.encode(text) == theirs.encode(text).ids
        assert tokenizer.decode(tokenizer.codec.encode_plain(text)) == text

    check()
    began = time.process_time()
    tokenizer.encode("e" + "\u0301" * 50_000 + "\u0323" * 50_000)  # NFC sorts these
    assert time.process_time() - began < 2


def test_with_no_normalizer_text_stays_as_it_is_and_an_unknown_one_is_refused(folder):
    metadata = open_model(str(folder)).metadata
    tokenizer = Tokenizer(metadata)
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == "e\u0301"
    with pytest.raises(StrataError, match="the normalizer 'NFKC'"):
        Tokenizer(metadata | {"tokenizer.strata_jax.normalizer": "NFKC"})


FILTERS = {"top_k": 20, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.5}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"do_sample": True, "temperature": 0.5} | FILTERS, {"temperature": 0.5} | FILTERS),
        ({"do_sample": False, "temperature": 0.5}, {"temperature": 0}),
        ({"do_sample": True, "top_k": -1, "top_p": None}, {"temperature": 1, "top_k": 0, "top_p": 1}),
        ({"temperature": 2}, {"temperature": 2}),
    ],
)
def test_sampling_defaults_reach_the_server(folder, keys, expected, capsys):
    edit(folder / "generation_config.json", keys)
    options = default_options(open_model(str(folder)).metadata, 128, {})
    assert {name: getattr(options, name) for name in expected} == expected
    assert "not applied" not in capsys.readouterr().err


def test_config_json_says_how_to_decode_only_if_it_is_alone(folder, capsys):
    edit(folder / "config.json", {"top_k": 3})
    assert "general.sampling.top_k" not in open_model(str(folder)).metadata
    assert "not applied: top_k" in capsys.readouterr().err
    (folder / "generation_config.json").unlink()
    assert open_model(str(folder)).metadata["general.sampling.top_k"] == 3
    assert "not applied" not in capsys.readouterr().err


def test_suppressed_tokens_are_carried_into_their_key(folder):
    edit(folder / "generation_config.json", {"suppress_tokens": [9, 0, 9, -1, tiny.VOCABULARY]})
    assert list(open_model(str(folder)).metadata["tokenizer.ggml.suppress_tokens"]) == [0, 9]


def test_named_templates_get_their_keys_and_files_replace_the_settings(folder, capsys):
    def templates():
        keys = open_model(str(folder)).metadata.items()
        return {key.partition("chat_template")[2]: value for key, value in keys if "chat_template" in key}

    named = {"tool_use": "{{ pad_token }}", "default": "plain", "rag": "documents", "tool use": "odd"}
    listed = [{"name": name, "template": template} for name, template in named.items()]
    edit(folder / "tokenizer_config.json", {"chat_template": listed, "pad_token": "<|turn|>"})
    tool_use = '{% set pad_token = "<|turn|>" %}\n{{ pad_token }}'
    assert templates() == {"": "plain", ".tool_use": tool_use, ".rag": "documents", "s": ["rag", "tool_use"]}
    assert "'tool use'" in capsys.readouterr().err
    (folder / "chat_template.jinja").write_text("own")
    assert templates() == {"": "own"}
    (folder / "additional_chat_templates").mkdir()
    for text in ("first", "and then second"):  # a change there makes a new import
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(text)
        assert templates() == {"": "own", ".tool_use": text, "s": ["tool_use"]}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"added_tokens_decoder": {"300": {"content": "<x>"}}, "pad_token": "he"}},
        {"added_tokens.json": {"<x>": 300}, "special_tokens_map.json": {"additional_special_tokens": ["he"]}},
    ],
)
def test_tokens_that_only_the_other_files_add_are_applied(folder, files):
    for name, keys in files.items():
        edit(folder / name, keys)
    expected = [tiny.TOKENS.index("Ġt"), tiny.TOKENS.index("he"), 300]
    assert tokenizer_of(folder).encode(" the<x>") == expected


def test_every_end_token_ends_an_answer(folder):
    ends = [7, tiny.END_OF_TEXT, tiny.IM_END, 8, tiny.TURN]
    edit(folder / "generation_config.json", {"eos_token_id": ends})
    assert tokenizer_of(folder).stop_ids == set(ends)


def test_the_post_processor_gives_the_bos_and_the_template_sees_every_special_token(folder):
    edit(folder / "tokenizer.json", {"post_processor": processor(BOS, TEXT)})
    template = "\n{{ bos_token }} {{ pad_token }} {{ eos_token }}"
    edit(folder / "tokenizer_config.json", {
        "add_bos_token": False, "bos_token": "<|im_start|>", "pad_token": {"content": "<|turn|>"}, "eos_token": None,
        "chat_template": [{"name": "tool_use", "template": "no"}, {"name": "default", "template": template}],
    })  # fmt: skip
    metadata = open_model(str(folder)).metadata
    tokenizer = Tokenizer(metadata)
    assert tokenizer.adds_bos and tokenizer.bos_id == tiny.BOS
    rendered = ChatTemplate(metadata["tokenizer.chat_template"], tokenizer).render([])
    assert rendered == "\n<|im_start|> <|turn|> "


@pytest.mark.parametrize("name", ["é" * 127, os.fsdecode(b"\xff")], ids=["long", "not UTF-8"])
def test_a_folder_may_have_any_name(folder, name):
    assert "token_embd.weight" in open_model(str(folder.rename(folder.with_name(name)))).tensors


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("x" * 300, "too long"),
        ("~models/x.gguf", "no home folder is known for ~models"),
        ("a\0b.gguf", "not the name of a file"),
    ],
    ids=["long", "~", "NUL"],
)
def test_an_odd_name_gives_one_line(name, cause):
    with pytest.raises(StrataError, match=cause):
        open_model(name)


def test_a_folder_that_cannot_be_listed_gives_one_line(folder, monkeypatch):
    def denied(path):  # permissions do not stop root
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(type(folder), "iterdir", denied)
    assert_refused(folder, "cannot read .*granite: Permission denied")


@pytest.mark.usefixtures("capsys")  # or notices would go to a file
def test_a_disk_that_fills_at_any_point_leaves_nothing(folder):
    whole = open_model(str(folder)).path
    size = whole.stat().st_size
    whole.unlink()
    for room in (0, 100, size // 2, size - 300, size - 1):
        with full_disk(room):
            assert_refused(folder, "File too large; set STRATA_JAX_CACHE")


def test_a_disk_that_is_too_small_is_refused_before_the_import(folder, monkeypatch, capsys):
    usage = shutil.disk_usage(folder)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert_refused(folder, "MB are free; set STRATA_JAX_CACHE")
    assert "importing" not in capsys.readouterr().err


def test_with_no_usable_home_the_variable_is_named_and_is_enough(tmp_path, monkeypatch, capsys):
    folder = pretrained.save(tmp_path / "granite")
    monkeypatch.delenv("STRATA_JAX_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(folder / "config.json" / "home"))
    assert_refused(folder, "set STRATA_JAX_CACHE")
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert_refused(folder, "set STRATA_JAX_CACHE")
    assert "importing" not in capsys.readouterr().err
    monkeypatch.setenv("STRATA_JAX_CACHE", str(tmp_path))
    assert open_model(str(folder)).path.parent == tmp_path / "imports"
