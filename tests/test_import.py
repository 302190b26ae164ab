import json

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from pallas_kernels.formats import FORMATS
from strata_jax import StrataError
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.weights import hub, safetensors_import
from strata_jax.weights.locate import open_model
from tests import tiny
from tests.conftest import DATA

CONFIG = {
    "model_type": "granitemoe", "hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 8, "num_experts_per_tok": 3,
    "rms_norm_eps": 1e-5, "rope_theta": 500.0, "max_position_embeddings": 512, "vocab_size": tiny.VOCABULARY,
    "attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.7, "logits_scaling": 4.0,
    "eos_token_id": [tiny.IM_END, tiny.TURN],
}  # fmt: skip


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The tiny Granite as Transformers would have saved it."""
    monkeypatch.setattr("strata_jax.weights.locate.cache_folder", lambda name: tmp_path / name)
    (folder := tmp_path / "granite").mkdir()
    source = {
        key.removesuffix(".weight"): a.data.view(np.float32)
        for key, a in tiny.tensors(tiny.SHAPES["granitemoe"]).items()
    }
    arrays = {
        "model.embed_tokens": source["token_embd"],
        "model.norm": source["output_norm"].astype(ml_dtypes.bfloat16),
    }
    for layer in range(4):
        own = {key.split(".")[2]: array for key, array in source.items() if key.startswith(f"blk.{layer}.")}
        halves = {
            key: own[key].reshape(-1, 8, 2, 64).swapaxes(1, 2).reshape(-1, 64) for key in ("attn_q", "attn_k")
        }
        named = {
            "input_layernorm": own["attn_norm"],
            "post_attention_layernorm": own["ffn_norm"],
            "self_attn.q_proj": halves["attn_q"],
            "self_attn.k_proj": halves["attn_k"],
            "self_attn.v_proj": own["attn_v"],
            "self_attn.o_proj": own["attn_output"],
            "block_sparse_moe.router.layer": own["ffn_gate_inp"],
            "block_sparse_moe.input_linear": np.concatenate(
                [own["ffn_gate_exps"], own["ffn_up_exps"]], axis=1
            ),
            "block_sparse_moe.output_linear": own["ffn_down_exps"],
        }
        arrays |= {f"model.layers.{layer}.{key}": array for key, array in named.items()}
    safetensors.numpy.save_file(
        {f"{key}.weight": array for key, array in arrays.items()}, folder / "model.safetensors"
    )
    added = [
        {"id": i, "content": tiny.TOKENS[i], "special": i < tiny.THINK}
        for i in range(tiny.END_OF_TEXT, len(tiny.TOKENS))
    ]
    bpe = {
        "type": "BPE",
        "vocab": {text: i for i, text in enumerate(tiny.TOKENS[: tiny.END_OF_TEXT])},
        "merges": tiny.MERGES,
    }
    for name, value in {
        "config.json": CONFIG,
        "tokenizer.json": {"model": bpe, "added_tokens": added, "pre_tokenizer": {"type": "ByteLevel"}},
        "tokenizer_config.json": {"chat_template": tiny.TEMPLATE},
    }.items():
        (folder / name).write_text(json.dumps(value))
    return folder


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
    engine, direct = (
        load(folder),
        load(tiny.build(folder.parent / "direct.gguf", "granitemoe", arrays=arrays)),
    )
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
        ("config.json", json.dumps(CONFIG | {"rope_scaling": {"type": "yarn"}}), "rope scaling 'yarn'"),
        ("config.json", '{"model_type": "llama"}', "lack 'num_hidden_layers'"),
        ("tokenizer.json", '{"model": {"type": "Unigram"}}', "Unigram tokenizer"),
        ("tokenizer.json", "<html>", "not valid JSON"),
        ("model.safetensors", "version https://git-lfs", "damaged"),
    ],
)
def test_a_refused_import_leaves_nothing(folder, name, content, cause):
    (folder / name).write_text(content)
    with pytest.raises(StrataError, match=cause):
        open_model(str(folder))
    assert not list(folder.parent.glob("imports/*"))


def test_llama3_rope_keeps_fast_pairs_and_slows_slow_ones():
    rope = {
        "rope_theta": 5e5,
        "factor": 32,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    }
    divisors = safetensors_import._llama3_divisors(rope, 64)
    np.testing.assert_allclose(divisors[[0, 14, 15, 18, 31]], [1, 1, 1.6513, 32, 32], rtol=1e-4)


@pytest.fixture
def fake_hub(monkeypatch, capsys):
    """Serves a folder as org/repo. Lists each download, with what had been said before it."""

    def serve(folder):
        downloads = []

        def download(repo, name):
            downloads.append((name, capsys.readouterr().err))
            return str(folder / name)

        monkeypatch.setattr(hub, "list_files", lambda repo: {file.name: 10**8 for file in folder.iterdir()})
        monkeypatch.setattr(hub.huggingface_hub, "hf_hub_download", download)
        return downloads

    return serve


def test_the_size_is_stated_before_the_download_and_the_import_is_kept(folder, fake_hub):
    (folder / "pytorch_model.bin").touch()
    downloads = fake_hub(folder)
    first = open_model("hf://org/repo").path
    assert downloads[0] == ("config.json", "") and "downloading 0.40 GB" in downloads[1][1]
    assert open_model("hf://org/repo").path == first and len(downloads) == 5


def test_all_the_shards_are_downloaded(tmp_path, fake_hub):
    paths, downloads = tiny.build_shards(tmp_path, "llama"), fake_hub(tmp_path)
    assert open_model(f"hf://org/repo/{paths[1].name}").path == open_model("hf://org/repo").path == paths[0]
    assert [name for name, _ in downloads[:3]] == [path.name for path in paths]
    for name, cause in [
        ("hf://org/repo/other.gguf", "has no file other.gguf"),
        ("hf://org", "not of the form"),
    ]:
        with pytest.raises(StrataError, match=cause):
            open_model(name)
