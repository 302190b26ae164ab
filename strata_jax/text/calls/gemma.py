"""Gemma 4: `call:NAME{key:value}` between tags. Values are as in JSON, but for bare keys and its own quotes.

A string has no escapes, so it ends at the first quote.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from strata_jax.base.errors import StrataError
from strata_jax.text.calls import notation, schemas
from strata_jax.text.calls.schemas import dumps, literal
from strata_jax.text.calls.syntax import Cursor, Function, Reading, Syntax
from strata_jax.text.json_values import from_json
from strata_jax.text.messages import Schema, Tool, Toolbox

_QUOTE, _CLOSE = '<|"|>', "<tool_call|>"

_BARE_KEY = r"[^:,{}\[\]<\x00-\x20][^:,{}<\n]*"
_CLOSERS = {"{": "}", "[": "]"}
_MOST_RULES = 2_000  # for the values of one tool
_MOST_COUNTED = 256  # items of an array
_OF_NUMBERS = {"type", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_UNENFORCED = {
    "object": schemas.ACROSS_MEMBERS,
    "array": {"uniqueItems", "contains", "prefixItems", "unevaluatedItems", "not", "if"},
}
_UNENFORCED_OF_SCALARS = {"not", "if"}
_COMMON = f"""
QUOTE: {literal(_QUOTE)}
ANY: /(?s:.*)/
NO_QUOTE: ANY & ~(ANY QUOTE ANY)
ANY_KEY: (/{_BARE_KEY}/ | QUOTE NO_QUOTE QUOTE) ":"
"""


def _written_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else _written(key)


def _written(value: Any) -> str:
    if isinstance(value, str):
        return f"{_QUOTE}{value}{_QUOTE}"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_written_key(key)}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return json.dumps(value)


def _key_terminal(key: str) -> str:
    spellings = dict.fromkeys([_written_key(key), _written(key)])
    return " | ".join(literal(f"{spelling}:") for spelling in spellings)


_NOTATION = notation.Notation(first="", separator='","', key=_key_terminal, any_key="ANY_KEY", end='"}"')


class _ToolRules:
    """The Lark rules of one tool's arguments. Equal schemas share a rule, which is also how a recursive one ends."""

    def __init__(self, name: str, tool: Tool) -> None:
        self._name, self._tool = name, tool
        self._names: dict[str, str] = {}
        self._waiting: list[tuple[str, Any]] = []
        self.unenforced = schemas.across_members(tool)
        self.lines = notation.member_rules(name, schemas.outermost(tool), _NOTATION, self._rule_for)
        while self._waiting:
            self._define(*self._waiting.pop())

    def _rule_for(self, schema: Any) -> str:
        own = schema if isinstance(schema, dict) else {}
        key = json.dumps(own, sort_keys=True)
        if key not in self._names:
            if len(self._names) == _MOST_RULES:
                raise StrataError(f"the tool {self._tool.name} has over the limit of {_MOST_RULES:,} schemas")
            self._names[key] = f"{self._name}_value{len(self._names)}"
            self._waiting.append((self._names[key], own))
        return self._names[key]

    def _define(self, name: str, schema: Schema) -> None:
        self.unenforced |= schemas.inexact_keywords(schema, self._tool.parameters)
        choices = list(schemas.alternatives(schema, self._tool.parameters))
        if not choices:
            raise StrataError(f"the tool {self._tool.name} has a schema that no value fits")
        bodies = [self._alternative(f"{name}_{i}", choice) for i, choice in enumerate(choices)]
        self.lines.append(f"{name}: {' | '.join(bodies)}")

    def _alternative(self, name: str, choice: Schema) -> str:
        kind = str(choice["type"])
        if isinstance(choice.get("enum"), list):
            return " | ".join(literal(_written(value)) for value in choice["enum"])
        unenforced = _UNENFORCED.get(kind, _UNENFORCED_OF_SCALARS)
        self.unenforced |= {key for key in unenforced if choice.get(key, False) is not False}
        if kind == "string":
            text = schemas.text_terminal(choice, "NO_QUOTE") or "NO_QUOTE"
            self.lines.append(f"{name.upper()}: QUOTE ({text}) QUOTE")
            return name.upper()
        if kind == "object":
            self.lines += notation.member_rules(name, choice, _NOTATION, self._rule_for)
            return f'"{{" {name}'
        if kind == "array":
            return f'"[" {self._items(choice)} "]"'
        if kind == "null":
            return '"null" | "None"'
        return schemas.json_rule({key: choice[key] for key in choice if key in _OF_NUMBERS}, self._tool)

    def _count(self, array: Schema, key: str) -> int | None:
        if key not in array:
            return None
        if type(array[key]) is not int or not 0 <= array[key] <= _MOST_COUNTED:
            self.unenforced.add(key)
            return None
        return array[key]

    def _items(self, array: Schema) -> str:
        least, most = self._count(array, "minItems") or 0, self._count(array, "maxItems")
        schema = True if "prefixItems" in array else array.get("items")
        if most == 0 or schema is False:
            return ""
        item = self._rule_for(schema)
        least_more = max(least - 1, 0)
        most_more = "" if most is None else most - 1
        listed = item if most == 1 else f'{item} ("," {item}){{{least_more},{most_more}}}'
        return listed if least else f"({listed})?"


