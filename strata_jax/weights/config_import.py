"""A Transformers model's `config.json` and `generation_config.json`: what is applied, and what is refused."""

# ruff: noqa: RUF012  (pydantic copies defaults)

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

import gguf
from pydantic import Field

from strata_jax.base.errors import StrataError
from strata_jax.weights.generation_import import Decoding, add_decoding
from strata_jax.weights.json_import import (
    JsonObject,
    Positive,
    Several,
    Size,
    is_there,
    parse,
    read_object,
    read_optional,
    unsupported,
)
from strata_jax.weights.rope_import import ROPES, Rope

CONFIG_FILES = ("config.json", "generation_config.json")

# Keys that would change the result, with the one value at which they do not.
_PLAIN_DECODING = dict.fromkeys([
    "bad_words_ids", "begin_suppress_tokens", "force_words_ids", "forced_bos_token_id", "forced_decoder_ids",
    "forced_eos_token_id", "sequence_bias", "stop_strings",
])  # fmt: skip
_PLAIN_MODEL = {
    "attention_chunk_size": None, "attention_multiplier": None, "attn_logit_softcapping": None,
    "clip_qkv": None, "compression_config": None, "embedding_multiplier": 1, "final_logit_softcapping": None,
    "is_causal": True, "logits_scaling": 1, "mlp_bias": False, "partial_rotary_factor": 1, "per_layer_config": None,
    "position_embedding_type": "rope", "quantization": None, "quantization_config": None, "residual_multiplier": 1,
    "rope_interleaved": False, "shared_intermediate_size": 0, "transformers_weights": None,
    "use_mrope": False,
}  # fmt: skip
# Keys for training, padding and bookkeeping.
_HARMLESS = {
    "attention_dropout", "cache_implementation", "dtype", "initializer_range", "is_llama_config",
    "max_length", "output_attentions", "output_hidden_states", "output_router_logits", "pad_token_id",
    "pretraining_tp", "return_dict", "router_aux_loss_coef", "torch_dtype", "transformers.js_config",
    "transformers_version", "use_cache",
}  # fmt: skip


class _Generation(JsonObject):
    bos_token_id: Several[int] = []
    eos_token_id: Several[int] = []


class _Llama(_Generation):
    model_type: str
    architectures: Several[str] = []
    auto_map: dict[str, Any] | None = None
    num_hidden_layers: Annotated[int, Field(ge=1, le=2**12)]
    vocab_size: Annotated[int, Field(ge=1, le=2**21)]
    max_position_embeddings: Size
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: Annotated[float, Field(ge=0, le=1e30)]
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool | None = None
    tie_word_embeddings: bool | None = None
    sliding_window: int | None = None
    use_sliding_window: bool | None = None
    layer_types: Several[Literal["full_attention"]] = []
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    original_max_position_embeddings: Size | None = None

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def window(self) -> int | None:
        return None if self.use_sliding_window is False else self.sliding_window


class Granite(_Llama):
    attention_multiplier: Positive
    embedding_multiplier: Positive
    residual_multiplier: Positive
    logits_scaling: Positive


class GraniteMoe(Granite):
    num_local_experts: Size
    num_experts_per_tok: Size


class Qwen(_Llama):
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # the layers before this one never slide

    @property
    def window(self) -> int | None:
        """These configs state a window whether it is used or not."""
        slides = self.use_sliding_window and self.max_window_layers < self.num_hidden_layers
        return self.sliding_window if slides else None


class Qwen2(Qwen):
    """Its queries, keys and values always have biases, and its output has none."""


class Qwen3(Qwen):
    """It norms each head of the queries and keys."""

    head_dim: Size | None = 128


