"""Granite-MoE and Llama safetensors to a Q8_0 GGUF, with one tensor in memory at a time."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from safetensors import SafetensorError, safe_open

from strata_jax.base.errors import StrataError
from strata_jax.base.notes import progress, say
from strata_jax.base.writing import staged
from strata_jax.weights.tokenizer_import import add_tokenizer, read_json

_ARCHITECTURES = ("granitemoe", "llama")
_SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}
_F32 = np.dtype(np.float32)
_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_BLOCK_VALUES, _BLOCK_BYTES = gguf.GGML_QUANT_SIZES[_Q8_0]
_KEY = re.compile(r"(?:model\.layers\.(?P<layer>\d+)\.)?(?P<module>.*)\.(?P<parameter>weight|bias)")


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @property
    def quantized(self) -> bool:
        """Norms and routers stay F32, and so do rows that are not whole blocks."""
        return len(self.shape) > 1 and "ffn_gate_inp" not in self.name and self.shape[-1] % _BLOCK_VALUES == 0


def is_needed(name: str) -> bool:
    return name in _SIDE_FILES or re.fullmatch(r"model[^/]*\.safetensors", name) is not None


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {"rope_type": rope.get("type", "default")} | rope


def check_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    for key, value, allowed in [
        ("model_type", config.get("model_type"), _ARCHITECTURES),
        ("rope scaling", _rope(config)["rope_type"], ("default", "llama3")),
        ("hidden_act", config.get("hidden_act", "silu"), ("silu",)),
        ("quantization", (config.get("quantization_config") or {}).get("quant_method", "none"), ("none",)),
    ]:
        if value not in allowed:
            raise StrataError(
                f"cannot import safetensors with {key} {value!r}, only {' or '.join(allowed)}; use a GGUF"
            )
    return config


def _head_width(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _add_metadata(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(_head_width(config))
    writer.add_value_length(_head_width(config))
    writer.add_rope_freq_base(_rope(config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _llama3_divisors(rope: dict[str, Any], width: int) -> np.ndarray:
    """Slow rotations are divided by `factor`, fast ones kept, and those between blended."""
    turns = (
        rope["original_max_position_embeddings"]
        * rope["rope_theta"] ** (-np.arange(0, width, 2) / width)
        / math.tau
    )
    kept = np.clip(
        (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1
    )
    return 1 / ((1 - kept) / rope["factor"] + kept)


def _read(file: Path, key: str, head_width: int | None) -> np.ndarray:
    with safe_open(file, "numpy") as tensors:  # opened anew, so that pages once read are let go
        x: np.ndarray = tensors.get_tensor(key)
    if head_width:  # GGUF turns neighbouring channels together; these files turn a head's two halves
        x = x.reshape(-1, 2, head_width // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
    return x


def _tensors(folder: Path, config: dict[str, Any]) -> Iterator[_Tensor]:
    width = _head_width(config)
    if (rope := _rope(config))["rope_type"] == "llama3":
        yield _Tensor("rope_freqs.weight", (width // 2,), functools.partial(_llama3_divisors, rope, width))
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "numpy") as tensors:
            shapes = {key: tuple(tensors.get_slice(key).get_shape()) for key in tensors.keys()}  # noqa: SIM118
        for key, shape in shapes.items():
            if key.endswith("rotary_emb.inv_freq"):  # follows from rope_theta
                continue
            match = _KEY.fullmatch(key)
            if not match or match["module"] not in _NAMES:
                raise StrataError(f"cannot import {file}: the tensor {key} is not known")
            role = _NAMES[match["module"]]
            prefix = f"blk.{match['layer']}." if match["layer"] else ""
            read = functools.partial(_read, file, key, width if role in ("attn_q", "attn_k") else None)
            yield _Tensor(f"{prefix}{role}.{match['parameter']}", shape, read)


def import_model(folder: Path, target: Path) -> None:
    config = check_config(folder)
    say(f"importing safetensors as Q8_0, once, into {target}")
    with (
        staged(target) as partial,
        contextlib.closing(gguf.GGUFWriter(partial, config["model_type"])) as writer,
    ):
        try:
            _add_metadata(writer, config)
            add_tokenizer(writer, folder, config)
            tensors = list(_tensors(folder, config))
        except KeyError as error:
            raise StrataError(f"cannot import {folder}: its JSON files lack {error}") from None
        except SafetensorError as error:
            raise StrataError(f"cannot import {folder}: a safetensors file is damaged ({error})") from None
        for tensor in tensors:
            count = math.prod(tensor.shape)
            if tensor.quantized:
                size = count // _BLOCK_VALUES * _BLOCK_BYTES
                writer.add_tensor_info(tensor.name, tensor.shape, _F32, size, _Q8_0)
            else:
                writer.add_tensor_info(tensor.name, tensor.shape, _F32, count * _F32.itemsize)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress("importing", len(tensors)) as advance:
            for tensor in tensors:
                values = tensor.read().astype(np.float32)
                writer.write_tensor_data(gguf.quantize(values, _Q8_0) if tensor.quantized else values)
                advance(1)