def _read_key(cursor: Cursor) -> Reading[None]:
    yield from cursor.skip_space()
    if (yield from cursor.accept(_QUOTE)):
        yield from notation.read_string(cursor, [_QUOTE])
        yield from cursor.expect(":")
    else:
        key = yield from cursor.until(":")
        cursor.emit("arguments", dumps(key))
    cursor.emit("arguments", ": ")


def _read_scalar(cursor: Cursor) -> Reading[None]:
    if (yield from cursor.accept(_QUOTE)):
        yield from notation.read_string(cursor, [_QUOTE])
        return
    start = cursor.at
    while (yield from cursor.peek()) not in (",", "}", "]"):
        yield from cursor.take()
    word = cursor.text[start : cursor.at].strip()
    value = None if word == "None" else word  # as the first templates show a null
    with contextlib.suppress(ValueError):
        value = from_json(word)
    cursor.emit("arguments", dumps(value))


def _read_arguments(cursor: Cursor) -> Reading[None]:
    """Read the arguments from after their opening brace. It keeps its own stack, since a model can nest without end."""
    cursor.emit("arguments", "{")
    closers, is_first = ["}"], True
    while closers:
        yield from cursor.skip_space()
        if (yield from cursor.accept(closers[-1])):
            cursor.emit("arguments", closers.pop())
            is_first = False
            continue
        if not is_first:
            yield from cursor.expect(",")
            cursor.emit("arguments", ", ")
        if closers[-1] == "}":
            yield from _read_key(cursor)
        yield from cursor.skip_space()
        opener = yield from cursor.accept(*_CLOSERS)
        if opener:
            cursor.emit("arguments", opener)
            closers.append(_CLOSERS[opener])
        else:
            yield from _read_scalar(cursor)
        is_first = bool(opener)


class GemmaCalls(Syntax):
    tags = ("<|tool_call>",)
    inner_tags = (_QUOTE, _CLOSE)
    lead = "call:"
    opening = "<|tool_call>call:"

    def fits(self, template: str) -> bool:
        return self.opening in template and _QUOTE in template

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        heads = sorted((f"{name}{{" for name in tools), key=len, reverse=True)  # a name may have a brace
        head = yield from cursor.expect(*heads)
        cursor.emit("call", head.removesuffix("{"))
        yield from _read_arguments(cursor)
        yield from cursor.expect(_CLOSE)

    def rules(self, toolbox: Toolbox) -> str:
        tools = list(enumerate(toolbox.tools.values()))
        heads = [literal(f"{tool.name}{{") + f" tool{i}" for i, tool in tools]
        bodies = [line for i, tool in tools for line in _ToolRules(f"tool{i}", tool).lines]
        return "\n".join([f"call: ({' | '.join(heads)}) {literal(_CLOSE)}", *bodies, _COMMON])

    def unenforced_keyword(self, tool: Tool) -> str | None:
        with contextlib.suppress(StrataError):  # `rules` reports that
            return min(_ToolRules("tool", tool).unenforced, default=None)
        return None

    def written(self, calls: Sequence[Function]) -> str:
        return "".join(f"{self.opening}{call['name']}{_written(call['arguments'])}{_CLOSE}" for call in calls)
