"""Writing a fitted head as the GGUF that `models/fitted.py` reads."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from jaxtyping import Int

from strata_jax.models import fitted
from strata_jax.models.model import Model
from strata_jax.training.drafts import student
from strata_jax.training.drafts.recipe import Recipe

_STORAGE = gguf.GGMLQuantizationType.Q8_0  # a draft costs what it reads
_BLOCK, _ = gguf.GGML_QUANT_SIZES[_STORAGE]


def write(
    path: Path,
    params: student.Params,
    recipe: Recipe,
    common_tokens: Int[np.ndarray, " n"],
    model: Model,
    model_name: str,
) -> None:
    keys = student.settings(recipe, model.tokens.shape[1]) | {
        "version": fitted.VERSION,
        "model.identity": fitted.identity(model),
        "model.name": model_name,
        "common_tokens": common_tokens.tolist(),
    }
    with contextlib.closing(gguf.GGUFWriter(path, fitted.ARCHITECTURE)) as writer:
        adders: dict[type, Callable[..., None]] = {
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
            list: writer.add_array,
        }
        for key, value in keys.items():
            adders[type(value)](f"{fitted.ARCHITECTURE}.{key}", value)
        for name, floats in params.items():
            array = np.asarray(floats, np.float32)
            if array.ndim == 2 and array.shape[1] % _BLOCK == 0:
                writer.add_tensor(name, gguf.quantize(array, _STORAGE), raw_dtype=_STORAGE)
            else:
                writer.add_tensor(name, array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
