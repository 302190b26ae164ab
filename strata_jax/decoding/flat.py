"""A pytree that is flattened once, and not at each call of a program."""

import functools
from typing import Any, Generic, Self, TypeVar

import jax

Tree = TypeVar("Tree")


@functools.cache
def _builder(structure: Any, places: tuple[int, ...]) -> Any:
    """One object for all equal structures, which a call then compares by identity."""
    return lambda leaves: jax.tree.unflatten(structure, [leaves[place] for place in places])


@jax.tree_util.register_pytree_node_class
class Flat(Generic[Tree]):
    """Walking a stage's hundreds of nodes, and comparing their settings, would take a twentieth of a step."""

    def __init__(self, build: Any, leaves: Any) -> None:
        self._build, self._leaves = build, leaves

    @classmethod
    def of(cls, tree: Tree) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls(_builder(structure, tuple(range(len(leaves)))), tuple(leaves))

    @classmethod
    def sharing(cls, tree: Tree) -> Self:
        """An array that is in several places of the tree is one operand. Not for a tree that is donated."""
        leaves, structure = jax.tree.flatten(tree)
        distinct = {id(leaf): leaf for leaf in leaves}
        places = {key: place for place, key in enumerate(distinct)}
        return cls(_builder(structure, tuple(places[id(leaf)] for leaf in leaves)), tuple(distinct.values()))

    @functools.cached_property
    def tree(self) -> Tree:
        return self._build(self._leaves)

    def tree_flatten(self) -> tuple[Any, Any]:
        return self._leaves, self._build

    @classmethod
    def tree_unflatten(cls, build: Any, leaves: Any) -> Self:
        return cls(build, leaves)
