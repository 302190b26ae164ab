"""A model as a GGUF file, or as the engine would read that file."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bench.synthetic.matrices import filled
from bench.synthetic.shape import Shape, metadata
from bench.synthetic.tensors import tensors
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.models.model import Model
from strata_jax.models.registry import read_model
from strata_jax.weights.model_file import ModelFile

_KINDS = gguf.GGUFValueType
_SCALARS = {bool: _KINDS.BOOL, int: _KINDS.UINT32, float: _KINDS.FLOAT32, str: _KINDS.STRING}


def write(
    path: Path,
    keys: Mapping[str, Any],
    arrays: Mapping[str, QuantizedArray | None],
    *,
    only_header: bool = False,
) -> Path:
    """A key or tensor that is None is left out. Hollow tensors are filled one at a time, as they are written."""
    present = {name: array for name, array in arrays.items() if array is not None}
    rng = np.random.default_rng(0)
    with contextlib.closing(gguf.GGUFWriter(path, "")) as writer:
        writer.kv_data[0].clear()
        for key, value in keys.items():
            if isinstance(value, np.ndarray):
                writer.add_key_value(key, value.tolist(), _KINDS.ARRAY, _KINDS.UINT64)
            elif isinstance(value, list):
                writer.add_array(key, value)
            elif value is not None:
                writer.add_key_value(key, value, _SCALARS[type(value)])
        for name, array in present.items():
            # As int8, the bytes pass the writer's table of types, which lacks Q2_0.
            type_id: Any = array.format.type_id
            writer.add_tensor_info(name, array.shape, np.dtype(np.int8), array.nbytes, type_id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for array in () if only_header else present.values():
            writer.write_tensor_data(np.ascontiguousarray(filled(rng, array).data).view(np.int8))
    return path


def build(path: Path, shape: Shape) -> Path:
    return write(path, metadata(shape), tensors(shape))


def unwritten(shape: Shape) -> Model:
    """The model that the engine would read from this shape's file. Hollow tensors stay hollow."""
    return read_model(ModelFile(Path(shape.arch), metadata(shape), tensors(shape)))
