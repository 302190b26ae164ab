"""The quantized array, which is GGUF blocks and their format; and `Matrix`, which is all that a layer knows of one."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.quant import layouts
from pallas_kernels.quant.decoders import QUADS, RUN, Group
from pallas_kernels.quant.formats import FORMATS, Format
from strata_jax.base import jax_settings, struct
from strata_jax.base.errors import StrataError

ALIGNMENT = 64  # on a CPU, `device_put` copies whatever is not aligned to this many bytes

_FLOAT_FORMATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def static(**options: Any) -> Any:
    """Declare a field that is part of a program, and not of its operands."""
    return struct.field(pytree_node=False, **options)


def named(name: str, **options: Any) -> Any:
    """Declare the word that a field adds to a weight's public name, where that is not the field's own."""
    return struct.field(metadata={"name": name}, **options)


def inline(**options: Any) -> Any:
    """Declare a field that adds nothing to a weight's public name, as `weight` does not in `mixer.q`."""
    return named("", **options)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def slices(flat: Array, starts: Int[Array, "*starts"], size: int) -> Array:
    """Gather `size` consecutive items from each start."""
    each = jax.vmap(lambda start: lax.dynamic_slice_in_dim(flat, start, size))(jnp.ravel(starts))
    return each.reshape(*starts.shape, size)


