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

from pallas_kernels.fingerprint import fingerprint
from strata_jax.base import jax_settings
from strata_jax.kernels.cache import ProgramCache, device_key
from strata_jax.kernels.interface import Kernels

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """All of a tree but its values. There is one object for all equal ones, which a call then compares by identity."""

    structure: Any
    places: tuple[int, ...]  # of the tree's leaves, among the operands
    shapes: tuple[Any, ...]  # of the operands, with their dtypes

    @functools.cached_property
    def digest(self) -> str:
        return fingerprint(self)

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

    def replacing(self, old: Sequence[Any], new: Sequence[Any]) -> Self:
        """Put other arrays of the same shapes in the places of some."""
        changes = dict(zip(map(id, old), new, strict=True))
        return type(self)(self.form, tuple(changes.get(id(leaf), leaf) for leaf in self.leaves))

    @functools.cached_property
    def tree(self) -> Tree:
        return jax.tree.unflatten(self.form.structure, [self.leaves[place] for place in self.form.places])

    def tree_flatten(self) -> tuple[Any, Form]:
        return self.leaves, self.form

    @classmethod
    def tree_unflatten(cls, form: Form, leaves: Any) -> Self:
        return cls(form, leaves)


_STEADY = 32  # calls in a row of one program, after which the next is taken to be the same
_WORD = 4
_MOST_PACKED = 64 << 10  # bytes of an operand


def _is_flat(node: Any) -> bool:
    return isinstance(node, Flat)


def _sharding(operands: Sequence[Any]) -> jax.sharding.Sharding:
    """Return the place of the first array that is on any device. The others are there too, or on the host."""
    arrays = (x for operand in operands for x in (operand.leaves if _is_flat(operand) else [operand]))
    return next(x.sharding for x in arrays if isinstance(x, jax.Array))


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


def _stored(compiled: jax.stages.Compiled) -> bytes:
    from jax.experimental.serialize_executable import serialize  # here, since a later JAX may move it

    executable, _, results = serialize(compiled)
    return pickle.dumps((executable, results))


def _loaded(stored: bytes, given: tuple[Any, ...], devices: Sequence[Any]) -> jax.stages.Compiled:
    from jax.experimental.serialize_executable import deserialize_and_load

    executable, results = pickle.loads(stored)
    return deserialize_and_load(
        executable, jax.tree.structure((given, {})), results, devices[0].client, devices
    )


