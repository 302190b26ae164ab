"""Tiny models as Transformers would have saved them, and ways to change their files."""

import contextlib
import json
import resource

import ml_dtypes
import numpy as np
import safetensors.numpy

from strata_jax.text.vocabulary import PATTERNS
from tests.support import tiny

CONFIG = {
    "model_type": "granitemoe", "hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 8, "num_experts_per_tok": 3,
    "rms_norm_eps": 1e-5, "rope_theta": 500.0, "max_position_embeddings": 512, "vocab_size": tiny.VOCABULARY,
    "attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.7, "logits_scaling": 4.0,
    "eos_token_id": [tiny.IM_END, tiny.TURN],
}  # fmt: skip
_SIZES = {
    "hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "rms_norm_eps": 1e-6, "max_position_embeddings": 512, "vocab_size": tiny.VOCABULARY,
}  # fmt: skip
_QWEN = _SIZES | {
    "sliding_window": 8,
    "use_sliding_window": False,
    "max_window_layers": 1,
    "use_mrope": False,
}
LLAMA3 = {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}
DENSE = {
    "granite": _SIZES
    | {key: value for key, value in CONFIG.items() if key.endswith(("multiplier", "scaling"))},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 32, "attention_bias": False},
}


def save(folder):
    folder.mkdir(parents=True)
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
        "generation_config.json": {},
        "tokenizer_config.json": {"chat_template": tiny.TEMPLATE},
    }.items():
        (folder / name).write_text(json.dumps(value))
    return folder


def make_dense(folder, name):
    """Puts a model of DENSE beside the tokenizer of a saved folder. Returns its arrays as its GGUF has them."""
    head = DENSE[name].get("head_dim", 16)
    layer = {
        "attn_norm.weight": ("input_layernorm.weight", 64),
        "attn_q.weight": ("self_attn.q_proj.weight", 4 * head, 64),
        "attn_k.weight": ("self_attn.k_proj.weight", 2 * head, 64),
        "attn_v.weight": ("self_attn.v_proj.weight", 2 * head, 64),
        "attn_output.weight": ("self_attn.o_proj.weight", 64, 4 * head),
        "ffn_norm.weight": ("post_attention_layernorm.weight", 64),
        "ffn_gate.weight": ("mlp.gate_proj.weight", 24, 64),
        "ffn_up.weight": ("mlp.up_proj.weight", 24, 64),
        "ffn_down.weight": ("mlp.down_proj.weight", 64, 24),
    }
    if name == "qwen2":
        heights = {"q": 4 * head, "k": 2 * head, "v": 2 * head}
        layer |= {f"attn_{x}.bias": (f"self_attn.{x}_proj.bias", height) for x, height in heights.items()}
    if name == "qwen3":
        layer |= {f"attn_{x}_norm.weight": (f"self_attn.{x}_norm.weight", head) for x in "qk"}
    places = {
        "token_embd.weight": ("model.embed_tokens.weight", tiny.VOCABULARY, 64),
        "output_norm.weight": ("model.norm.weight", 64),
    }
    for i in range(2):
        places |= {
            f"blk.{i}.{key}": (f"model.layers.{i}.{own}", *shape) for key, (own, *shape) in layer.items()
        }
    rng, arrays, saved = np.random.default_rng(0), {}, {}
    for key, (own, *shape) in places.items():
        saved[own] = rng.normal(0, 0.3, shape).astype(ml_dtypes.bfloat16)
        arrays[key] = saved[own].astype(np.float32)
        if name == "granite" and key.endswith(("attn_q.weight", "attn_k.weight")):
            saved[own] = saved[own].reshape(-1, head // 2, 2, 64).swapaxes(1, 2).reshape(shape)
    safetensors.numpy.save_file(saved, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(DENSE[name] | {"model_type": name}))
    return arrays


def edit(path, keys):
    """Sets keys of a JSON file, which need not exist. `model/type` is a key within a key."""
    whole = json.loads(path.read_text()) if path.exists() else {}
    for key, value in keys.items():
        *outer, last = (int(step) if step.isdigit() else step for step in key.split("/"))
        inner = whole
        for step in outer:
            inner = inner[step]
        inner[last] = value
    path.write_text(json.dumps(whole))


def edit_tensors(path, arrays):
    """None takes one out."""
    arrays = (safetensors.numpy.load_file(path) if path.exists() else {}) | arrays
    path.unlink(missing_ok=True)
    safetensors.numpy.save_file({key: array for key, array in arrays.items() if array is not None}, path)


def shard(folder):
    """Into two files with an index. Returns their paths."""
    arrays = safetensors.numpy.load_file(folder / "model.safetensors")
    paths = [folder / f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    files = {key: paths[2 * i // len(arrays)].name for i, key in enumerate(arrays)}
    for path in paths:
        edit_tensors(path, {key: array for key, array in arrays.items() if files[key] == path.name})
    edit(folder / "model.safetensors.index.json", {"weight_map": files})
    (folder / "model.safetensors").unlink()
    return paths


@contextlib.contextmanager
def full_disk(room):
    """No file can grow past `room` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


# Parts of a tokenizer.json.
BYTES = {"type": "ByteLevel", "use_regex": False}
TEXT, BOS = {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "<|bos|>"}}


def split(name, last=BYTES, **keys):
    first = {
        "type": "Split",
        "pattern": {"Regex": PATTERNS[name][0]},
        "behavior": "Isolated",
        "invert": False,
    }
    return {"type": "Sequence", "pretokenizers": [first | keys, last]}


def processor(*single, ids=(tiny.BOS,)):
    return {"type": "TemplateProcessing", "single": single, "special_tokens": {"<|bos|>": {"ids": ids}}}
