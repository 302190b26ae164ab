"""Writing a grammar as Lark, in which each lexeme is a terminal and all else is rules."""

import functools
import itertools

from strata_jax.text.calls.schemas import literal
from strata_jax.text.gbnf.lexemes import Division
from strata_jax.text.gbnf.parser import Character, Choice, Node, Ranges, Repeat, Rule, bottom_up

# A longer expression gets a name. That keeps the output linear, and its brackets within llguidance's 30 levels.
_INLINE = 48


def _only_character(node: Node) -> str:
    """Return the character that the node is, or nothing if it is anything else."""
    if isinstance(node, Character) and node.ranges[0][0] == node.ranges[-1][1]:
        return chr(node.ranges[0][0])
    return ""


def _class(ranges: Ranges) -> str:
    def escaped(code: int) -> str:
        return rf"\x{code:02x}" if code < 256 else rf"\U{code:08x}"

    return "/[" + "".join(f"{escaped(low)}-{escaped(high)}" for low, high in ranges) + "]/"


def _operator(repeat: Repeat) -> str:
    counts = f"{{{repeat.least},{repeat.most or ''}}}"
    return {"{0,}": "*", "{1,}": "+", "{0,1}": "?", "{1,1}": ""}.get(counts, counts)


class _LarkWriter:
    def __init__(self, division: Division | None) -> None:
        self._division = division
        self._numbers = itertools.count()
        self._names: dict[tuple[str, bool], str] = {}  # of each definition, so that copies are written once
        self._operands: dict[Node, str] = {}  # how to refer to each node
        self._only_character = functools.cache(_only_character)
        self._lines: list[str] = []

    def _is_split(self, node: Node) -> bool:
        return node in self._division.split if self._division else not isinstance(node, Character)

    def _named(self, body: str, *, is_rule: bool) -> str:
        if (body, is_rule) not in self._names:
            self._names[body, is_rule] = name = f"{'r' if is_rule else 'T'}{next(self._numbers)}"
            self._lines.append(f"{name}: {body}")
        return self._names[body, is_rule]

    def _operand(self, node: Node) -> str:
        if node not in self._operands:  # it closes a cycle, and is defined later
            self._operands[node] = f"r{next(self._numbers)}"
        return self._operands[node]

    def _lexeme(self, body: str) -> str:
        return self._named(body, is_rule=False)

    def _in_turn(self, parts: list[Node]) -> str:
        """Write parts that follow each other within one lexeme."""
        words: list[str] = []
        for is_text, group in itertools.groupby(parts, lambda part: bool(self._only_character(part))):
            run = list(group)
            words += (
                [literal("".join(map(self._only_character, run)))] if is_text else map(self._operand, run)
            )
        return " ".join(words) or '""'

    def _terminal(self, node: Node) -> str:
        if isinstance(node, Character):
            return self._in_turn([node]) if self._only_character(node) else _class(node.ranges)
        if isinstance(node, Choice):
            return " | ".join(map(self._operand, node.parts))
        if isinstance(node, Repeat):
            return self._operand(node.parts[0]) + _operator(node)
        return self._in_turn(node.parts)

    def _run(self, parts: list[Node]) -> str:
        """Write what lies between two cuts: one part that is split, or one lexeme."""
        if len(parts) == 1 and (self._is_split(parts[0]) or isinstance(parts[0], Character)):
            return self._operand(parts[0])
        return self._lexeme(self._in_turn(parts))

    def _rule(self, node: Node) -> str:
        if isinstance(node, Choice):
            choices = [self._operand(part) for part in node.parts if self._is_split(part)]
            whole = [self._operand(part) for part in node.parts if not self._is_split(part)]
            return " | ".join([*choices, self._lexeme(" | ".join(whole))] if whole else choices)
        if isinstance(node, Repeat):
            return self._run(node.parts) + _operator(node)
        if not self._division:
            return " ".join(map(self._operand, node.parts)) or '""'
        cuts = [index for index in range(1, len(node.parts)) if (node, index) in self._division.cuts]
        ends = itertools.pairwise([0, *cuts, len(node.parts)])
        return " ".join(self._run(node.parts[start:end]) for start, end in ends)

    def lark(self, root: Node) -> str:
        for node in bottom_up(root):
            is_rule = self._is_split(node)
            body = self._rule(node) if is_rule else self._terminal(node)
            if node in self._operands:
                self._lines.append(f"{self._operands[node]}: {body}")
            elif isinstance(node, Rule) or len(body) > _INLINE:
                self._operands[node] = self._named(body, is_rule=is_rule)
            else:
                self._operands[node] = body if isinstance(node, Character) else f"({body})"
        return "\n".join([f"start: {self._operands[root]}", *self._lines])


def written(root: Node, division: Division | None) -> str:
    """Return the Lark of a grammar. With no division, each character is a lexeme."""
    return _LarkWriter(division).lark(root)
