"""The quantized array: GGUF blocks as they lie in the file."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from pallas_kernels.quant import layouts
from pallas_kernels.quant.decoders import QUADS, RUN
from pallas_kernels.quant.formats import Format
from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError

_ALIGNMENT = 64  # on a CPU, `device_put` copies whatever is not aligned to this


class Span(NamedTuple):
    """Where matrices lie within a flat buffer, in words."""

    shape: tuple[int, ...]
    offset: int
    stride: int
    slot: int | None = None  # if given, `data` is a table that has the flat buffer's address here


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _stretches(flat: Array, starts: Int[Array | np.ndarray, "*starts"], size: int) -> Array:
    each = jax.vmap(lambda start: lax.dynamic_slice_in_dim(flat, start, size))(jnp.ravel(starts))
    return each.reshape(*starts.shape, size)


class QuantizedArray(struct.PyTreeNode):
    """An array whose last axis is stored as blocks.

    Public are `shape`, `dtype`, `storage`, `nbytes`, `sharding`, `dequantize`, and indexing its leading axes.

    `data` has the array's leading axes and then a row's words. With a `span`, it is instead a flat
    stretch of a mapped file that holds them. With `planes_of`, matrices of that height and width lie
    in the planes that the GPU kernels read.
    """

    data: Any  # NumPy on the host, JAX on a device
    format: Format = struct.field(pytree_node=False)
    span: Span | None = struct.field(pytree_node=False, default=None)
    planes_of: tuple[int, int] | None = struct.field(pytree_node=False, default=None)

    @property
    def word_shape(self) -> tuple[int, ...]:
        if self.planes_of:
            height, width = self.planes_of
            return (*self.data.shape[:-3], height, self.format.row_bytes(width) // self.format.word.itemsize)
        return self.span.shape if self.span else tuple(self.data.shape)

    @property
    def row_bytes(self) -> int:
        return self.word_shape[-1] * self.format.word.itemsize

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.word_shape[:-1], self.row_bytes // self.format.block_bytes * self.format.block_size)

    @property
    def dtype(self) -> np.dtype:
        """Of what `dequantize` gives."""
        return np.dtype(np.float32)

    @property
    def storage(self) -> str:
        """The GGUF type, such as Q4_K."""
        return self.format.name

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return self.data.sharding

    def __repr__(self) -> str:
        if not hasattr(self.data, "shape"):  # `jax.tree.map` can put anything there
            return f"QuantizedArray({self.storage}, data={self.data!r})"
        return f"QuantizedArray({self.storage}{list(self.shape)})"

    @property
    def nbytes(self) -> int:
        return math.prod(self.word_shape[:-1]) * self.row_bytes

    @property
    def words(self) -> Any:
        if self.planes_of:
            return layouts.from_planes(self.format, self.data, *self.planes_of)
        if not self.span:
            return self.data
        shape, offset, stride, slot = self.span
        assert slot is None, "only the native kernels can follow an address"
        size = math.prod(shape[-2:])
        padded = jnp.pad(self.data[offset:], (0, stride - size))
        return padded.reshape(-1, stride)[:, :size].reshape(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dequantize(), dtype)

    def __getitem__(self, index: Any) -> "QuantizedArray":
        """Index the leading axes."""
        words, parts = self.words, self._index_parts(index)
        if not isinstance(words, np.ndarray) and not is_traced(parts):
            np.broadcast_to(0, (*words.shape[:-1], 1))[parts]  # raises past an end, where JAX would clip
        return QuantizedArray(words[parts], self.format)

    def _index_parts(self, index: Any) -> tuple[Any, ...]:
        parts = index if isinstance(index, tuple) else (index,)
        named = [part for part in parts if part is not None]
        if len(named) >= len(self.word_shape) or any(part is ... for part in parts):
            last = parts[-1]
            if not (last is ... or (isinstance(last, slice) and last == slice(None))):
                raise StrataError(
                    "the last axis of a QuantizedArray is stored in blocks; dequantize it first"
                )
        return tuple(np.array(part) if isinstance(part, list) else part for part in parts)

    def take(self, index: Int[Array, "*index"]) -> "QuantizedArray":
        """Rows of a matrix, or matrices of a stack, without touching the others. An index is clipped to the ends."""
        index = jnp.clip(index, 0, self.shape[0] - 1)
        if self.span:
            _, *item = self.span.shape
            size = math.prod(item)
            starts = self.span.offset + index * (self.span.stride if len(item) > 1 else size)
            words = _stretches(self.data, starts, size)
            return QuantizedArray(words.reshape(*index.shape, *item), self.format)
        if self.planes_of:
            return self._take_planes(index)
        return QuantizedArray(jnp.asarray(self.data)[index], self.format)

    def _take_planes(self, index: Int[Array, "*index"]) -> "QuantizedArray":
        """From flat words, or XLA would transpose the whole array to suit what reads the piece."""
        flat, item = jnp.ravel(self.data), self.data.shape[1:]
        if len(self.shape) > 2:
            words = _stretches(flat, index * math.prod(item), math.prod(item))
            return self.replace(data=words.reshape(*index.shape, *item))
        length, panel = item
        places = (index[..., None] // panel * length + jnp.arange(length)) * panel + index[..., None] % panel
        panels_of_one = jnp.take(flat, places, mode="clip").reshape(-1, length, 1)
        words = layouts.from_planes(self.format, panels_of_one, index.size, self.shape[-1])
        return QuantizedArray(words.reshape(*index.shape, -1), self.format)

    def in_place(self) -> Self:
        """The same host matrices in a form that a CPU device takes without a copy."""
        host: np.ndarray = self.data
        word, before = host.itemsize, host.ctypes.data % _ALIGNMENT
        size = math.prod(host.shape[-2:])
        stride = host.strides[0] // word if host.ndim == 3 and len(host) > 1 else size
        length = before + ((host.size // size - 1) * stride + size) * word
        # The bytes before the start are in the same cache line, and so in the same page.
        memory: Any = (ctypes.c_char * length).from_address(host.ctypes.data - before)
        memory.owner = host
        span = Span(host.shape, offset=before // word, stride=stride)
        return type(self)(np.frombuffer(memory, host.dtype), self.format, span)

    @property
    def planes_shape(self) -> tuple[int, ...]:
        """Of the 32-bit words of `in_planes`."""
        return *self.shape[:-2], *layouts.planes_shape(self.format, *self.shape[-2:])

    def in_planes(self) -> Self:
        """A copy of host matrices."""
        height, width = self.shape[-2:]
        return type(self)(layouts.to_planes(self.format, self.data), self.format, planes_of=(height, width))

    def _quads(self, load: Callable[[Any], Array], *, rows_last: bool = False) -> list[Float[Array, "..."]]:
        """Every fourth weight of a block type, from each of the first four: `(runs, 8)` of them for each row."""
        codebook = jnp.asarray(self.format.codebook)

        def entry(index: Array) -> Array:
            return jnp.take(codebook, index, mode="clip")

        def levels(word: Array, high: Any) -> Array:
            return sum((entry((word >> (4 * high + at)) & 15) & 255) << at for at in (0, 8, 16, 24))  # type: ignore[return-value]

        run, j = np.arange(self.shape[-1] // RUN)[:, None], np.arange(QUADS)
        if rows_last:
            run, j = run[..., None], j[..., None]
        return layouts.gguf_group(self.format, load, layouts.Codebook(entry, levels), run, j >> 2).floats(j)

    def quads(self, rows: Int[Array, "*rows"]) -> list[Float[Array, "*rows runs 8"]]:
        """`_quads` of these rows, through one flat index: a gather along an axis makes XLA transpose the words."""
        words, starts = jnp.ravel(self.words), rows[..., None, None] * self.word_shape[-1]
        return self._quads(lambda i: jnp.take(words, starts + i, mode="clip"))

    def dequantize(self) -> Float[Array, "..."]:
        with jax_settings.usual_types():
            return self._decoded()

    @functools.partial(jax.jit, inline=True)  # step by step, it would take many times the result's memory
    def _decoded(self) -> Float[Array, "..."]:
        words, name = jnp.asarray(self.words), self.format.name
        if name == "F32":
            return lax.bitcast_convert_type(words.reshape(*self.shape, 2), jnp.float32)
        if self.format.is_float:  # one weight in the low bits of each word
            return self.format.decode(words.astype(jnp.int32))[0]
        # XLA folds a bitcast of constants without regard to their layout, and this gather's is transposed:
        # constant words would get the scales of other blocks. Nothing is folded through a barrier.
        words = lax.optimization_barrier(words)
        quads = self._quads(lambda i: jnp.take(words, i, axis=-1, mode="clip"))
        return jnp.stack(quads, axis=-1).reshape(self.shape)

    def transposed(self) -> Float[Array, "K N"]:
        """A matrix's floats. A CPU makes them three times as fast this way round, with a row in each lane."""
        if self.format.is_float:
            return self.dequantize().T
        # By a gather, since XLA would repeat a transpose for each load.
        height, length = self.word_shape
        places = jnp.arange(length)[:, None] + length * jnp.arange(height)
        words = jnp.take(lax.optimization_barrier(jnp.ravel(self.words)), places, mode="clip")
        quads = self._quads(lambda i: jnp.take(words, i[..., 0], axis=0, mode="clip"), rows_last=True)
        return jnp.stack(quads, axis=2).reshape(self.shape[::-1])


def address_table(weights: Sequence[QuantizedArray]) -> UInt32[np.ndarray, " 2*n"]:
    """Where each host array starts. The table keeps them alive, on a CPU device too, which takes it without a copy."""
    memory: Any = (ctypes.c_uint64 * (len(weights) + _ALIGNMENT // 8))()
    memory.owner = weights
    table = np.frombuffer(memory, np.uint64, len(weights), -ctypes.addressof(memory) % _ALIGNMENT)
    table[:] = [weight.data.ctypes.data for weight in weights]
    return table.view(np.uint32)


def is_quantized(node: object) -> bool:
    return isinstance(node, QuantizedArray)
