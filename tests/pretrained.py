"""The tiny Granite as Transformers would have saved it, and ways to change its files."""

import contextlib
import json
import resource

import ml_dtypes
import numpy as np
import safetensors.numpy

from tests import tiny

CONFIG = {
    "model_type": "granitemoe", "hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 8, "num_experts_per_tok": 3,
    "rms_norm_eps": 1e-5, "rope_theta": 500.0, "max_position_embeddings": 512, "vocab_size": tiny.VOCABULARY,
    "attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.7, "logits_scaling": 4.0,
    "eos_token_id": [tiny.IM_END, tiny.TURN],
}  # fmt: skip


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
