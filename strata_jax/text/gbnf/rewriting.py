"""Changes to a grammar's graph that keep its strings, and make its masks cheaper. Each works in place."""

import dataclasses

from strata_jax.text.gbnf.nodes import Character, Choice, Concatenation, Node, Repeat, bottom_up, regular

_SMALL = 64  # nodes, characters aside. It bounds the depth of the recursions here


def _small(order: list[Node]) -> dict[Node, int]:
    """Find the regular nodes that stay small when written out in full, with the count of all that they then hold."""
    sizes: dict[Node, int] = {}
    counts: dict[Node, int] = {}
    for node in order:
        size = sum(sizes.get(part, _SMALL) for part in node.parts) + (not isinstance(node, Character))
        if size <= _SMALL:
            sizes[node], counts[node] = size, 1 + sum(counts[part] for part in node.parts)
    return counts


def _bare(node: Node) -> Node:
    """Look through rules that have one alternative. The node must be small."""
    return _bare(node.parts[0]) if isinstance(node, Choice) and len(node.parts) == 1 else node


def _may_be_empty(order: list[Node]) -> set[Node]:
    """Find those that match the empty string, among the regular nodes."""
    found: set[Node] = set()
    for node in order:
        if isinstance(node, Choice):
            is_found = not found.isdisjoint(node.parts)
        elif isinstance(node, Repeat):
            is_found = not node.least or node.parts[0] in found
        else:
            is_found = isinstance(node, Concatenation) and found.issuperset(node.parts)
        if is_found:
            found.add(node)
    return found


def _not_empty(node: Node, empties: set[Node]) -> Node | None:
    """Return a node for the strings of a small one, less the empty string, if that is simple and leaves any."""
    if node not in empties:
        return node
    if isinstance(node, Repeat) and node.parts[0] not in empties:
        return Repeat([*node.parts], 1, node.most)
    if isinstance(node, Choice):
        filled = [part for part in node.parts if part.parts or part not in empties]
        choices = [choice for part in filled if (choice := _not_empty(part, empties))]
        return Choice(choices) if choices and len(choices) == len(filled) else None
    return None


def fill_turns(root: Node) -> None:
    """Rewrite `(x{1,9} gap?){1,50}` so that a turn ends only at a gap, or when it is full.

    As written, a turn may end after any `x`, and the lexer runs out of room to track all the counts that follow.
    """
    order = bottom_up(root)
    small, empties = _small(order), _may_be_empty(order)
    for node in order:
        if not isinstance(node, Repeat) or node.most == 1 or small.get(node.parts[0], _SMALL) >= _SMALL:
            continue
        turn = _bare(node.parts[0])
        if not isinstance(turn, Concatenation) or len(turn.parts) != 2 or turn.parts[1] not in empties:
            continue
        run, gap = _bare(turn.parts[0]), _not_empty(turn.parts[1], empties)
        if not (gap and isinstance(run, Repeat) and run.least <= 1 and (run.most or node.most)):
            continue
        full = [Repeat([*run.parts], run.most, run.most)] if run.most else []
        first = max(node.least - 1, 0)  # turns that may have to end early, to reach the least count
        before = [Repeat([turn], first, first)] if first else []
        if node.most != first + 1:
            before.append(
                Repeat([Choice([Concatenation([run, gap]), *full])], 0, node.most and node.most - first - 1)
            )
        node.parts, node.least, node.most = [Concatenation([*before, turn])], min(node.least, 1), 1


def join_turns(root: Node) -> None:
    """Rewrite `(text | nested)*` as `text* (nested text*)*`, where no lexeme ends between one text and the next."""
    order = bottom_up(root)
    whole = regular(order)
    for node in order:
        if not (isinstance(node, Repeat) and node.least <= 1 and node.most is None and node not in whole):
            continue
        (choice,) = node.parts
        if not isinstance(choice, Choice) or len(choice.parts) > _SMALL or whole.isdisjoint(choice.parts):
            continue
        text = Choice([part for part in choice.parts if part in whole])
        nested = Choice([part for part in choice.parts if part not in whole])
        turns = Repeat([Concatenation([nested, Repeat([text], 0, None)])], node.least, None)
        both = Concatenation([Repeat([text], 0, None), turns])
        node.parts = [Choice([both, Repeat([text], 1, None)]) if node.least else both]
        node.least = node.most = 1


def _copied(node: Node) -> Node:
    return (
        node if isinstance(node, Character) else dataclasses.replace(node, parts=[*map(_copied, node.parts)])
    )


def copy_small_rules(root: Node, room: int) -> None:
    """Give each use of a small rule its own copy, so that a cut in one spares the others, up to `room` nodes."""
    order = bottom_up(root)
    small = _small(order)
    for node in order:
        for index, part in enumerate(() if node in small else node.parts):
            if 1 < small.get(part, 0) <= room:
                room -= small[part]
                node.parts[index] = _copied(part)
