"""Weights and rows in the forms that the Pallas kernels take."""

import math
from collections.abc import Iterable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.launch import Tuning
from pallas_kernels.matvec import Epilogue
from pallas_kernels.products import Activations
from pallas_kernels.quant import layouts
from pallas_kernels.quant.formats import Format
from pallas_kernels.rounding import round_rows
from pallas_kernels.stack import Stack
from pallas_kernels.work import GROUP, LiveRows
from strata_jax.base import struct
from strata_jax.kernels.quantized import Matrix, QuantizedArray, slices, static
from strata_jax.kernels.reference.linear import Affine
from strata_jax.kernels.rows import Rows


class Planes(Matrix, struct.PyTreeNode):
    """Matrices whose words are reordered so that a warp's loads coalesce. See `pallas_kernels.quant.layouts`."""

    words: Int[Any, "*stack panels length panel"]
    format: Format = static()
    height: int = static()
    width: int = static()

    @classmethod
    def of(cls, weight: QuantizedArray) -> Self:
        to_planes = layouts.to_planes if isinstance(weight.data, np.ndarray) else layouts.to_planes_on_device
        return cls(to_planes(weight.format, weight.data), weight.format, *weight.shape[-2:])

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-3], self.height, self.width

    def as_blocks(self) -> QuantizedArray:
        return QuantizedArray(
            layouts.from_planes(self.format, self.words, self.height, self.width), self.format
        )

    def take(self, index: Int[Array, "*index"]) -> Matrix:
        """Gather from flat words, or XLA would transpose the whole array to suit what reads the piece."""
        index = jnp.clip(index, 0, self.shape[0] - 1)
        flat, item = jnp.ravel(self.words), self.words.shape[1:]
        if len(self.shape) > 2:
            words = slices(flat, index * math.prod(item), math.prod(item))
            return self.replace(words=words.reshape(*index.shape, *item))
        length, panel = item
        places = (index[..., None] // panel * length + jnp.arange(length)) * panel + index[..., None] % panel
        panels_of_one = jnp.take(flat, places, mode="clip").reshape(-1, length, 1)
        words = layouts.from_planes(self.format, panels_of_one, index.size, self.width)
        return QuantizedArray(words.reshape(*index.shape, -1), self.format)


def stack_of(weight: Matrix) -> Stack:
    words = weight.words if isinstance(weight, Planes) else weight.as_blocks().data
    return Stack.of(weight.format, words, *weight.shape[-2:], in_planes=isinstance(weight, Planes))


def epilogue_of(affine: Affine, weight: Matrix) -> Epilogue:
    """Give a single matrix's scale and bias a leading axis, since the kernels take it as a stack of one."""
    return Epilogue(*(affine if len(weight.shape) == 3 else affine.take(None)))


def busy_groups(rows: Rows) -> int:
    """The groups of rows that a product is tiled for. Windows of all widths are tiled alike, and so round alike."""
    return -(-rows.width // GROUP) if rows.prefill else 1


def live_rows(rows: Rows) -> LiveRows:
    return LiveRows(rows.count[None], rows.width, busy_groups(rows))


def groups_of(weights: Iterable[Matrix]) -> tuple[int, ...]:
    """List the sizes of group in which these matrices need their input rounded."""
    return tuple(sorted({weight.format.group for weight in weights if not weight.format.is_float}))


def inputs_for(
    x: Float[Array, "T K"], weights: Iterable[Matrix], live: LiveRows, tuning: Tuning
) -> Activations:
    weights = list(weights)
    groups, takes_floats = groups_of(weights), any(weight.format.is_float for weight in weights)
    rounded = round_rows(x, live, groups=groups, tuning=tuning) if groups else ()
    return Activations(x if takes_floats else None, rounded)
