"""Parsing GBNF as llama.cpp does, into a graph. Left recursion, and any letter or `_` in a name, are allowed too."""

import dataclasses
import re
import sys
from collections.abc import Iterable
from typing import NoReturn

from strata_jax.base.errors import StrataError, brief

Ranges = tuple[tuple[int, int], ...]  # of code points, with both ends; sorted and apart

_MAX_ELEMENTS = 100_000  # names, literals, brackets, operators, ranges and a literal's different characters
_MAX_LEAST = 2_000  # times that a repeat may demand, as in llama.cpp
_ENDLESS = 10**9  # no answer is so long, and llguidance counts in 32 bits

_SPACE = re.compile(r"(?:[ \t]++|#[^\r\n]*+)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]++|#[^\r\n]*+)*+")
_NAME = re.compile(r"[\w-]+")
_DEFINES = re.compile("::=")
_LITERAL = re.compile(r'"((?:[^"\\]++|\\.)*+)"', re.DOTALL)
_CLASS = re.compile(r"\[(\^?+)((?:[^\]\\]++|\\.)*+)\]", re.DOTALL)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_RANGE = re.compile(rf"({_CHARACTER.pattern})(?:-({_CHARACTER.pattern}))?", re.DOTALL)
_COUNTS = re.compile(r"\{_([0-9]+)_(?:(,)_([0-9]*)_)?\}".replace("_", _SPACE_AND_LINES.pattern))
_TOKEN = re.compile(r"!?<[^>\r\n]*>")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {same: same for same in '\\"[]-'}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_NOT_CHARACTERS = [(0xD800, 0xDFFF), (sys.maxunicode + 1, 1 << 32)]


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """An expression of a grammar. Nodes are equal only to themselves, since the graph has cycles."""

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


