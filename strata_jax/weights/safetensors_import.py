"""Llama, Granite and Qwen safetensors to a Q8_0 GGUF, with one tensor in memory at a time.

Whatever in the folder would change ids or logits is applied, or refused by name.
"""

import contextlib
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO

import gguf
import numpy as np

from strata_jax.base.errors import StrataError
from strata_jax.base.notes import progress, say
from strata_jax.base.paths import CACHE_VARIABLE
from strata_jax.base.writing import clear_leftovers, staged
from strata_jax.weights.config_import import CONFIG_FILES, ModelConfig, add_config, read_config
from strata_jax.weights.room import check_room, no_room
from strata_jax.weights.tensor_import import INDEX, Listing, Tensor, list_tensors, weight_files
from strata_jax.weights.tokenizer_import import (
    TOKENIZER_FILES,
    ImportedTokenizer,
    add_tokenizer,
    read_tokenizer,
)

SIDE_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, INDEX)  # as patterns

_USUAL_FILES = ("generation_config.json", "tokenizer_config.json")
_F32 = np.dtype(np.float32)
_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_BLOCK_VALUES, _BLOCK_BYTES = gguf.GGML_QUANT_SIZES[_Q8_0]
_LARGEST_Q8_0 = 127 * float(np.finfo(np.float16).max)  # a block's scale is an F16


def check_side_files(folder: Path, names: Collection[str]) -> list[str]:
    """Refuse what can be refused before the weights are in `folder`. Returns the names of their files."""
    read_tokenizer(folder, read_config(folder))
    return weight_files(folder, names)


def import_model(folder: Path, names: Collection[str], target: Path) -> None:
    """`names` are all the files of the folder, or of the repository that it is a part of."""
    config = read_config(folder)
    files = weight_files(folder, names)
    tokenizer = read_tokenizer(folder, config)
    tensors = list_tensors(folder, files, config)
    clear_leftovers(target.parent)  # a killed import's gigabytes count as room
    check_room(target.parent, sum(map(_stored_bytes, tensors)), CACHE_VARIABLE)
    notices = config.notices + tokenizer.notices
    if strays := [name for name in names if name.endswith(".safetensors") and name not in files]:
        notices.append(f"these files of {folder} are no part of the model: {', '.join(strays)}")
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


def import_header(
    folder: Path, names: Collection[str], target: Path, listed: Callable[[Path], Listing]
) -> None:
    """Write only the header that `import_model` would. The weights need not be in `folder`."""
    config = read_config(folder)
    tensors = list_tensors(folder, weight_files(folder, names), config, listed)
    _write_header(target, config, read_tokenizer(folder, config), tensors)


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