class KeptProgram:
    """Like `jax.jit(function)` on arrays, but a program that an earlier process compiled is loaded, and not traced."""

    def __init__(
        self,
        cache: ProgramCache,
        function: Callable[..., Any],
        donate_argnums: int | None = None,
        **options: Any,
    ) -> None:
        self._cache, self._function, self._donated, self._options = cache, function, donate_argnums, options
        self._compiled: dict[Any, jax.stages.Compiled] = {}
        self._last: Any = None
        self._repeats = 0

    def __call__(self, *args: Any) -> Any:
        # Finding the program takes 30 µs, which `jax.jit` does not. A program checks its own operands before it runs,
        # so a guess is safe; but a wrong one takes a millisecond.
        if self._repeats >= _STEADY:
            try:
                return self._last(*args)
            except (TypeError, ValueError):
                self._repeats = 0
                if self._has_donated(args):  # so it did run
                    raise
        operands, structure = jax.tree.flatten(args, is_leaf=_is_flat)
        forms = tuple(x.form if _is_flat(x) else (x.shape, x.dtype) for x in operands)
        compiled = self._program(args, args, (structure, forms, self._devices(operands)))
        self._last, self._repeats = compiled, self._repeats + 1 if compiled is self._last else 0
        return compiled(*args)

    def _has_donated(self, args: Sequence[Any]) -> bool:
        donated = () if self._donated is None else jax.tree.leaves(args[self._donated])
        return any(isinstance(x, jax.Array) and x.is_deleted() for x in donated)

    def _devices(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        where = self._options.get("out_shardings") or _sharding(operands)
        return tuple(where.mesh.devices.flat if isinstance(where, jax.NamedSharding) else where.device_set)

    def _program(self, args: Any, given: tuple[Any, ...], signature: Any) -> jax.stages.Compiled:
        """Return the program for the caller's `args`, which takes them as `given`."""
        compiled = self._compiled.get(signature)
        if compiled is None:
            compiled = self._compiled[signature] = self._find(args, given, *signature)
        return compiled

    def _taking_given(self, args: Any) -> Callable[..., Any]:
        function = self._function
        return lambda *given: function(*given)

    def _jitted(self, args: Any, given: tuple[Any, ...]) -> Any:
        """Jit the function for the operands that `__call__` gives it. What it donates is a `Flat`."""
        run = self._taking_given(args)
        # So that JAX's cache never has it: a CPU's executable that came from there is stored without its code.
        run.__name__ = f"kept_{self._function.__name__}"
        donated = [i for i, x in enumerate(given) if self._donated is not None and x is args[self._donated]]
        assert len(donated) == (self._donated is not None)
        return jax.jit(run, donate_argnums=donated, **self._options)

    def _find(
        self, args: Any, given: tuple[Any, ...], structure: Any, forms: Any, devices: Sequence[Any]
    ) -> jax.stages.Compiled:
        ids, identity = (
            [device.id for device in devices],
            (type(self), self._function, self._donated, self._options),
        )
        digests = [form.digest if isinstance(form, Form) else form for form in forms]
        key = device_key(devices[0], "program", ids, identity, structure, digests)
        # Keeping only saves time, so a JAX that cannot do it compiles. No JAX can store a callback into Python.
        if stored := self._cache.get(key):
            with contextlib.suppress(Exception):
                return _loaded(stored, given, devices)
        with jax_settings.not_in_jaxs_cache():
            compiled = self._jitted(args, given).lower(*given).compile()
        with contextlib.suppress(Exception):
            self._cache.put(key, _stored(compiled))
        return compiled


class PackedProgram(KeptProgram):
    """Small integer operands that are on the host go to a card as one array, since each transfer costs about 40 µs."""

    def __call__(self, *args: Any) -> Any:
        operands, structure = jax.tree.flatten(args, is_leaf=_is_flat)
        forms = tuple(x.form if _is_flat(x) else (x.shape, x.dtype, _is_packed(x)) for x in operands)
        given = _pack(filter(_is_packed, operands)), *itertools.filterfalse(_is_packed, operands)
        return self._program(args, given, (structure, forms, self._devices(operands)))(*given)

    def _taking_given(self, args: Any) -> Callable[..., Any]:
        operands, structure = jax.tree.flatten(args, is_leaf=_is_flat)
        likes = [x if _is_packed(x) else None for x in operands]
        function = self._function

        def run(words: Array, *others: Any) -> Any:
            unpacked, rest = _unpack(words, (like for like in likes if like is not None)), iter(others)
            leaves = [next(rest if like is None else unpacked) for like in likes]
            return function(*jax.tree.unflatten(structure, leaves))

        return run


def jit_for(
    kernels: Kernels, function: Callable[..., Any], donate_argnums: int | None = None, **options: Any
) -> Any:
    options |= {"donate_argnums": donate_argnums, "compiler_options": kernels.compiler_options}
    if kernels.cache:
        return (PackedProgram if kernels.packs_operands else KeptProgram)(kernels.cache, function, **options)
    return jax.jit(function, **options)


def kept_result(kernels: Kernels, function: Callable[[], Tree]) -> Tree:
    """Call a pure function that traces, unless an earlier process has left its result."""
    if not kernels.cache:
        return function()
    key = fingerprint("result", function)
    if stored := kernels.cache.get(key):
        return pickle.loads(stored)
    result = function()
    kernels.cache.put(key, pickle.dumps(result))
    return result
