"""The tensors of a safetensors folder, which must be exactly those that its config calls for."""

# ruff: noqa: RUF012  (pydantic copies defaults)

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from strata_jax.base.errors import StrataError
from strata_jax.weights.config_import import GraniteMoe, ModelConfig, Qwen, Qwen2, Qwen3
from strata_jax.weights.json_import import JsonObject, parse, read_optional, unsupported
from strata_jax.weights.rope_import import Llama3Rope

INDEX = "model.safetensors.index.json"
_WHOLE = "model.safetensors"
_SHARD = re.compile(r"(?P<stem>model-)\d{5}(?P<ending>-of-(?P<count>\d{5})\.safetensors)")
_FLOATS = ("F32", "F16", "BF16", "F64")

Listing = list[tuple[str, str, tuple[int, ...]]]  # a file's tensors: each one's name, type and shape


class Tensor(NamedTuple):
    name: str  # in the GGUF
    shape: tuple[int, ...]
    source: str  # "FILE: the tensor NAME", with which an error's sentence begins
    read: Callable[[], np.ndarray]


class _Place(NamedTuple):
    name: str
    shape: tuple[int, ...]
    rotated: bool = False
    required: bool = True


class _Index(JsonObject):
    weight_map: dict[str, str] = {}


def _indexed(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Each tensor's file. An index that is left beside a whole model does not count, as in Transformers."""
    files = parse(_Index, read_optional(folder / INDEX), folder / INDEX).weight_map
    if odd := [name for name in files.values() if not re.fullmatch(r"[^/]*\.safetensors", name)]:
        raise unsupported(folder / INDEX, f"the file name {odd[0]!r:.80}")
    is_left_over = _WHOLE in names and _WHOLE not in files.values()
    return {} if is_left_over else files


def weight_files(folder: Path, names: Collection[str]) -> list[str]:
    """Which of a repository's files hold the model. Only its index need be in `folder` yet."""
    if adapters := [name for name in names if re.fullmatch(r"adapter_(config|model)\.\w+", name)]:
        raise StrataError(
            f"cannot import {folder}: it has the adapter {adapters[0]}; merge that into the model"
        )
    files = set(_indexed(folder, names).values())
    if not files:
        files = {name for name in names if re.fullmatch(r"model[^/]*\.safetensors", name)} or {_WHOLE}
        if shard := _SHARD.fullmatch(min(files)):
            files |= {f"{shard['stem']}{i + 1:05}{shard['ending']}" for i in range(int(shard["count"]))}
    if missing := files.difference(names):
        raise StrataError(f"cannot import {folder}: the file {min(missing)} is missing")
    return sorted(files)


def _places(config: ModelConfig) -> dict[str, _Place]:
    """Every tensor that Transformers would load, by its name there."""
    model = config.model
    d, hidden = model.hidden_size, model.intermediate_size
    queries, keys = model.num_attention_heads * model.head_width, model.key_heads * model.head_width
    layer = {
        "input_layernorm.weight": _Place("attn_norm.weight", (d,)),
        "post_attention_layernorm.weight": _Place("ffn_norm.weight", (d,)),
        "self_attn.q_proj.weight": _Place("attn_q.weight", (queries, d), rotated=True),
        "self_attn.k_proj.weight": _Place("attn_k.weight", (keys, d), rotated=True),
        "self_attn.v_proj.weight": _Place("attn_v.weight", (keys, d)),
        "self_attn.o_proj.weight": _Place("attn_output.weight", (d, queries)),
    }
    if model.attention_bias or isinstance(model, Qwen2):
        layer |= {
            "self_attn.q_proj.bias": _Place("attn_q.bias", (queries,), rotated=True),
            "self_attn.k_proj.bias": _Place("attn_k.bias", (keys,), rotated=True),
            "self_attn.v_proj.bias": _Place("attn_v.bias", (keys,)),
        }
    if model.attention_bias and not isinstance(model, Qwen2):
        # A Qwen2 that was saved as a Llama lacks it.
        layer["self_attn.o_proj.bias"] = _Place("attn_output.bias", (d,), required=False)
    if isinstance(model, Qwen3):
        layer |= {
            "self_attn.q_norm.weight": _Place("attn_q_norm.weight", (model.head_width,)),
            "self_attn.k_norm.weight": _Place("attn_k_norm.weight", (model.head_width,)),
        }
    if isinstance(model, GraniteMoe):
        experts = model.num_local_experts
        layer |= {
            "block_sparse_moe.router.layer.weight": _Place("ffn_gate_inp.weight", (experts, d)),
            "block_sparse_moe.input_linear.weight": _Place(
                "ffn_gate_up_exps.weight", (experts, 2 * hidden, d)
            ),
            "block_sparse_moe.output_linear.weight": _Place("ffn_down_exps.weight", (experts, d, hidden)),
        }
    else:
        layer |= {
            "mlp.gate_proj.weight": _Place("ffn_gate.weight", (hidden, d)),
            "mlp.up_proj.weight": _Place("ffn_up.weight", (hidden, d)),
            "mlp.down_proj.weight": _Place("ffn_down.weight", (d, hidden)),
        }
    places = {
        "model.embed_tokens.weight": _Place("token_embd.weight", (model.vocab_size, d)),
        "model.norm.weight": _Place("output_norm.weight", (d,)),
        # A head that is there is used even if the config ties it, as in Transformers 5.
        "lm_head.weight": _Place(
            "output.weight", (model.vocab_size, d), required=model.tie_word_embeddings is False
        ),
    }
    for i in range(model.num_hidden_layers):
        for key, place in layer.items():
            places[f"model.layers.{i}.{key}"] = place._replace(name=f"blk.{i}.{place.name}")
    return places


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "numpy") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise StrataError(f"cannot import {file}: it is damaged or cannot be read ({error})") from None