def _all_but(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Return the characters that are in none of the ranges, which may overlap. A backward range is empty."""
    others, start = [], 0
    for low, high in sorted([*ranges, *_NOT_CHARACTERS]):
        if low <= high:
            if start < low:
                others.append((start, low - 1))
            start = max(start, high + 1)
    return tuple(others)


def _count(digits: str) -> int:
    """Read a number of any length; those past `_ENDLESS` stay past it."""
    return int(digits.lstrip("0")[:11] or "0")


def _sequence(parts: list[Node]) -> Node:
    return parts[0] if len(parts) == 1 else Concatenation(parts)


class _GbnfParser:
    def __init__(self, source: str) -> None:
        self._source, self._at, self._elements = source, 0, 0
        self._rules: dict[str, Rule] = {}
        self._first_seen: dict[str, int] = {}
        self._characters: dict[str, Character] = {}  # by their spelling in a literal

    def _refuse(self, cause: str) -> NoReturn:
        line = len(re.findall(r"\r\n?|\n", self._source[: self._at])) + 1
        raise StrataError(f"grammar cannot be used: line {line}: {cause}")

    def _expected(self, what: str) -> NoReturn:
        found = re.split(r"[\r\n]", self._source[self._at : self._at + 20])[0]
        self._refuse(f"expected {what}, not {brief(found) if found else 'the end of the line'}")

    def _add_elements(self, count: int) -> None:
        self._elements += count
        if self._elements > _MAX_ELEMENTS:
            self._refuse(f"it has over the limit of {_MAX_ELEMENTS:,} elements")

    def _peek(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        return pattern.match(self._source, self._at) or self._expected(what)

    def _skip_space(self, *, lines: bool) -> None:
        self._at = self._peek(_SPACE_AND_LINES if lines else _SPACE, "space").end()

    def _code_point(self, spelling: str) -> int:
        if len(spelling) > 2:
            return int(spelling[2:], 16)
        if len(spelling) == 2 and spelling[1] not in _ESCAPES:
            self._refuse(f"the escape {brief(spelling)} is unknown or lacks digits")
        return ord(_ESCAPES[spelling[1]] if len(spelling) == 2 else spelling)

    def _one_of(self, ranges: Ranges, spelling: str) -> Character:
        if not ranges:
            self._refuse(f"{brief(spelling)} matches no character")
        return Character([], ranges)

    def _character(self, spelling: str) -> Character:
        if spelling not in self._characters:
            self._add_elements(1)
            code = self._code_point(spelling)
            is_character = not any(low <= code <= high for low, high in _NOT_CHARACTERS)
            self._characters[spelling] = self._one_of(((code, code),) if is_character else (), spelling)
        return self._characters[spelling]

    def _class(self, match: re.Match[str]) -> Node:
        if not match[2]:
            return Concatenation([])  # llama.cpp reads [] and [^] as ""
        listed = dict.fromkeys(_RANGE.findall(match[2]))
        self._add_elements(len(listed) - 1)
        others = _all_but((self._code_point(low), self._code_point(high or low)) for low, high in listed)
        return self._one_of(others if match[1] else _all_but(others), match[0])

    def _rule(self) -> Rule:
        """Read a rule's name, and return its node, which has no parts until it is defined."""
        name = self._peek(_NAME, "a rule's name")[0]
        self._first_seen.setdefault(name, self._at)
        self._at += len(name)
        return self._rules.setdefault(name, Rule([]))

    def _item(self, sign: str) -> Node:
        """Read a literal, a class, a dot or a name, which starts with `sign`."""
        node: Node
        if sign == '"':
            match = self._peek(_LITERAL, "a literal that is closed")
            node = _sequence([*map(self._character, _CHARACTER.findall(match[1]))])
            self._at = match.end()
        elif sign == "[":
            match = self._peek(_CLASS, "a class that is closed")
            node = self._class(match)
            self._at = match.end()
        elif sign == ".":
            node = Character([], _all_but([]))
            self._at += 1
        elif token := _TOKEN.match(self._source, self._at):
            self._refuse(f"the token reference {brief(token[0])} is not supported; write its text in quotes")
        else:
            self._peek(_NAME, "a literal, a class, a name or a group")
            node = self._rule()
        return node

    def _repeated(self, node: Node, sign: str) -> Node:
        """Read the operator or counts that start with `sign`, and apply them to `node`."""
        if sign in _OPERATORS:
            self._at += 1
            return Repeat([node], *_OPERATORS[sign])
        match = self._peek(_COUNTS, "{m}, {m,} or {m,n}")
        least = _count(match[1])
        most = _count(match[3]) if match[3] else _ENDLESS if match[2] else least
        if least > _MAX_LEAST:
            self._refuse(f"a repeat's least count is over the limit of {_MAX_LEAST:,}")
        if most < least:
            self._refuse(f"the counts {brief(match[0])} are in the wrong order")
        self._at = match.end()
        return Repeat([node], least, most if most < _ENDLESS else None) if most else Concatenation([])

    def _alternatives(self) -> list[Node]:
        """Read a rule's body. It goes on past a line's end after `::=` or `|`, and within a group."""
        groups: list[list[list[Node]]] = [[[]]]  # for the body and each open group, each alternative's items
        sign = "|"
        while True:
            self._add_elements(1)
            is_nested = len(groups) > 1
            self._skip_space(lines=is_nested or sign == "|")
            sign, items = self._source[self._at : self._at + 1], groups[-1][-1]
            if sign in ("", "\r", "\n"):
                return self._expected("')'") if is_nested else [*map(_sequence, groups[0])]
            if sign == "|":
                groups[-1].append([])
                self._at += 1
            elif sign == "(":
                groups.append([[]])
                self._at += 1
            elif sign == ")" and is_nested:
                choices = [*map(_sequence, groups.pop())]
                groups[-1][-1].append(choices[0] if len(choices) == 1 else Choice(choices))
                self._at += 1
            elif sign in "*+?{" and items:
                items.append(self._repeated(items.pop(), sign))
            else:
                items.append(self._item(sign))

    def root(self) -> Rule:
        self._skip_space(lines=True)
        while self._at < len(self._source):
            rule = self._rule()
            self._skip_space(lines=False)
            self._at = self._peek(_DEFINES, "'::='").end()
            rule.parts = self._alternatives()  # of two definitions, the last holds
            self._skip_space(lines=True)
        for name, rule in self._rules.items():
            if not rule.parts:
                self._at = self._first_seen[name]
                self._refuse(f"the rule {brief(name)} is not defined")
        if "root" not in self._rules:
            raise StrataError("grammar cannot be used: it has no rule named root")
        return self._rules["root"]


def parse(source: str) -> Rule:
    """Return the rule `root`, or refuse the source with the line at fault."""
    return _GbnfParser(source).root()
