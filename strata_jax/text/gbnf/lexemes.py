"""Dividing a grammar into lexemes that are as large as they can be without losing a string.

llguidance's lexer runs all the lexemes that the parser allows at a place, goes on while any of them can take the next
byte, and never goes back. So it loses a string if, after the same text, one reading ends a lexeme before a byte that
another reading takes within a lexeme. Lexemes of one character never do that, but they make every mask slow.

We start with the largest lexemes, follow all readings at once through an automaton that accepts at least the grammar's
strings, and cut a lexeme wherever it could run past the end of another.
"""

import collections
import copy
import functools
import itertools
from collections.abc import Container, Iterable

from strata_jax.text.gbnf.nodes import (
    Character,
    Choice,
    Division,
    Gap,
    Node,
    Ranges,
    Repeat,
    Sequence,
    bottom_up,
    regular,
)

_SMALL = (
    64  # nodes. A rule of up to this size is copied to each use, so that a cut in one use spares the others
)
_BASE_STEPS, _STEPS_PER_PART, _MAX_STEPS = 200_000, 100, 2_000_000

_Point = int  # a state of the automaton
_Readings = frozenset[_Point]  # all the points that some text leads to


class _TooHard(Exception):
    """The search has used up its steps."""


class _Budget:
    """The search can take exponential time, so it gets steps in proportion to the grammar's size."""

    def __init__(self, parts: int) -> None:
        self._left = min(_BASE_STEPS + _STEPS_PER_PART * parts, _MAX_STEPS)

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise _TooHard


def _first_bytes(ranges: Ranges) -> int:
    """Return, as bits, at least the bytes that the characters start with in UTF-8."""
    bits = 0
    for low, high in ranges:
        bits |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return bits


def _join_turns(order: list[Node], whole: set[Node]) -> None:
    """Rewrite `(text | nested)*` as `text* (nested text*)*`, where no lexeme ends between one text and the next."""
    for node in order:
        if not (isinstance(node, Repeat) and node.least <= 1 and node.most is None and node not in whole):
            continue
        (choice,) = node.parts
        if not isinstance(choice, Choice) or len(choice.parts) > _SMALL or whole.isdisjoint(choice.parts):
            continue
        text = Choice([part for part in choice.parts if part in whole])
        nested = Choice([part for part in choice.parts if part not in whole])
        turns = Repeat([Sequence([nested, Repeat([text], 0, None)])], node.least, None)
        both = Sequence([Repeat([text], 0, None), turns])
        node.parts = [Choice([both, Repeat([text], 1, None)]) if node.least else both]
        node.least = node.most = 1


def _copy_small_rules(order: list[Node], budget: _Budget) -> None:
    """Give each use of a small regular node a copy of its own."""

    def copied(node: Node) -> Node:
        if isinstance(node, Character):
            return node
        budget.spend(4 + len(node.parts))
        twin = copy.copy(node)
        twin.parts = [*map(copied, node.parts)]
        return twin

    sizes: dict[Node, int] = {}
    for node in order:
        size = sum(sizes.get(part, _SMALL) for part in node.parts) + (not isinstance(node, Character))
        if size <= _SMALL:
            sizes[node] = size
        else:
            node.parts = [copied(part) if part in sizes else part for part in node.parts]


class _Automaton:
    """It ignores the counts of repeats, and returns from a rule to any of its uses."""

    def __init__(self, order: list[Node]) -> None:
        self.jumps: dict[_Point, list[_Point]] = collections.defaultdict(list)  # that read nothing
        self.reads: dict[_Point, list[tuple[Character, _Point]]] = collections.defaultdict(list)
        self.gaps: dict[_Point, Gap] = {}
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

    def _gap(self, node: Node, index: int) -> _Point:
        point = next(self._points)
        self.gaps[point] = node, index
        return point

    def _connect(self, before: _Point, part: Node, after: _Point) -> None:
        if isinstance(part, Character):
            self.reads[before].append((part, after))
        elif part in self._ends:
            self.jumps[before].append(self._ends[part][0])
            self.jumps[self._ends[part][1]].append(after)
        else:
            self._ends[part] = before, after

    def _lay_out(self, node: Node, start: _Point, end: _Point) -> None:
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


class _Search:
    def __init__(self, order: list[Node], budget: _Budget) -> None:
        self._automaton, self._budget, self._division = _Automaton(order), budget, Division()
        self._first_bytes = functools.cache(lambda character: _first_bytes(character.ranges))
        self._split(set(order) - regular(order))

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

    def _reached(self, points: Iterable[_Point], stops: Container[Gap] = ()) -> dict[_Point, Gap | None]:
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
        self._budget.spend(steps)
        return reached

    def _next_bytes(self, points: Iterable[_Point]) -> int:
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

    def _after_a_character(self, points: Iterable[_Point]) -> set[_Readings]:
        """Return the readings that each possible next character leads to."""
        targets = collections.defaultdict(set)
        for point in self._reached(points):
            for character, target in self._automaton.reads.get(point, ()):
                targets[character].add(target)
        if len(targets) == 1:
            return {*map(frozenset, targets.values())}
        edges = collections.defaultdict(set)  # the code points at which characters start or stop matching
        for character in targets:
            self._budget.spend(2 * len(character.ranges))
            for low, high in character.ranges:
                edges[low].add(character)
                edges[high + 1].add(character)
        matching: set[Character] = set()
        found = set()
        for code in sorted(edges):
            matching ^= edges[code]
            self._budget.spend(sum(len(targets[character]) for character in matching))
            found.add(frozenset().union(*(targets[character] for character in matching)))
        return found

    def _all_readings(self) -> list[_Readings]:
        """List the readings of every text but the empty one, the shortest texts first."""
        found = list(self._after_a_character([self._automaton.start]))
        seen = set(found)
        for readings in found:
            self._budget.spend(8)
            new = self._after_a_character(readings) - seen
            seen |= new
            found += new
        return found

    def division(self) -> Division:
        """Cut until no lexeme overruns. A cut ends a lexeme in a new place, which others may overrun in turn."""
        all_readings, is_settled = self._all_readings(), False
        while not is_settled:
            is_settled = True
            for readings in all_readings:
                while gaps := self._overruns(readings):
                    self._division.cuts |= gaps
                    self._split(node for node, _ in gaps)
                    is_settled = False
        return self._division


def divide(root: Node) -> Division | None:
    """Choose the lexemes, or return None if each character must be one. The graph changes, but not its strings."""
    order = bottom_up(root)
    whole = regular(order)
    if root in whole:
        return Division()
    budget = _Budget(sum(len(node.parts) for node in order))
    try:
        _join_turns(order, whole)
        _copy_small_rules(bottom_up(root), budget)
        order = bottom_up(root)
        budget.spend(sum(4 + 4 * len(node.parts) for node in order))  # for the automaton
        return _Search(order, budget).division()
    except _TooHard:
        return None