def _read(file: Path, key: str, head_width: int | None) -> np.ndarray:
    with _opened(file) as tensors:  # opened anew, so that pages once read are let go
        x: np.ndarray = tensors.get_tensor(key)
    if head_width:  # GGUF turns neighbouring channels together; these files turn a head's two halves
        x = x.reshape(-1, 2, head_width // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
    return x


def _listed(file: Path) -> Listing:
    with _opened(file) as tensors:
        slices = {key: tensors.get_slice(key) for key in tensors.keys()}  # noqa: SIM118
        return [(key, part.get_dtype(), tuple(part.get_shape())) for key, part in slices.items()]


def _checked(source: str, place: _Place | None, dtype: str, shape: tuple[int, ...]) -> _Place:
    if place is None:
        raise StrataError(f"cannot import {source} is no part of the model that config.json describes")
    if shape != place.shape:
        raise StrataError(
            f"cannot import {source} has the shape {shape}, where config.json calls for {place.shape}"
        )
    if dtype not in _FLOATS:
        raise StrataError(f"cannot import {source} is {dtype}, not one of {', '.join(_FLOATS)}")
    return place


def list_tensors(
    folder: Path, files: list[str], config: ModelConfig, listed: Callable[[Path], Listing] = _listed
) -> list[Tensor]:
    """Reads only the files' headers."""
    places, width = _places(config), config.model.head_width
    reordered = not isinstance(config.model, Qwen)  # Qwen's GGUFs, too, turn a head's two halves
    found: dict[str, Tensor] = {}
    for file in (folder / name for name in files):
        for key, dtype, shape in listed(file):
            if key.endswith("rotary_emb.inv_freq"):  # Transformers, too, makes it from rope_theta
                continue
            source = f"{file}: the tensor {key}"
            if key in found:
                raise StrataError(
                    f"cannot import {source} is there twice; the other is in {found[key].source}"
                )
            place = _checked(source, places.get(key), dtype, shape)
            read = functools.partial(_read, file, key, width if place.rotated and reordered else None)
            found[key] = Tensor(place.name, shape, source, read)
    indexed = _indexed(folder, files)
    for key, place in places.items():
        if key not in found and (place.required or key in indexed):
            raise StrataError(f"cannot import {folder}: its safetensors lack the tensor {key}")
    tensors = list(found.values())
    if isinstance(config.rope, Llama3Rope):
        divisors = functools.partial(config.rope.divisors, width)
        tensors.insert(0, Tensor("rope_freqs.weight", (width // 2,), f"{folder}: its rope scaling", divisors))
    return tensors
