"""Dividing a grammar into lexemes that are as large as they can be without losing a string.

llguidance's lexer runs all the lexemes that the parser allows at a place, goes on while any of them can take the next
byte, and never goes back. So it loses a string if, after the same text, one reading ends a lexeme before a byte that
another reading takes within a lexeme. Lexemes of one character never do that, but they make every mask slow.

We start with the largest lexemes, follow all readings at once through an automaton that accepts at least the grammar's
strings, and cut a lexeme wherever it could run past the end of another.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Container, Iterable

from strata_jax.text.gbnf.automaton import Automaton, Point
from strata_jax.text.gbnf.nodes import Character, Division, Gap, Node, Ranges, bottom_up, regular
from strata_jax.text.gbnf.rewriting import copy_small_rules, join_turns

# A search can take exponential time, so it gets steps in proportion to the grammar's size.
_STEPS_PER_PART, _MAX_STEPS = 1_000, 1_000_000
_COPIES_PER_PART, _MAX_COPIES = 100, 50_000
_MAX_PARTS = 200_000  # with more, a search has no hope of ending within its steps

_Readings = frozenset[Point]  # all the points that some text leads to


class _TooHard(Exception):
    """The search has used up its steps."""


def _first_bytes(ranges: Ranges) -> int:
    """Return, as bits, at least the bytes that the characters start with in UTF-8."""
    bits = 0
    for low, high in ranges:
        bits |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return bits


class _Search:
    def __init__(self, automaton: Automaton, recursive: set[Node], steps: int) -> None:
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
        exits: dict[Point, list[tuple[int, Point]]] = collections.defaultdict(
            list
        )  # of groups; no byte is in two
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


_WAYS = (_Search.exact_readings, _Search.merged_readings)


def divide(root: Node) -> Division | None:
    """Choose the lexemes, or return None if each character must be one. The graph changes, but not its strings."""
    order = bottom_up(root)
    if root in regular(order):
        return Division()
    parts = sum(len(node.parts) for node in order)
    if parts > _MAX_PARTS:
        return None
    join_turns(root)
    copy_small_rules(root, min(_COPIES_PER_PART * parts, _MAX_COPIES))
    order = bottom_up(root)
    automaton, recursive = Automaton(order), set(order) - regular(order)
    for readings in _WAYS:
        with contextlib.suppress(_TooHard):
            search = _Search(automaton, recursive, min(_STEPS_PER_PART * parts, _MAX_STEPS))
            return search.division(readings(search))
    return None
