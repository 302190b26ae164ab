"""A finite automaton that accepts at least a grammar's strings, and knows where its gaps are."""

import collections
import itertools

from strata_jax.text.gbnf.nodes import Character, Choice, Gap, Node, Repeat

Point = int  # a state of the automaton


class Automaton:
    """It ignores the counts of repeats, and returns from a rule to any of its uses. `order` is bottom up."""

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
