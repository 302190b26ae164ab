"""A grammar as a graph, in which a reference to a rule is that rule's own node."""

import dataclasses
from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]  # of code points, with both ends; sorted and apart


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    parts: list["Node"]


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Character(Node):
    """Any one character in the ranges. It has no parts."""

    ranges: Ranges


class Concatenation(Node):
    """Each of the parts in turn."""

    __slots__ = ()


class Choice(Node):
    """Any one of the parts."""

    __slots__ = ()


class Rule(Choice):
    """A choice that has a name. Every cycle in the graph passes through one."""

    __slots__ = ()


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Repeat(Node):
    """Its one part, from `least` to `most` times. With no `most` there is no bound."""

    least: int
    most: int | None


Gap = tuple[Node, int]  # the place before that part of a sequence, or, with 1, between the turns of a repeat


@dataclasses.dataclass
class Division:
    """Where a grammar's lexemes end. A node that is not split lies whole within a lexeme."""

    cuts: set[Gap] = dataclasses.field(default_factory=set)
    split: set[Node] = dataclasses.field(default_factory=set)


def bottom_up(root: Node) -> list[Node]:
    """List the nodes that `root` leads to, each after its parts, except for a part that closes a cycle."""
    order, seen, path = [], {root}, [(root, iter(root.parts))]
    while path:
        for part in path[-1][1]:
            if part not in seen:
                seen.add(part)
                path.append((part, iter(part.parts)))
                break
        else:
            order.append(path.pop()[0])
    return order


def regular(order: Iterable[Node]) -> set[Node]:
    """Find the nodes that lead to no cycle, and so can be written as regular expressions. `order` is bottom up."""
    found: set[Node] = set()
    for node in order:
        if found.issuperset(node.parts):
            found.add(node)
    return found
