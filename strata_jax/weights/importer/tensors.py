"""Llama, Granite and Qwen safetensors to a Q8_0 GGUF, with one tensor in memory at a time.

Whatever in the folder would change ids or logits is applied, or refused by name.
"""

import contextlib
import dataclasses
import functools
import math
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import gguf
import numpy as np
import pydantic
from safetensors import SafetensorError, safe_open

from strata_jax.base.errors import StrataError
from strata_jax.base.files import CACHE_VARIABLE
from strata_jax.base.notices import progress, say
from strata_jax.base.writing import check_room, clear_leftovers, no_room, staged
from strata_jax.weights.importer.config import (
    CONFIG_FILES,
    GraniteMoe,
    Llama3Rope,
    ModelConfig,
    Qwen,
    Qwen2,
    Qwen3,
    add_config,
    read_config,
)
from strata_jax.weights.importer.records import JsonObject, parse, read_optional, unsupported
from strata_jax.weights.importer.tokenizer import (
    TOKENIZER_FILES,
    ImportedTokenizer,
    add_tokenizer,
    read_tokenizer,
)
from strata_jax.weights.model_file import ModelFile, about, open_gguf
from strata_jax.weights.outline import DiskNeed, Outline, outline_gguf

_INDEX = "model.safetensors.index.json"
SIDE_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, _INDEX)  # patterns for all that is read besides the weights

_USUAL_FILES = ("generation_config.json", "tokenizer_config.json")
_WHOLE = "model.safetensors"
_SHARD = re.compile(r"(?P<stem>model-)\d{5}(?P<ending>-of-(?P<count>\d{5})\.safetensors)")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_FLOATS = ("F32", "F16", "BF16", "F64")
_F32 = np.dtype(np.float32)
_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_BLOCK_VALUES, _BLOCK_BYTES = gguf.GGML_QUANT_SIZES[_Q8_0]
_LARGEST_Q8_0 = 127 * float(np.finfo(np.float16).max)  # a block's scale is an F16

_Listing = list[tuple[str, str, tuple[int, ...]]]  # a file's tensors: each one's name, type and shape
_Opener = Callable[[str], contextlib.AbstractContextManager[BinaryIO]]  # of a weight file, by its name


class Tensor(NamedTuple):
    name: str  # in the GGUF
    shape: tuple[int, ...]
    source: str  # "FILE: the tensor NAME", with which an error's sentence begins
    read: Callable[[], np.ndarray]


class _Place(NamedTuple):
    """Where a tensor of Transformers goes in the GGUF."""

    name: str
    shape: tuple[int, ...]
    rotated: bool = False
    required: bool = True


class _Index(JsonObject):
    weight_map: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)


class _Entry(pydantic.BaseModel):
    """A tensor in a file's header. The entry `__metadata__` has neither field."""

    dtype: str = ""
    shape: tuple[int, ...] = ()


_HEADER = pydantic.TypeAdapter(dict[str, _Entry | None])


def _indexed(folder: Path, names: Collection[str]) -> dict[str, str]:
    """The file of each tensor, by the index. As in Transformers, one beside a whole model does not count."""
    files = parse(_Index, read_optional(folder / _INDEX), folder / _INDEX).weight_map
    if odd := [name for name in files.values() if not re.fullmatch(r"[^/]*\.safetensors", name)]:
        raise unsupported(folder / _INDEX, f"the file name {odd[0]!r:.80}")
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


def _read_listing(stream: BinaryIO) -> _Listing:
    """List the tensors from a file's start. The `safetensors` package opens only a whole file on the disk."""
    size = int.from_bytes(stream.read(8), "little")
    if size > _MAX_HEADER_BYTES:
        raise StrataError(f"is damaged: it claims a header of {size:,} bytes")
    try:
        entries = _HEADER.validate_json(stream.read(size))
    except pydantic.ValidationError:
        raise StrataError("has a header that is damaged or cut short") from None
    entries.pop("__metadata__", None)
    return sorted((name, entry.dtype, entry.shape) for name, entry in entries.items() if entry)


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


def _list_tensors(folder: Path, files: list[str], config: ModelConfig, opener: _Opener) -> list[Tensor]:
    """The tensors to write, each checked against the config. Only the files' headers are read."""
    places, width = _places(config), config.model.head_width
    reordered = not isinstance(config.model, Qwen)  # Qwen's GGUFs, too, turn a head's two halves
    found: dict[str, Tensor] = {}
    for file in (folder / name for name in files):
        with about(file.name), opener(file.name) as stream:
            listing = _read_listing(stream)
        for key, dtype, shape in listing:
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


