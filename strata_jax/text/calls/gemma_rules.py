"""The grammar of Gemma's calls. Its notation is not JSON at any depth, so llguidance compiles only the scalars."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from strata_jax.base.errors import StrataError
from strata_jax.text.calls import members, schemas
from strata_jax.text.calls.schemas import literal
from strata_jax.text.tools import Schema, Tool

QUOTE, CLOSE = '<|"|>', "<tool_call|>"

_BARE_KEY = r"[^:,{}\[\]<\x00-\x20][^:,{}<\n]*"
_MOST_RULES = 2_000  # for the values of one tool
_MOST_COUNTED = 256  # items of an array
_OF_NUMBERS = {"type", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_UNHELD = {
    "object": schemas.ACROSS_MEMBERS,
    "array": {"uniqueItems", "contains", "prefixItems", "unevaluatedItems", "not", "if"},
}
_UNHELD_OF_SCALARS = {"not", "if"}
_COMMON = f"""
QUOTE: {literal(QUOTE)}
ANY: /(?s:.*)/
NO_QUOTE: ANY & ~(ANY QUOTE ANY)
ANY_KEY: (/{_BARE_KEY}/ | QUOTE NO_QUOTE QUOTE) ":"
"""


def _written_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else written(key)


def written(value: Any) -> str:
    if isinstance(value, str):
        return f"{QUOTE}{value}{QUOTE}"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_written_key(key)}:{written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    return json.dumps(value)


def _key_terminal(key: str) -> str:
    spellings = dict.fromkeys([_written_key(key), written(key)])
    return " | ".join(literal(f"{spelling}:") for spelling in spellings)


_NOTATION = members.Notation(first="", separator='","', key=_key_terminal, any_key="ANY_KEY", end='"}"')


class _Values:
    """The rules of one tool. Equal schemas share a rule, which is also how a recursive one ends."""

    def __init__(self, name: str, tool: Tool) -> None:
        self._name, self._tool = name, tool
        self._names: dict[str, str] = {}
        self._waiting: list[tuple[str, Any]] = []
        self.unheld = schemas.across_members(tool)
        self.lines = members.member_rules(name, schemas.outermost(tool), _NOTATION, self._rule_for)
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
        self.unheld |= schemas.blurred(schema, self._tool.parameters)
        choices = list(schemas.alternatives(schema, self._tool.parameters))
        if not choices:
            raise StrataError(f"the tool {self._tool.name} has a schema that no value fits")
        ways = [self._way(f"{name}_{i}", choice) for i, choice in enumerate(choices)]
        self.lines.append(f"{name}: {' | '.join(ways)}")

    def _way(self, name: str, choice: Schema) -> str:
        kind = str(choice["type"])
        if isinstance(choice.get("enum"), list):
            return " | ".join(literal(written(value)) for value in choice["enum"])
        unheld = _UNHELD.get(kind, _UNHELD_OF_SCALARS)
        self.unheld |= {key for key in unheld if choice.get(key, False) is not False}
        if kind == "string":
            text = schemas.text_terminal(choice, "NO_QUOTE") or "NO_QUOTE"
            self.lines.append(f"{name.upper()}: QUOTE ({text}) QUOTE")
            return name.upper()
        if kind == "object":
            self.lines += members.member_rules(name, choice, _NOTATION, self._rule_for)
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
            self.unheld.add(key)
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


def rules(tools: Sequence[Tool]) -> str:
    heads = [literal(f"{tool.name}{{") + f" tool{i}" for i, tool in enumerate(tools)]
    bodies = [line for i, tool in enumerate(tools) for line in _Values(f"tool{i}", tool).lines]
    return "\n".join([f"call: ({' | '.join(heads)}) {literal(CLOSE)}", *bodies, _COMMON])


def unheld_rule(tool: Tool) -> str | None:
    with contextlib.suppress(StrataError):  # `rules` reports that
        return min(_Values("tool", tool).unheld, default=None)
    return None
