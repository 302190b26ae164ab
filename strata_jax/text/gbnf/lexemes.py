"""Dividing a grammar into lexemes that are as large as they can be without losing a string.

llguidance's lexer runs all the lexemes that the parser allows at a place, goes on while any of them can take the next
byte, and never goes back. So it loses a string if, after the same text, one reading ends a lexeme before a byte that
another reading takes within a lexeme. Lexemes of one character never do that, but they make every mask slow.

We start with the largest lexemes, follow all readings at once through an automaton that accepts at least the grammar's
strings, and cut a lexeme wherever it could run past the end of another.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Container, Iterable

from strata_jax.text.gbnf.parser import (
    Character,
    Choice,
    Concatenation,
    Node,
    Ranges,
    Repeat,
    bottom_up,
    regular,
)

_SMALL = 64  # nodes, characters aside. It bounds the depth of the recursions here
# A search can take exponential time, so it gets steps in proportion to the grammar's size.
_STEPS_PER_PART, _MAX_STEPS = 1_000, 1_000_000
_COPIES_PER_PART, _MAX_COPIES = 100, 50_000
_MAX_PARTS = 200_000  # with more, a search has no hope of ending within its steps

Gap = tuple[Node, int]  # the place before that part of a sequence, or, with 1, between the turns of a repeat
Point = int  # a state of the automaton
_Readings = frozenset[Point]  # all the points that some text leads to


@dataclasses.dataclass
class Division:
    """Where a grammar's lexemes end. A node that is not split lies whole within a lexeme."""

    cuts: set[Gap] = dataclasses.field(default_factory=set)
    split: set[Node] = dataclasses.field(default_factory=set)


class _Automaton:
    """A finite automaton that accepts at least the strings of a grammar, whose nodes `order` lists bottom up.

    It ignores the counts of repeats, and returns from a rule to any of its uses.
    """

    def __init__(self, order: list[Node]) -> None:
        self.jumps: dict[Point, list[Point]] = collections.defaultdict(list)  # that read nothing
        self.reads: dict[Point, list[tuple[Character, Point]]] = collections.defaultdict(list)
        self.gaps: dict[Point, Gap] = {}
        self.uses: dict[Node, list[tuple[Node, int]]] = collections.defaultdict(list)
        self._points = itertools.count()
        inner = [node for node in reversed(order) if not isinstance(node, Character)]
        for node in inner:
            for index, part in enumerate(node.parts):
                if not isinstance(part, Character):
                    self.uses[part].append((node, index))
        shared = [node for node in inner if node is inner[0] or len(self.uses[node]) > 1]
        self._ends = {node: (next(self._points), next(self._points)) for node in shared}
        self.start = self._ends[inner[0]][0]
        for node in inner:
            self._lay_out(node, *self._ends[node])

    def _gap(self, node: Node, index: int) -> Point:
        point = next(self._points)
        self.gaps[point] = node, index
        return point

    def _connect(self, before: Point, part: Node, after: Point) -> None:
        if isinstance(part, Character):
            self.reads[before].append((part, after))
        elif part in self._ends:
            self.jumps[before].append(self._ends[part][0])
            self.jumps[self._ends[part][1]].append(after)
        else:
            self._ends[part] = before, after

    def _lay_out(self, node: Node, start: Point, end: Point) -> None:
        if isinstance(node, Choice):
            for part in node.parts:
                self._connect(start, part, end)
        elif isinstance(node, Repeat):
            before, after = next(self._points), next(self._points)
            self._connect(before, node.parts[0], after)
            self.jumps[start] += [before] if node.least else [before, end]
            self.jumps[after].append(end)
            if node.most != 1:
                again = self._gap(node, 1)
                self.jumps[after].append(again)
                self.jumps[again].append(before)
        elif node.parts:
            points = [start, *(self._gap(node, index) for index in range(1, len(node.parts))), end]
            for part, (before, after) in zip(node.parts, itertools.pairwise(points), strict=True):
                self._connect(before, part, after)
        else:
            self.jumps[start].append(end)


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


def _join_turns(root: Node) -> None:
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


def _copy_small_rules(root: Node, room: int) -> None:
    """Give each use of a small rule its own copy, so that a cut in one spares the others, up to `room` nodes."""
    order = bottom_up(root)
    small = _small(order)
    for node in order:
        for index, part in enumerate(() if node in small else node.parts):
            if 1 < small.get(part, 0) <= room:
                room -= small[part]
                node.parts[index] = _copied(part)


class _TooHard(Exception):
    """The search has used up its steps."""


def _first_bytes(ranges: Ranges) -> int:
    """Return, as bits, at least the bytes that the characters start with in UTF-8."""
    bits = 0
    for low, high in ranges:
        bits |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return bits