_ARCHITECTURES: dict[str, type[_Llama]] = {
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "llama": _Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    model: _Llama
    rope: Rope
    context: int
    bos_ids: list[int]
    end_ids: list[int]
    decoding: Decoding
    notices: list[str]


def read_config(folder: Path) -> ModelConfig:
    path, generation_path = (folder / name for name in CONFIG_FILES)
    keys = read_object(path)
    model = parse(_choose(path, "model_type", keys.get("model_type"), _ARCHITECTURES), keys, path)
    generation_keys = read_optional(generation_path)
    generation = parse(_Generation, generation_keys, generation_path)
    applied = _HARMLESS | Decoding.model_fields.keys()
    # As in Transformers, config.json says how to decode only if the other file is absent.
    if is_there(generation_path):
        decoding, harmless = parse(Decoding, generation_keys, generation_path), _HARMLESS
    else:
        decoding, harmless = parse(Decoding, keys, path), applied
    notices = model.check_other_keys(path, only=_PLAIN_MODEL | _PLAIN_DECODING, harmless=harmless)
    notices += generation.check_other_keys(generation_path, only=_PLAIN_DECODING, harmless=applied)
    if {"AutoConfig", "AutoModelForCausalLM"} & (model.auto_map or {}).keys():
        raise unsupported(path, "an auto_map with custom code")
    if model.architectures and not any(name.endswith("ForCausalLM") for name in model.architectures):
        notices.append(f"{path} is for {model.architectures[0]}, and is run as a causal language model")
    if model.head_width % 2 or not model.head_width:
        raise unsupported(path, f"a head_dim of {model.head_width}")
    rope = _read_rope(model, path)
    context = rope.context(model.max_position_embeddings)
    if model.window and model.window < context:
        raise unsupported(path, f"sliding_window {model.window}")
    return ModelConfig(
        model=model,
        rope=rope,
        context=context,
        bos_ids=generation.bos_token_id + model.bos_token_id,
        end_ids=generation.eos_token_id + model.eos_token_id,
        decoding=decoding,
        notices=notices,
    )


def _choose(path: Path, key: str, value: Any, kinds: dict[str, Any]) -> Any:
    if not isinstance(value, str) or value not in kinds:
        raise StrataError(
            f"cannot import {path} with {key} {value!r:.80}, only {', '.join(kinds)}; use a GGUF"
        )
    return kinds[value]


def _read_rope(model: _Llama, path: Path) -> Rope:
    """Transformers 4 writes `rope_theta` and `rope_scaling`, and 5 writes `rope_parameters`."""
    older, newer = model.rope_scaling or {}, model.rope_parameters or {}
    if clashes := [key for key in older if newer.get(key, older[key]) != older[key]]:
        raise StrataError(f"cannot import {path}: rope_scaling and rope_parameters differ in {clashes[0]}")
    keys = {"rope_theta": model.rope_theta} | newer | older
    if model.original_max_position_embeddings:
        keys["original_max_position_embeddings"] = model.original_max_position_embeddings
    older_name = keys.pop("type", "default")
    name = keys.pop("rope_type", older_name)
    if name == "yarn":
        keys.setdefault("original_max_position_embeddings", model.max_position_embeddings)
    rope: Rope = parse(_choose(path, "rope scaling", name, ROPES), keys, path)
    if flaw := rope.flaw(model.head_width):
        raise unsupported(path, flaw)
    return rope


def add_config(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    model = config.model
    writer.add_block_count(model.num_hidden_layers)
    writer.add_context_length(config.context)
    writer.add_embedding_length(model.hidden_size)
    writer.add_feed_forward_length(model.intermediate_size)
    writer.add_head_count(model.num_attention_heads)
    writer.add_head_count_kv(model.key_heads)
    writer.add_key_length(model.head_width)
    writer.add_value_length(model.head_width)
    config.rope.add_to(writer)
    writer.add_layer_norm_rms_eps(model.rms_norm_eps)
    add_decoding(writer, config.decoding, model.vocab_size)
    if isinstance(model, GraniteMoe):
        writer.add_expert_count(model.num_local_experts)
        writer.add_expert_used_count(model.num_experts_per_tok)
    if isinstance(model, Granite):
        writer.add_attention_scale(model.attention_multiplier)
        writer.add_embedding_scale(model.embedding_multiplier)
        writer.add_residual_scale(model.residual_multiplier)
        writer.add_logit_scale(model.logits_scaling)
