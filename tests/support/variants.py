"""The tiny models in the other forms that real files have. Each function gives a file's keys and tensors."""

import numpy as np

from tests.support import tiny

LAST = 4  # positions of the prompt whose logits are stored
VARIANTS = {}


def variant(function):
    VARIANTS[function.__name__] = function
    return function


def start(name, **keys):
    """The keys are given without their architecture."""
    shape = tiny.SHAPES[name]
    own = {f"{shape.arch}.{key}": value for key, value in keys.items()}
    return tiny.metadata(shape) | own, tiny.tensors(shape)


def values(array):
    return array.data.view(np.float32)


def random(*shape):
    return tiny.as_f32(np.random.default_rng(shape).normal(0, shape[-1] ** -0.5, shape))


def with_scales(name, *parts):
    """As NVFP4 and FP8 files have them, beside the scales that are only for inputs in FP8."""
    keys, arrays = start(name)
    rng = np.random.default_rng(0)
    for key, array in list(arrays.items()):
        stem = key.removesuffix(".weight")
        if stem.rpartition(".")[2] in parts:
            count = array.shape[:-2] or (1,)
            arrays[f"{stem}.scale"] = tiny.as_f32(rng.uniform(0.5, 1.5, count))
            arrays[f"{stem}.input_scale"] = tiny.as_f32(np.full(count, 3))
    return keys, arrays


ATTENTION = "attn_q", "attn_k", "attn_v", "attn_output"
NETWORKS = [f"ffn_{part}{kind}" for part in ("gate", "up", "down") for kind in ("", "_shexp", "_exps")]


@variant
def scaled_hybrid():
    delta = "attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha", "ssm_out"
    return with_scales("qwen35moe", "output", *ATTENTION, *NETWORKS, *delta)


@variant
def scaled_with_biases():
    return with_scales("qwen2", *ATTENTION, *NETWORKS)


@variant
def scaled_ngrams():
    keys, arrays = start("qwen4exp")
    return keys, arrays | {"per_layer_token_embd.scale": tiny.as_f32([0.4])}


@variant
def linear_scaling():
    return start("qwen3", **{"rope.scaling.factor": 4.0, "rope.scaling.attn_factor": 1.3})


@variant
def cancelled_scaling():
    return start("qwen2", **{"rope.scaling.type": "none"})


@variant
def no_positions():
    return start("granite", **{"rope.scaling.finetuned": False})


@variant
def unrounded_yarn():
    """llama.cpp rounds it all the same."""
    return start("gpt-oss", **{"rope.scaling.yarn_truncate": False})


@variant
def own_window_pattern():
    return start("gpt-oss", **{"attention.sliding_window_pattern": [False, True], "rope.freq_base_swa": 50.0})


@variant
def early_qwen3next():
    keys, arrays = start("qwen3next")
    height = sum(arrays.pop(f"blk.0.{name}.weight").shape[0] for name in ("attn_qkv", "attn_gate"))
    return keys, arrays | {"blk.0.ssm_in.weight": random(height, tiny.SHAPES["qwen3next"].d)}


@variant
def dense_gemma():
    keys, arrays = start("gemma4", expert_count=None, expert_used_count=None)
    of_experts = "_exps", "gate_inp", "norm_1", "norm_2"
    return keys, {
        name: array for name, array in arrays.items() if not any(part in name for part in of_experts)
    }


@variant
def early_deepseek():
    """Whole `attn_kv_b`, a softmax with no bias, groups or normalizing, and YaRN with no multiplier of its own."""
    s = tiny.SHAPES["deepseek2"]
    absent = "attention.key_length_mla", "attention.value_length_mla", "rope.scaling.yarn_log_multiplier"
    absent += "expert_gating_func", "expert_weights_norm", "expert_group_count", "expert_group_used_count"
    heads = {
        "attention.key_length": s.head,
        "attention.value_length": s.value,
        "attention.head_count_kv": s.heads,
    }
    keys, arrays = start(
        "deepseek2", **dict.fromkeys(absent), **heads, block_count=2, nextn_predict_layers=None
    )
    dropped = "blk.2.", "attn_k_b", "attn_v_b", "exp_probs_b"
    arrays = {name: array for name, array in arrays.items() if not any(part in name for part in dropped)}
    whole = random(s.heads * (s.head - s.turned + s.value), s.latent)
    return keys, arrays | {f"blk.{layer}.attn_kv_b.weight": whole for layer in range(s.layers)}