class _CutSearch:
    """A search, of at most `steps`, for the places at which lexemes must be cut."""

    def __init__(self, automaton: _Automaton, recursive: set[Node], steps: int) -> None:
        self._automaton, self._steps, self._division = automaton, steps, Division()
        self._first_bytes = functools.cache(lambda character: _first_bytes(character.ranges))
        self._split(recursive)

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _TooHard

    def _split(self, nodes: Iterable[Node]) -> None:
        """Split the nodes and all that hold them. Lexemes end on both sides of a node that is split."""
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            if node not in self._division.split:
                self._division.split.add(node)
                for holder, index in self._automaton.uses[node]:
                    self._division.cuts |= {(holder, index), (holder, index + 1)}
                    waiting.append(holder)

    def _reached(self, points: Iterable[Point], stops: Container[Gap] = ()) -> dict[Point, Gap | None]:
        """Follow jumps, but not onward from `stops`. Return each point reached, with the last gap on the way."""
        gaps, jumps = self._automaton.gaps, self._automaton.jumps
        reached = {point: gaps.get(point) for point in points}
        waiting, steps = list(reached), 0
        while waiting:
            point = waiting.pop()
            onward = () if reached[point] in stops else jumps.get(point, ())
            steps += 1 + len(onward) + len(self._automaton.reads.get(point, ()))
            for other in onward:
                if other not in reached:
                    reached[other] = gaps.get(other, reached[point])
                    waiting.append(other)
        self._spend(steps)
        return reached

    def _next_bytes(self, points: Iterable[Point]) -> int:
        bits = 0
        for point in points:
            for character, _ in self._automaton.reads.get(point, ()):
                bits |= self._first_bytes(character)
        return bits

    def _overruns(self, readings: _Readings) -> set[Gap]:
        """Find the gaps at which a lexeme would take a byte that may also start the next lexeme."""
        cuts = self._division.cuts
        reached = self._reached(readings, cuts)
        within = {point: gap for point, gap in reached.items() if gap and gap not in cuts}
        if not within:
            return set()
        starts = self._next_bytes(self._reached(point for point, gap in reached.items() if gap in cuts))
        return {gap for point, gap in within.items() if starts and starts & self._next_bytes([point])}

    def _after_a_character(self, points: Iterable[Point]) -> set[_Readings]:
        """Return the readings that each possible next character leads to."""
        targets = collections.defaultdict(set)
        for point in self._reached(points):
            for character, target in self._automaton.reads.get(point, ()):
                targets[character].add(target)
        if len(targets) == 1:
            return {*map(frozenset, targets.values())}
        edges = collections.defaultdict(set)  # the code points at which characters start or stop matching
        for character in targets:
            self._spend(2 * len(character.ranges))
            for low, high in character.ranges:
                edges[low].add(character)
                edges[high + 1].add(character)
        matching: set[Character] = set()
        found = set()
        for code in sorted(edges):
            matching ^= edges[code]
            self._spend(sum(len(targets[character]) for character in matching))
            found.add(frozenset().union(*(targets[character] for character in matching)))
        return found

    def exact_readings(self) -> list[_Readings]:
        """List the readings of every text but the empty one. Those within others show nothing new, and are left out."""
        found: list[_Readings] = []
        holding: dict[Point, list[_Readings]] = collections.defaultdict(list)
        for before in itertools.chain([[self._automaton.start]], found):
            for readings in sorted(self._after_a_character(before) - {frozenset()}, key=len, reverse=True):
                others = min((holding[point] for point in readings), key=len)
                self._spend(8 + len(readings) + len(others))
                if not any(map(readings.issubset, others)):
                    found.append(readings)
                    for point in readings:
                        holding[point].append(readings)
        return found

    def merged_readings(self) -> list[_Readings]:
        """Group the points in nearly linear time, so that the readings of any text lie within one group.

        This cuts more than is needed, though seldom within quotes.
        """
        reads, jumps = self._automaton.reads, self._automaton.jumps
        leaders: dict[Point, Point] = {}
        # Each group's first bytes and where they lead. No byte is in two of a group's exits.
        exits: dict[Point, list[tuple[int, Point]]] = collections.defaultdict(list)
        pairs = [(point, other) for point in jumps for other in jumps[point]]  # that belong in one group

        def leader(point: Point) -> Point:
            while point in leaders:
                leaders[point] = leaders.get(leaders[point], leaders[point])
                point = leaders[point]
            return point

        def add_exit(group: Point, bits: int, target: Point) -> None:
            self._spend(1 + len(exits[group]) // 8)
            alike = [(others, other) for others, other in exits[group] if others & bits]
            pairs.extend((target, other) for _, other in alike)
            apart = [(others, other) for others, other in exits[group] if not others & bits]
            exits[group] = [*apart, (bits | sum(others for others, _ in alike), target)]

        for point in reads:
            for character, target in reads[point]:
                add_exit(point, self._first_bytes(character), target)
        while pairs:
            smaller, larger = sorted(map(leader, pairs.pop()), key=lambda group: len(exits[group]))
            if smaller != larger:
                leaders[smaller] = larger
                for bits, target in exits.pop(smaller):
                    add_exit(larger, bits, target)
        groups = collections.defaultdict(set)
        for _, target in itertools.chain(*reads.values()):
            groups[leader(target)].add(target)
        return [*map(frozenset, groups.values())]

    def division(self, all_readings: list[_Readings]) -> Division:
        """Cut until no lexeme overruns. A cut ends a lexeme in a new place, which others may overrun in turn."""
        is_settled = False
        while not is_settled:
            is_settled = True
            for readings in all_readings:
                while gaps := self._overruns(readings):
                    self._division.cuts |= gaps
                    self._split(node for node, _ in gaps)
                    is_settled = False
        return self._division


_WAYS = (_CutSearch.exact_readings, _CutSearch.merged_readings)


def divide(root: Node) -> Division | None:
    """Choose the lexemes, or return None if each character must be one. The graph changes, but not its strings."""
    order = bottom_up(root)
    if root in regular(order):
        return Division()
    parts = sum(len(node.parts) for node in order)
    if parts > _MAX_PARTS:
        return None
    _join_turns(root)
    _copy_small_rules(root, min(_COPIES_PER_PART * parts, _MAX_COPIES))
    order = bottom_up(root)
    automaton, recursive = _Automaton(order), set(order) - regular(order)
    for readings in _WAYS:
        with contextlib.suppress(_TooHard):
            search = _CutSearch(automaton, recursive, min(_STEPS_PER_PART * parts, _MAX_STEPS))
            return search.division(readings(search))
    return None
