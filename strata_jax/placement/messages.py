"""A message as bytes: the length of its description, the description in JSON, then the data of each array."""

import dataclasses
import json
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt8

Bytes = UInt8[np.ndarray, " bytes"]
_ALIGNMENT = 16  # enough for any dtype, so that an array can be a view of the bytes
_LENGTH = 8


@dataclasses.dataclass(frozen=True)
class Encoded:
    data: Bytes  # a copy, so the sender may go on to change its arrays
    has_floats: bool


def encode(message: Any) -> Encoded:
    """`message` is dicts, lists and tuples of None, numbers, strings and arrays."""
    arrays: list[np.ndarray] = []

    def describe(value: Any) -> Any:
        if isinstance(value, dict):
            return {"dict": [[key, describe(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return [describe(item) for item in value]
        if isinstance(value, np.ndarray | jax.Array):
            arrays.append(np.asarray(value))
            return {"dtype": _name(value.dtype), "shape": value.shape}
        return value.item() if isinstance(value, np.generic) else value

    description = json.dumps(describe(message)).encode()
    head = np.frombuffer(len(description).to_bytes(_LENGTH, "little") + description, np.uint8)
    parts = []
    for array in [head, *arrays]:
        parts += [array.ravel().view(np.uint8), np.zeros(-array.nbytes % _ALIGNMENT, np.uint8)]
    has_floats = any(array.size and jnp.issubdtype(array.dtype, jnp.inexact) for array in arrays)
    return Encoded(np.concatenate(parts), has_floats)


def decode(data: Bytes) -> Any:
    """Tuples come back as lists, and arrays as views of `data`."""
    end = _LENGTH + int.from_bytes(data[:_LENGTH].tobytes(), "little")

    def build(value: Any) -> Any:
        nonlocal end
        if isinstance(value, list):
            return [build(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "dict" in value:
            return {key: build(item) for key, item in value["dict"]}
        dtype, start = np.dtype(value["dtype"]), end + -end % _ALIGNMENT
        end = start + math.prod(value["shape"]) * dtype.itemsize
        return data[start:end].view(dtype).reshape(value["shape"])

    return build(json.loads(data[_LENGTH:end].tobytes()))


def _name(dtype: np.dtype) -> str:
    if dtype.hasobject or dtype.names:
        raise TypeError(f"an array of {dtype} cannot be sent to another process")
    # bfloat16 and its kin have no code of their own, only a name.
    return dtype.str if dtype.type.__module__ == "numpy" else dtype.name
