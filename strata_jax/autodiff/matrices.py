"""Two more kinds of matrix for the differentiable kernels: plain floats, and blocks that stay on the host."""

import dataclasses
import itertools
import math
import weakref
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.quant.formats import FORMATS
from strata_jax.base.errors import StrataError
from strata_jax.kernels.quantized import QuantizedArray, is_traced

_COMPARED_BYTES = 64 << 20  # at a time
_numbers = itertools.count()
_host_words: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


class FloatMatrix(QuantizedArray):
    """Floats in a quantized array's place. Its `data` has them as they are, so a gradient reaches them."""

    @classmethod
    def of(cls, floats: Float[Array | np.ndarray, "... N K"]) -> Self:
        return cls(floats, FORMATS["F32"])

    @property
    def word_shape(self) -> tuple[int, ...]:
        *lead, width = self.data.shape
        return *lead, self.format.row_bytes(width) // self.format.word.itemsize

    def take(self, index: Int[Array, "*index"]) -> Self:
        return self.of(jnp.take(self.data, index, axis=0, mode="clip"))

    def dequantize(self) -> Float[Array, "..."]:
        return jnp.asarray(self.data, jnp.float32)


class _Held:
    """Words on the host, and the number by which programs ask for them. Equal words make equal programs."""

    def __init__(self, words: np.ndarray) -> None:
        self.words, self.number = words, next(_numbers)
        self._compared = {self.number: True}  # comparing reads them all, so it is done once for each pair
        _host_words[self.number] = words

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Held) or other.words.shape != self.words.shape:
            return False
        if other.number not in self._compared:
            count = math.ceil(self.words.nbytes / _COMPARED_BYTES)
            pieces = (np.array_split(held.words, count) for held in (self, other))
            self._compared[other.number] = all(map(np.array_equal, *pieces))
        return self._compared[other.number]

    def __hash__(self) -> int:
        return hash(self.words.shape)

    def __repr__(self) -> str:
        """JAX prints it when two trees differ."""
        return f"<host weights {self.number}>"


@dataclasses.dataclass(frozen=True)
class _Shaped:
    """Keeps words alive. Only their shape is part of a program's key."""

    shape: tuple[int, ...]
    held: _Held = dataclasses.field(compare=False)


def _words_of(number: Array) -> np.ndarray:
    words = _host_words.get(np.asarray(number).item(0))  # under `vmap` the number is broadcast
    if words is None:
        raise StrataError("these weights were read from a file that is no longer open")
    return words


def _fetch(number: Array, index: Array) -> np.ndarray:
    return _words_of(number)[np.asarray(index)]


class FetchedArray(QuantizedArray):
    """A `HostArray` as the steps of `forward` take it.

    `data` is just the number of the words. Being an operand, it lets one program serve every layer.
    """

    shaped: Any = struct.field(pytree_node=False, default=None)

    @property
    def word_shape(self) -> tuple[int, ...]:
        return self.shaped.shape

    @property
    def words(self) -> Array:
        return self.take(jnp.arange(self.shape[0])).words

    def take(self, index: Int[Array, "*index"]) -> QuantizedArray:
        result = jax.ShapeDtypeStruct((*index.shape, *self.word_shape[1:]), self.format.word)
        index = jnp.clip(index, 0, self.shape[0] - 1)
        words = jax.pure_callback(_fetch, result, self.data, index, vmap_method="broadcast_all")
        return QuantizedArray(words, self.format)


class HostArray(QuantizedArray):
    """Blocks on the host, of which a program fetches only what it takes.

    `data` is all of them, so whatever saves a pytree's leaves saves them. Programs read `held` in its place, and
    `jax.jit` does not copy an argument that is unused.
    """

    held: Any = struct.field(pytree_node=False, default=None)

    def __post_init__(self) -> None:
        """A tree that is rebuilt with other words, as by a restore, must be read from those."""
        if not isinstance(self.data, np.ndarray | jax.Array) or is_traced(self.data):
            return
        before = self.held.words if self.held else self.data
        are_words = (self.data.shape, self.data.dtype) == (before.shape, before.dtype)
        if not self.held or (are_words and self.data is not before):
            object.__setattr__(self, "held", _Held(np.asarray(self.data)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the number, which would name other words in another process."""
        return type(self), (self.data, self.format)

    @classmethod
    def of(cls, weight: QuantizedArray) -> Self:
        return cls(weight.data, weight.format)

    def fetched(self) -> FetchedArray:
        shaped = _Shaped(self.held.words.shape, self.held)
        return FetchedArray(np.int32(self.held.number), self.format, shaped=shaped)

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return jax.sharding.make_single_device_sharding(jax.local_devices(backend="cpu")[0])

    @property
    def words(self) -> Any:
        return self.fetched().words if is_traced(self) else self.held.words

    def __getitem__(self, index: Any) -> QuantizedArray:
        parts = self._index_parts(index)
        if not is_traced((self, parts)):
            return QuantizedArray(jnp.asarray(self.held.words[parts]), self.format)
        if not parts or parts[0] is None or parts[0] is ...:
            return self.fetched()[parts]
        chosen = jnp.arange(len(self))[parts[0]]
        all_chosen = [slice(None)] * chosen.ndim
        return self.take(chosen)[*all_chosen, *parts[1:]]

    def take(self, index: Int[Array, "*index"]) -> QuantizedArray:
        return self.fetched().take(index)

    def dequantize(self) -> Float[Array, "..."]:
        """Not through `held`, or each layer's would be compiled apart."""
        return QuantizedArray(self.words, self.format).dequantize()
