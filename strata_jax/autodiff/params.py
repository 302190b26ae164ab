"""A model's weights as users see them: a pytree that maps names to arrays."""

import dataclasses
import difflib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Int

from strata_jax.autodiff.matrices import FloatMatrix, HostArray
from strata_jax.base import display
from strata_jax.base.display import format_size
from strata_jax.base.errors import StrataError, brief
from strata_jax.config import Config
from strata_jax.kernels.interface import Tree
from strata_jax.kernels.quantized import QuantizedArray, is_quantized
from strata_jax.models.layers.basic import static
from strata_jax.models.layers.block import Block, Embedding, Head
from strata_jax.models.model import Model
from strata_jax.planning.planner import read_weights
from strata_jax.runtime.pipeline import Pipeline
from strata_jax.runtime.stage import Stage
from strata_jax.weights.model_file import ModelFile

# In order, on the path within the model.
_RULES = [
    (r"\.(weight|affines?|network|resident|intake|connection)\b", ""),
    (r"ffn\.mixture\.", "ffn."),
    (r"ffn\.router\.bias", "ffn.router.balance"),
    (r"\.after$", ".after_norm"),
    (r"\.query\.", ".q_"),
]
# The members of a list, by the end of its path.
_MEMBERS = {
    r"(?<=\.mixer\.)qkv": ("q", "k", "v"),
    r"(?<=\.mixer\.)norms": ("q_norm", "k_norm"),
    r"(?<=\.mixer\.)projections": ("qkv", "gate", "beta", "alpha"),
    r"(?<=\.mixer\.)inward": ("q", "kv"),
    r"(?<=indexer\.)projections": ("q", "k"),
    r"(?<=ple\.)projections": ("key", "value"),
    r"(?<=\.)inward": ("down", "inject"),
    r"(?<=ffn\.)gates": ("router", "shared_gate"),
    r"dense_norms": ("dense.norm", "dense.after_norm"),
    r"mixture_norms": ("experts.norm", "experts.after_norm"),
}


def _member(names: tuple[str, ...], match: re.Match[str]) -> str:
    return names[int(match["index"])]


def name_of(path: jax.tree_util.KeyPath) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    for pattern, replacement in _RULES:
        name = re.sub(pattern, replacement, name)
    for pattern, names in _MEMBERS.items():
        name = re.sub(rf"{pattern}\.(?P<index>\d)", functools.partial(_member, names), name)
    return name


_LAYER = re.compile(r"(?<=^layers\.)\d+")


class _Look(NamedTuple):
    kind: str
    nbytes: int = 0
    place: str = ""


def _place(array: Any) -> str:
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
        return ""
    devices = ", ".join(sorted(map(str, array.devices())))
    return devices if array.is_fully_replicated else f"split over {devices}"


def _look(value: Any) -> _Look:
    array = value.data if is_quantized(value) else value
    if not hasattr(array, "dtype"):  # `jax.tree.map` can put anything in a tree
        return _Look(brief(value))
    if not is_quantized(value):
        return _Look(f"{value.dtype}{list(value.shape)}", value.size * value.dtype.itemsize, _place(value))
    place = "host" if isinstance(value, HostArray) else _place(array)
    return _Look(f"{value.storage}{list(value.shape)}", value.nbytes, place)


def _ranges(numbers: Sequence[int]) -> str:
    """Such as `0-2,5`."""
    groups = itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def lines(arrays: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """A name, a type and shape, the bytes of all that the line stands for, a place, and the layers."""
    alike: dict[str, dict[_Look, list[int]]] = {}
    for name, value in arrays.items():
        layers = alike.setdefault(_LAYER.sub("*", name), {}).setdefault(_look(value), [])
        layers += map(int, _LAYER.findall(name))
    table: list[tuple[str, ...]] = []
    for name in sorted(alike, key=lambda name: name.startswith("head.")):
        for look, layers in alike[name].items():
            size = format_size(look.nbytes * max(1, len(layers)))
            table.append((name, look.kind, size, look.place, _ranges(layers)))
    return [("name", "array", "size", "on", "layers"), *table]


def text(arrays: Mapping[str, Any]) -> str:
    table = lines(arrays)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)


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
        return f"Params of {len(self)} arrays\n{text(self)}"

    def _repr_html_(self) -> str:
        return display.table(lines(self))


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


Sharding = jax.sharding.Sharding

_MOST_WORDS = 1 << 31  # that a 32-bit index reaches


def _left_on_host(tree: Tree, where: Sharding) -> Tree:
    def one(leaf: Any) -> Any:
        return HostArray.of(leaf) if is_quantized(leaf) else jax.device_put(leaf, where)

    return jax.tree.map(one, tree, is_leaf=is_quantized)


def _readable(placed: Tree, host: Tree, where: Sharding) -> Tree:
    """XLA cannot follow the native kernels' addresses, so it gets the mapped bytes themselves."""

    def one(leaf: Any, original: QuantizedArray) -> Any:
        if not (is_quantized(leaf) and leaf.span):
            return leaf
        mapped = original.in_place()
        if mapped.data.size < _MOST_WORDS:
            return jax.device_put(mapped, where)
        return HostArray.of(original)

    leaves, structure = jax.tree.flatten(placed, is_leaf=is_quantized)
    return jax.tree.unflatten(structure, map(one, leaves, jax.tree.leaves(host, is_leaf=is_quantized)))


def _block(placed: Block, host: Block, where: Sharding) -> Block:
    """If any expert is offloaded, all are read from the host: the slots change as the engine runs."""
    experts = placed.ffn.experts
    if experts and experts.slots is not None:
        whole: Any = _left_on_host(host.ffn.experts, where)
        placed = placed.replace(ffn=placed.ffn.with_experts(whole))
    return _readable(placed, host, where)


def placed_params(model: Model, stages: Sequence[Stage]) -> Params:
    """`stages` are this process's. The layers of other hosts are read from the file, for its first stage's devices."""
    home = stages[0].sharding
    placed = {
        layer: _block(block, model.blocks[layer], stage.sharding)
        for stage in stages
        for layer, block in zip(stage.layers, stage.part.blocks, strict=True)
    }
    last, ngrams = stages[-1], model.ngrams
    own_head = last.part.head
    head = _readable(own_head, model.head, last.sharding) if own_head else _left_on_host(model.head, home)
    return params_of(
        Weights(
            embedding=HostArray.of(model.tokens),
            ngram_embedding=HostArray.of(ngrams.table) if ngrams else None,
            layers=tuple(placed.get(i) or _left_on_host(block, home) for i, block in enumerate(model.blocks)),
            head=head,
            embed=model.embedding,
            ngram_rows=functools.partial(ngrams.rows, start=0) if ngrams else None,
        )
    )


def engine_params(pipeline: Pipeline) -> Params:
    return placed_params(pipeline.model, [post.stage for post in pipeline.posts if post])


def open_model(config: Config, params: Params | None) -> tuple[ModelFile, Model]:
    if params is not None:
        raise NotImplementedError("loading a changed tree")
    return read_weights(config)