class Matrix:
    """A matrix of shape (outputs, inputs), or a stack of them, in whatever form its kernel set keeps it.

    A model is read with `QuantizedArray`s, and a kernel set may turn those into pytrees of its own. Layers only
    hand them to `Kernels`.
    """

    format: Format
    holds_blocks: ClassVar[bool] = True  # if not, it only points to them, and XLA cannot read it

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @classmethod
    def of(cls, weight: "QuantizedArray") -> "Matrix":
        """Bring blocks on the host into this form."""
        raise NotImplementedError

    def as_blocks(self) -> "QuantizedArray":
        """Return the same weights in the order of a GGUF file."""
        raise NotImplementedError

    def take(self, index: Int[Array, "*index"]) -> "Matrix":
        """Gather rows of a matrix, or matrices of a stack, without reading the others. Indices are clipped."""
        raise NotImplementedError

    def dequantize(self) -> Float[Array, "..."]:
        return self.as_blocks().dequantize()

    def transposed(self) -> Float[Array, "K N"]:
        """Return a single matrix as floats, with inputs before outputs."""
        return self.as_blocks().transposed()

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.shape[-1])

    @property
    def word_shape(self) -> tuple[int, ...]:
        """The shape of its blocks, as words of `format.word`."""
        return *self.shape[:-1], self.row_bytes // self.format.word.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray(Matrix):
    """An array whose last axis is stored as blocks, just as in a GGUF file.

    Public are `shape`, `dtype`, `storage`, `nbytes`, `sharding`, `dequantize`, and indexing its leading axes.

    It is a pytree with one leaf, `data`: a NumPy or JAX array with the leading axes, and then a row's words. The
    leaf's key is the storage type, so a checkpoint says how its words are to be read.
    """

    data: Any
    format: Format
    # What an engine made of these blocks on its devices. It is no part of the value, and no copy inherits it.
    placed: Matrix | None = dataclasses.field(default=None, init=False, repr=False)

    @classmethod
    def of(cls, weight: "QuantizedArray") -> "QuantizedArray":
        return weight

    @classmethod
    def of_floats(cls, floats: np.ndarray) -> Self:
        """Store floats as F16 or BF16 if that is their type, and otherwise as F32."""
        if floats.dtype.name not in _FLOAT_FORMATS:
            floats = floats.astype(np.float32)
        format = FORMATS[_FLOAT_FORMATS[floats.dtype.name]]
        return cls(np.ascontiguousarray(floats).view(format.word), format)

    def replace(self, *, data: Any) -> Self:
        return type(self)(data, self.format)

    def placed_as(self, placed: Matrix) -> Self:
        """Return the same blocks, with a note of where and in what form an engine has them."""
        noted = self.replace(data=self.data)
        object.__setattr__(noted, "placed", placed)
        return noted

    def tree_flatten(self) -> tuple[tuple[Any], Format]:
        return (self.data,), self.format

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Format]:
        return [(jax.tree_util.DictKey(self.storage), self.data)], self.format

    @classmethod
    def tree_unflatten(cls, format: Format, children: Any) -> Self:
        (data,) = children
        return cls(data, format)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data, self.format)

    @property
    def shape(self) -> tuple[int, ...]:
        *lead, words = self.data.shape
        return *lead, words * self.format.word.itemsize // self.format.block_bytes * self.format.block_size

    @property
    def dtype(self) -> np.dtype:
        """The type that `dequantize` gives."""
        return np.dtype(np.float32)

    @property
    def storage(self) -> str:
        """The GGUF type, such as Q4_K."""
        return self.format.name

    @property
    def sharding(self) -> jax.sharding.Sharding:
        """Where it is computed with. For blocks that stay on the host, that is the first CPU device."""
        (array,) = jax.tree.leaves(self.placed or self)
        if isinstance(array, np.ndarray):
            return jax.sharding.make_single_device_sharding(jax.local_devices(backend="cpu")[0])
        return array.sharding

    def __repr__(self) -> str:
        if not getattr(self.data, "shape", None):  # `jax.tree.map` can put anything there
            return f"QuantizedArray({self.storage}, data={self.data!r})"
        return f"QuantizedArray({self.storage}{list(self.shape)})"

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.dequantize(), dtype, copy=copy or None)

    def __getitem__(self, index: Any) -> Self:
        """Index the leading axes."""
        is_on_host = isinstance(index, np.ndarray) and isinstance(self.data, np.ndarray)
        # Every step does this, and it needs no check.
        if is_on_host and index.dtype.kind == "i" and self.data.ndim > 1:
            return self.replace(data=self.data[index])
        parts = index if isinstance(index, tuple) else (index,)
        if sum(part is not None for part in parts) >= self.data.ndim or any(part is ... for part in parts):
            last = parts[-1]
            if not (last is ... or (isinstance(last, slice) and last == slice(None))):
                raise StrataError(
                    "the last axis of a QuantizedArray is stored in blocks; dequantize it first"
                )
        parts = tuple(np.array(part) if isinstance(part, list) else part for part in parts)
        if is_traced(parts):
            return self.replace(data=jnp.asarray(self.data)[parts])
        if not isinstance(self.data, np.ndarray):
            np.broadcast_to(0, (*self.shape[:-1], 1))[parts]  # raises past an end, where JAX would clip
        return self.replace(data=self.data[parts])

    def as_blocks(self) -> Self:
        return self

    def take(self, index: Int[Array, "*index"]) -> Self:
        return self.replace(data=jnp.take(self.data, index, axis=0, mode="clip"))

    def _group(self, load: Callable[[Any], Array], *, rows_last: bool = False) -> tuple[Group, np.ndarray]:
        """Decode the group of each of a row's `(runs, 8)` quads. Returns those, and the quads' numbers."""
        codebook = jnp.asarray(self.format.codebook)

        def entry(index: Array) -> Array:
            return jnp.take(codebook, index, mode="clip")

        def levels(word: Array, high: Any) -> Array:
            return sum((entry((word >> (4 * high + at)) & 15) & 255) << at for at in (0, 8, 16, 24))  # type: ignore[return-value]

        run, j = np.arange(self.shape[-1] // RUN)[:, None], np.arange(QUADS)
        if rows_last:
            run, j = run[..., None], j[..., None]
        return layouts.gguf_group(self.format, load, layouts.Codebook(entry, levels), run, j >> 2), j

    def _quads(self, load: Callable[[Any], Array], *, rows_last: bool = False) -> list[Float[Array, "..."]]:
        """Decode four arrays of `(runs, 8)` weights for each row. Array i has weights i, i + 4 and so on."""
        group, j = self._group(load, rows_last=rows_last)
        return group.floats(j)

    @jax.jit
    def groups(
        self,
    ) -> tuple[Int[Array, "... groups size"], Float[Array, "... groups"], Float[Array, "... groups"] | None]:
        """Decode a block type to each group's codes, scale and offset. A weight is `scale * code + offset`."""
        words = lax.optimization_barrier(self.data)
        group, j = self._group(lambda i: jnp.take(words, i, axis=-1, mode="clip"))
        quads, shape = group.codes(j), (*self.shape[:-1], -1, self.format.group)

        def of_groups(values: Array) -> Array:
            return jnp.broadcast_to(values, quads.shape).reshape(*shape[:-1], shape[-1] // 4)[..., 0]

        scales, offsets = jax.tree.map(of_groups, (group.scale, group.offset))
        return quads.view(jnp.int8).reshape(shape), scales, offsets

    def quads(self, rows: Int[Array, "*rows"]) -> list[Float[Array, "*rows runs 8"]]:
        """Decode these rows through one flat index, since a gather along an axis makes XLA transpose the words."""
        words, starts = jnp.ravel(self.data), rows[..., None, None] * self.word_shape[-1]
        return self._quads(lambda i: jnp.take(words, starts + i, mode="clip"))

    def dequantize(self) -> Float[Array, "..."]:
        with jax_settings.usual_types():
            return self._decoded()

    @functools.partial(jax.jit, inline=True)  # step by step, it would take many times the result's memory
    def _decoded(self) -> Float[Array, "..."]:
        if self.format.name == "F32":
            return lax.bitcast_convert_type(self.data.reshape(*self.shape, 2), jnp.float32)
        if self.format.is_float:  # one weight in the low bits of each word
            return self.format.decode(self.data.astype(jnp.int32))[0]
        # XLA folds a bitcast of constants without regard to their layout, and this gather's is transposed:
        # constant words would get the scales of other blocks. Nothing is folded through a barrier.
        words = lax.optimization_barrier(self.data)
        quads = self._quads(lambda i: jnp.take(words, i, axis=-1, mode="clip"))
        return jnp.stack(quads, axis=-1).reshape(self.shape)

    def transposed(self) -> Float[Array, "K N"]:
        """Decode a matrix with a row in each lane, which on a CPU is three times as fast as `dequantize`."""
        if self.format.is_float:
            return self.dequantize().T
        # By a gather, since XLA would repeat a transpose for each load.
        height, length = self.word_shape
        places = jnp.arange(length)[:, None] + length * jnp.arange(height)
        words = jnp.take(lax.optimization_barrier(jnp.ravel(self.data)), places, mode="clip")
        quads = self._quads(lambda i: jnp.take(words, i[..., 0], axis=0, mode="clip"), rows_last=True)
        return jnp.stack(quads, axis=2).reshape(self.shape[::-1])


def is_quantized(node: object) -> bool:
    return isinstance(node, QuantizedArray)


def is_matrix(node: object) -> bool:
    return isinstance(node, Matrix)


def stride_of(words: np.ndarray) -> int:
    """Return the bytes from one matrix of a stack to the next. In a merged tensor, others lie between them."""
    if words.ndim == 3 and len(words) > 1:
        return words.strides[0]
    return math.prod(words.shape[-2:]) * words.itemsize
