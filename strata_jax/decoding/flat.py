"""A pytree that is flattened once, and not at each call of a program."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

import jax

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
    """Walking a stage's hundreds of nodes, and comparing their settings, would take a twentieth of a step."""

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
        """An array that is in several places of the tree is one operand. Not for a tree that is donated."""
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
