"""A pytree that is flattened once, and not at each call of a program."""

import functools
from typing import Any, Generic, Self, TypeVar

import jax

Tree = TypeVar("Tree")


@functools.cache
def _builder(structure: Any) -> Any:
    """One object for all equal structures, which a call then compares by identity."""
    return functools.partial(jax.tree.unflatten, structure)


@jax.tree_util.register_pytree_node_class
class Flat(Generic[Tree]):
    """Walking a stage's hundreds of nodes, and comparing their settings, would take a twentieth of a step."""

    def __init__(self, build: Any, leaves: Any) -> None:
        self._build, self._leaves = build, leaves

    @classmethod
    def of(cls, tree: Tree) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls(_builder(structure), tuple(leaves))

    @functools.cached_property
    def tree(self) -> Tree:
        return self._build(self._leaves)

    def tree_flatten(self) -> tuple[Any, Any]:
        return self._leaves, self._build

    @classmethod
    def tree_unflatten(cls, build: Any, leaves: Any) -> Self:
        return cls(build, leaves)
