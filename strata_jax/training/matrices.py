"""Two more kinds of matrix for the differentiable kernels: plain floats, and blocks that stay on the host."""

import dataclasses
import itertools
import weakref
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.formats import FORMATS
from strata_jax.base.errors import StrataError
from strata_jax.ops.quantized import QuantizedArray, is_traced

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


@dataclasses.dataclass(frozen=True)
class _Held:
    """Keeps words alive. Only their shape is part of a program's key."""

    shape: tuple[int, ...]
    words: np.ndarray = dataclasses.field(compare=False)

    def __reduce__(self) -> NoReturn:
        """In another process, their number would name other weights."""
        raise StrataError(
            "weights that are read from the model's file cannot be pickled; dequantize them first"
        )


def _words_of(number: Array) -> np.ndarray:
    words = _host_words.get(np.asarray(number).item(0))  # under `vmap` the number is broadcast
    if words is None:
        raise StrataError("these weights were read from a file that is no longer open")
    return words


def _fetch(number: Array, index: Array) -> np.ndarray:
    return _words_of(number)[np.asarray(index)]


class HostArray(QuantizedArray):
    """Blocks in the mapped file, of which a program fetches only what it takes.

    As a leaf they would be copied to the device whole. So `data` is just their number, and being an operand
    it lets one program serve every layer.
    """

    held: Any = struct.field(pytree_node=False, default=None)

    @classmethod
    def of(cls, weight: QuantizedArray, where: jax.sharding.Sharding) -> Self:
        """`where` is that of the programs that will read it."""
        number = next(_numbers)
        _host_words[number] = weight.data
        placed = jax.device_put(np.int32(number), where)
        return cls(placed, weight.format, held=_Held(weight.word_shape, weight.data))

    @property
    def word_shape(self) -> tuple[int, ...]:
        return self.held.shape

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return jax.sharding.make_single_device_sharding(jax.local_devices(backend="cpu")[0])

    @property
    def words(self) -> Array:
        return self.take(jnp.arange(self.shape[0])).words

    def __getitem__(self, index: Any) -> QuantizedArray:
        parts = self._index_parts(index)
        if not is_traced((self, parts)):
            return QuantizedArray(jnp.asarray(_words_of(self.data)[parts]), self.format)
        if not parts or parts[0] is None or parts[0] is ...:
            return super().__getitem__(parts)
        chosen = jnp.arange(len(self))[parts[0]]
        all_chosen = [slice(None)] * chosen.ndim
        return self.take(chosen)[*all_chosen, *parts[1:]]

    def take(self, index: Int[Array, "*index"]) -> QuantizedArray:
        result = jax.ShapeDtypeStruct((*index.shape, *self.word_shape[1:]), self.format.word)
        index = jnp.clip(index, 0, self.shape[0] - 1)
        words = jax.pure_callback(_fetch, result, self.data, index, vmap_method="broadcast_all")
        return QuantizedArray(words, self.format)