def check_side_files(folder: Path, names: Collection[str]) -> list[str]:
    """Refuse what can be refused before the weights are in `folder`. Returns the names of their files."""
    read_tokenizer(folder, read_config(folder))
    return weight_files(folder, names)


def import_model(folder: Path, names: Collection[str], target: Path) -> ModelFile:
    """Write the model as a GGUF, and map that. `names` are all the files of the folder, or of its repository."""
    config = read_config(folder)
    files = weight_files(folder, names)
    tokenizer = read_tokenizer(folder, config)
    for name in files:
        with _opened(folder / name):  # which finds a file that is cut short, before any long work
            pass
    tensors = _list_tensors(folder, files, config, lambda name: (folder / name).open("rb"))
    clear_leftovers(target.parent)  # a killed import's gigabytes count as room
    check_room(target.parent, sum(map(_stored_bytes, tensors)), CACHE_VARIABLE)
    notices = config.notices + tokenizer.notices
    if unused := [name for name in names if name.endswith(".safetensors") and name not in files]:
        notices.append(f"these files of {folder} are no part of the model: {', '.join(unused)}")
    if absent := [name for name in _USUAL_FILES if name not in names]:
        notices.append(
            f"{folder} has no {' or '.join(absent)}, so the model may lack end tokens or a template"
        )
    for notice in [*notices, f"importing safetensors as Q8_0, once, into {target}"]:
        say(notice)
    with staged(target) as partial:
        try:
            _write_header(partial, config, tokenizer, tensors)
            _append_tensors(partial, tensors)
        except OSError as error:
            raise no_room(target.parent, error.strerror, CACHE_VARIABLE) from None
    return open_gguf(target)


def outline_import(folder: Path, names: Collection[str], target: Path, opener: _Opener) -> Outline:
    """Outline what `import_model` would write. Only the start of each weight file is read, through `opener`."""
    config = read_config(folder)
    tensors = _list_tensors(folder, weight_files(folder, names), config, opener)
    with tempfile.TemporaryDirectory() as scratch:
        header = Path(scratch, target.name)
        _write_header(header, config, read_tokenizer(folder, config), tensors)
        file, unwritten = outline_gguf(header)
        size = header.stat().st_size + sum(need.size for need in unwritten)
    return Outline(dataclasses.replace(file, path=folder), (DiskNeed("import", target.parent, size),))


def _is_quantized(tensor: Tensor) -> bool:
    """Norms and routers stay F32, and so do rows that are not whole blocks."""
    is_router = "ffn_gate_inp" in tensor.name
    return len(tensor.shape) > 1 and not is_router and tensor.shape[-1] % _BLOCK_VALUES == 0


def _stored_bytes(tensor: Tensor) -> int:
    count = math.prod(tensor.shape)
    return count // _BLOCK_VALUES * _BLOCK_BYTES if _is_quantized(tensor) else count * _F32.itemsize


def _write_header(
    path: Path, config: ModelConfig, tokenizer: ImportedTokenizer, tensors: list[Tensor]
) -> None:
    with contextlib.closing(gguf.GGUFWriter(path, config.model.model_type)) as writer:
        add_config(writer, config)
        add_tokenizer(writer, tokenizer)
        for tensor in tensors:
            kind = _Q8_0 if _is_quantized(tensor) else None
            writer.add_tensor_info(tensor.name, tensor.shape, _F32, _stored_bytes(tensor), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _append_tensors(path: Path, tensors: list[Tensor]) -> None:
    """The GGUF writer would use NumPy's `tofile`, which can lose its last bytes to a full disk in silence."""
    with path.open("ab") as file, progress("importing", len(tensors)) as advance:
        for tensor in tensors:
            _align(file)
            file.write(_stored(tensor).data)
            advance(1)
        _align(file)


def _align(file: IO[bytes]) -> None:
    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


@np.errstate(all="ignore")  # what overflows is refused, and what underflows is rightly zero
def _stored(tensor: Tensor) -> np.ndarray:
    values = np.ascontiguousarray(tensor.read(), _F32)
    largest = _LARGEST_Q8_0 if _is_quantized(tensor) else np.finfo(_F32).max
    for extreme in (values.min(), values.max()):
        if np.isnan(extreme) or abs(extreme) > largest:
            raise StrataError(
                f"cannot import {tensor.source} holds {extreme}, which is not finite or too large"
            )
    return gguf.quantize(values, _Q8_0) if _is_quantized(tensor) else values
