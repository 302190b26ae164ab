"""A model's weights as users see them: a pytree that maps names to arrays."""

import dataclasses
import difflib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Int

from strata_jax.base import display
from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief
from strata_jax.models.block import Block, Embedding, Head
from strata_jax.models.layers import static
from strata_jax.ops.quantized import QuantizedArray, is_quantized
from strata_jax.training import overview
from strata_jax.training.matrices import FloatMatrix, HostArray
from strata_jax.training.names import name_of


class Weights(struct.PyTreeNode):
    """The same arrays, as the layers take them."""

    embedding: QuantizedArray
    ngram_embedding: QuantizedArray | None
    layers: tuple[Block, ...]
    head: Head
    embed: Embedding = static()
    ngram_rows: Callable[[Int[np.ndarray, " T"]], Int[np.ndarray, "T heads"]] | None = static()


class _Wanted(NamedTuple):
    shape: tuple[int, ...]
    is_matrix: bool


@dataclasses.dataclass(frozen=True)
class _Layout:
    structure: Any
    names: tuple[str, ...]
    wanted: tuple[_Wanted, ...]

    def __repr__(self) -> str:
        """JAX prints it when two trees differ."""
        return f"<{len(self.names)} names>"


def _checked(name: str, value: Any, wanted: _Wanted) -> Any:
    is_float = hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)
    if not is_float or (is_quantized(value) and not wanted.is_matrix):
        raise StrataError(f"{name} must be an array of floats, not {getattr(value, 'dtype', brief(value))}")
    if is_quantized(value) and not jnp.issubdtype(getattr(value.data, "dtype", object), jnp.integer):
        raise StrataError(
            f"the blocks of {name} were changed; give `jax.tree.map` an `is_leaf` for QuantizedArray"
        )
    if value.shape != wanted.shape:
        raise StrataError(f"{name} must have the shape {wanted.shape}, not {value.shape}")
    return value


@jax.tree_util.register_pytree_with_keys_class
class Params(Mapping[str, Any]):
    """Matrices are `QuantizedArray`s, with outputs before inputs. The other weights are JAX arrays."""

    def __init__(self, layout: _Layout, values: Any) -> None:
        self._layout, self._values = layout, dict(zip(layout.names, values, strict=True))

    @property
    def layer_count(self) -> int:
        return len({name.split(".")[1] for name in self if name.startswith("layers.")})

    def replace(self, arrays: Mapping[str, Any]) -> Self:
        """A copy with float arrays of the same shapes under these names. The engine keeps its own weights."""
        wanted = dict(zip(self._layout.names, self._layout.wanted, strict=True))
        if not isinstance(arrays, Mapping):
            raise StrataError(f"replace takes a dict from names to arrays, not {brief(arrays)}")
        for name, value in arrays.items():
            if name not in wanted:
                raise StrataError(self._lacks(name))
            _checked(name, value, wanted[name])
        return type(self)(self._layout, {**self._values, **arrays}.values())

    def _lacks(self, name: Any) -> str:
        (nearest,) = difflib.get_close_matches(brief(name), self._layout.names, n=1, cutoff=0)
        return f"the model has no weight {brief(name)}; the nearest name is {nearest!r}"

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise KeyError(self._lacks(name))
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Layout]:
        return [(jax.tree_util.DictKey(name), value) for name, value in self._values.items()], self._layout

    @classmethod
    def tree_unflatten(cls, layout: _Layout, values: Any) -> Self:
        return cls(layout, values)

    def __repr__(self) -> str:
        return f"Params of {len(self)} arrays\n{overview.text(self)}"

    def _repr_html_(self) -> str:
        return display.table(overview.lines(self))


def params_of(weights: Weights) -> Params:
    found, structure = jax.tree.flatten_with_path(weights, is_leaf=is_quantized)
    paths, values = zip(*found, strict=True)
    wanted = tuple(_Wanted(value.shape, is_quantized(value)) for value in values)
    return Params(_Layout(structure, tuple(map(name_of, paths)), wanted), values)


def weights_of(params: Params) -> Weights:
    """Checks them again, since `jax.tree.map` goes round `replace`."""
    if not isinstance(params, Params):
        raise StrataError(f"params must be an engine's `params`, not {type(params).__name__}")

    def fitted(name: str, wanted: _Wanted) -> Any:
        value = _checked(name, params[name], wanted)
        if is_quantized(value):
            return value.fetched() if isinstance(value, HostArray) else value
        return FloatMatrix.of(value) if wanted.is_matrix else jnp.asarray(value, jnp.float32)

    layout = params._layout
    return jax.tree.unflatten(layout.structure, map(fitted, layout.names, layout.wanted))
