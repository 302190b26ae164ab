"""How a stage's programs are compiled, called, and kept for the next start."""

import contextlib
import dataclasses
import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int32

from pallas_kernels.backend import nvrtc
from strata_jax.base import jax_settings
from strata_jax.kernels.gpu.cache import CardCache, card_key
from strata_jax.kernels.interface import Kernels

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """All of a tree but its values. There is one object for all equal ones, which a call then compares by identity."""

    structure: Any
    places: tuple[int, ...]  # of the tree's leaves, among the operands
    shapes: tuple[Any, ...]  # of the operands, with their dtypes

    def __reduce__(self) -> Any:
        return _form, (self.structure, self.places, self.shapes)


@functools.cache
def _form(structure: Any, places: tuple[int, ...], shapes: tuple[Any, ...]) -> Form:
    return Form(structure, places, shapes)


@jax.tree_util.register_pytree_node_class
class Flat(Generic[Tree]):
    """A tree that stays flattened between calls. Walking a stage's hundreds of nodes would take 5% of a step."""

    def __init__(self, form: Form, leaves: Any) -> None:
        self.form, self.leaves = form, leaves

    @classmethod
    def _with(cls, structure: Any, places: Sequence[int], leaves: Sequence[Any]) -> Self:
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        return cls(_form(structure, tuple(places), shapes), tuple(leaves))

    @classmethod
    def of(cls, tree: Tree) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls._with(structure, range(len(leaves)), leaves)

    @classmethod
    def sharing(cls, tree: Tree) -> Self:
        """Flatten a tree so that an array in several places of it is one operand. It must not be donated."""
        leaves, structure = jax.tree.flatten(tree)
        distinct = {id(leaf): leaf for leaf in leaves}
        places = {key: place for place, key in enumerate(distinct)}
        return cls._with(structure, [places[id(leaf)] for leaf in leaves], list(distinct.values()))

    @functools.cached_property
    def tree(self) -> Tree:
        return jax.tree.unflatten(self.form.structure, [self.leaves[place] for place in self.form.places])

    def tree_flatten(self) -> tuple[Any, Form]:
        return self.leaves, self.form

    @classmethod
    def tree_unflatten(cls, form: Form, leaves: Any) -> Self:
        return cls(form, leaves)


_WORD = 4
_MOST_PACKED = 64 << 10  # bytes of an operand


def _is_flat(node: Any) -> bool:
    return isinstance(node, Flat)


def _devices(operands: Sequence[Any]) -> tuple[Any, ...]:
    """Return the devices of the first array that is on any. The others are there too, or on the host."""
    arrays = (x for operand in operands for x in (operand.leaves if _is_flat(operand) else [operand]))
    where = next(x.sharding for x in arrays if isinstance(x, jax.Array))
    return tuple(where.mesh.devices.flat if isinstance(where, jax.NamedSharding) else where.device_set)


def _is_packed(x: Any) -> bool:
    return (
        isinstance(x, np.ndarray | np.generic)
        and 0 < x.nbytes <= _MOST_PACKED
        and x.dtype.kind in "iu"
        and x.itemsize <= _WORD
    )


def _pack(arrays: Iterable[np.ndarray]) -> Int32[np.ndarray, " words"]:
    return np.frombuffer(b"".join(x.tobytes() + bytes(-x.nbytes % _WORD) for x in arrays), np.int32)


def _unpack(words: Int32[Array, " words"], likes: Iterable[np.ndarray]) -> Iterator[Array]:
    for like in likes:
        own, words = jnp.split(words, [-(-like.nbytes // _WORD)])
        yield own.view(like.dtype)[: like.size].reshape(like.shape)


class KeptProgram:
    """Like `jax.jit(function)`, but a program that an earlier process compiled is loaded, and not traced.

    Small integer operands that are on the host go to the card as one array, since each transfer costs about 40 µs.
    """

    def __init__(
        self,
        cache: CardCache,
        function: Callable[..., Any],
        donate_argnums: int | None = None,
        **options: Any,
    ) -> None:
        self._cache, self._function, self._donated, self._options = cache, function, donate_argnums, options
        self._compiled: dict[Any, jax.stages.Compiled] = {}

    def __call__(self, *args: Any) -> Any:
        operands, structure = jax.tree.flatten(args, is_leaf=_is_flat)
        forms = tuple(x.form if _is_flat(x) else (x.shape, x.dtype, _is_packed(x)) for x in operands)
        signature = structure, forms, _devices(operands)
        given = _pack(filter(_is_packed, operands)), *itertools.filterfalse(_is_packed, operands)
        compiled = self._compiled.get(signature)
        if compiled is None:
            compiled = self._compiled[signature] = self._find(args, given, *signature)
        return compiled(*given)

    def _jitted(self, args: Any, given: Sequence[Any]) -> Any:
        """Jit the function for the operands that `__call__` gives it. What it donates is a `Flat`."""
        operands, structure = jax.tree.flatten(args, is_leaf=_is_flat)
        likes = [x if _is_packed(x) else None for x in operands]
        function = self._function

        def run(words: Array, *others: Any) -> Any:
            unpacked, rest = _unpack(words, (like for like in likes if like is not None)), iter(others)
            leaves = [next(rest if like is None else unpacked) for like in likes]
            return function(*jax.tree.unflatten(structure, leaves))

        run.__name__ = function.__name__
        donated = [i for i, x in enumerate(given) if self._donated is not None and x is args[self._donated]]
        assert len(donated) == (self._donated is not None)
        return jax.jit(run, donate_argnums=donated, **self._options)

    def _find(
        self, args: Any, given: Sequence[Any], structure: Any, forms: Any, devices: Sequence[Any]
    ) -> jax.stages.Compiled:
        # Only here, so that a CPU run does not depend on it.
        from jax.experimental import serialize_executable

        ids, identity = [device.id for device in devices], (self._function, self._donated, self._options)
        key = card_key(devices[0], "program", ids, identity, structure, forms, nvrtc.version())
        # Keeping only saves time, so a JAX that cannot do it compiles. No JAX can store a callback into Python.
        if stored := self._cache.get(key):
            with contextlib.suppress(Exception):
                executable, results = pickle.loads(stored)
                trees = jax.tree.structure((given, {})), results
                return serialize_executable.deserialize_and_load(
                    executable, *trees, devices[0].client, devices
                )
        with jax_settings.not_in_jaxs_cache():
            compiled = self._jitted(args, given).lower(*given).compile()
        with contextlib.suppress(Exception):
            executable, _, results = serialize_executable.serialize(compiled)
            self._cache.put(key, pickle.dumps((executable, results)))
        return compiled


def jit_for(kernels: Kernels, function: Callable[..., Any], donate_argnums: int | None = None) -> Any:
    options: dict[str, Any] = {"donate_argnums": donate_argnums, "compiler_options": kernels.compiler_options}
    if kernels.cache:
        return KeptProgram(kernels.cache, function, **options)
    return jax.jit(function, **options)
