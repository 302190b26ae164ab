"""What the families that do not write calls in JSON share: the grammar of an object, and raw values.

An object's members come in any order, each at most once, and the required ones at least once. Qwen's XML and GLM
write a string as raw text and any other value as JSON, so only the schema says whether `12` is a string.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from strata_jax.base.errors import StrataError
from strata_jax.text.calls import schemas
from strata_jax.text.calls.schemas import dumps
from strata_jax.text.calls.syntax import Cursor, Reading
from strata_jax.text.json_values import from_json
from strata_jax.text.messages import Schema, Tool

MOST_MEMBERS = 63  # llguidance notes those that have been given in the bits of one word
# Templates show past calls with these words, and so models write them.
_PYTHONS = {"None": None, "True": True, "False": False}


class Notation(NamedTuple):
    """How a family writes an object, in pieces of Lark."""

    first: str  # before the first key
    separator: str  # before each later one
    key: Callable[[str], str]  # a terminal's body: that key, and all up to its value
    any_key: str  # the same for every key
    end: str


class Members:
    """What an object's schema allows. In the conditions, bit `i` says that the `i`th of `listed` has been given."""

    def __init__(self, schema: Schema) -> None:
        self.named = schemas.named(schema)  # the required ones come first
        self.listed = {key: own for key, own in self.named.items() if own is not False}
        self.others = schemas.unlisted(schema)
        self.is_closed = self.others is False
        self.required = set(schemas.required(schema))
        self.has_enough = f"is_ones([0:{len(self.required)}])" if self.required else "true"
        self.has_all_listed = f"is_ones([0:{len(self.listed)}])"

    def other_key(self, any_key: str, key_terminal: Callable[[str], str]) -> str:
        """Return the body of a terminal for every key that the schema does not name."""
        return " & ".join([any_key, *(f"~({key_terminal(key)})" for key in self.named)])


def member_rules(name: str, schema: Schema, notation: Notation, value: Callable[[Any], str]) -> list[str]:
    """Return the rules, from `name`, of an object's members and end. `value` names the rule of a member's schema."""
    members = Members(schema)
    if len(members.listed) > MOST_MEMBERS:
        raise StrataError(f"an object has over the limit of {MOST_MEMBERS} properties for this model's calls")
    if members.is_closed and not members.listed:
        return [f"{name}: {notation.end}"]
    terminals, ways = [], []
    for i, (key, own) in enumerate(members.listed.items()):
        terminals.append(f"{name.upper()}_KEY{i}: {notation.key(key)}")
        ways.append(f"{name.upper()}_KEY{i} {value(own)} {name}_next::set_bit({i}) %if bit_clear({i})")
    if not members.is_closed:
        terminals.append(f"{name.upper()}_OTHER: {members.other_key(notation.any_key, notation.key)}")
        ways.append(f"{name.upper()}_OTHER {value(members.others)} {name}_next::_")
    has_room = f"not({members.has_all_listed})" if members.is_closed else "true"
    more = f"{notation.separator} {name}_member::_ %if {has_room}"
    or_empty = "" if members.required else f"| {notation.end}"
    return [
        f"{name}: {notation.first} {name}_member::0x0 {or_empty}",
        f"{name}_next::_ : {notation.end} %if {members.has_enough} | {more}",
        f"{name}_member::_ : {' | '.join(ways)}",
        *terminals,
    ]


def raw_text(value: Any) -> str:
    """Write a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else dumps(value)


def choices_of(tool: Tool, key: str) -> list[Schema]:
    """Return the schemas, of one type each, of which a parameter's value fits one."""
    schema = schemas.outermost(tool)
    own = schemas.properties(schema).get(key, schemas.unlisted(schema))
    is_nullable = isinstance(own, dict) and own.get("nullable") is True  # as OpenAPI says it
    return [*schemas.alternatives(own, tool.parameters), *[{"type": "null"}] * is_nullable]


def _fits(value: Any, choices: Sequence[Schema]) -> bool:
    """Whether a value has the type of one of the schemas, and is in any `enum` of it."""
    return any(
        schemas.has_type(value, choice["type"]) and value in schemas.listed_or(choice, [value])
        for choice in choices
    )


def typed(text: str, choices: Sequence[Schema]) -> Any:
    """Parse raw text. What could be a string or another value is that value, unless an `enum` lists the string."""
    if any(text in schemas.listed_or(choice, []) for choice in choices):
        return text
    with contextlib.suppress(ValueError):
        value = _PYTHONS[text] if text in _PYTHONS else from_json(text)
        may_be_text = any(choice["type"] == "string" for choice in choices)
        if not isinstance(value, str) and (_fits(value, choices) or not may_be_text):
            return value
    return text


def read_string(cursor: Cursor, ends: Sequence[str]) -> Reading[str]:
    """Read a raw string and emit it as JSON, as it comes. Return the one of `ends` that ended it."""
    cursor.emit("arguments", '"')
    while not (end := (yield from cursor.accept(*ends))):
        character = yield from cursor.take()
        cursor.emit("arguments", dumps(character)[1:-1])
    cursor.emit("arguments", '"')
    return end


def read_value(cursor: Cursor, choices: Sequence[Schema], ends: Sequence[str]) -> Reading[str]:
    """Do as `read_string`, for a value of any type. One that may be no string is emitted only at its end."""
    if {str(choice["type"]) for choice in choices} == {"string"}:
        return (yield from read_string(cursor, ends))
    held = []
    cursor.commit()
    while not (end := (yield from cursor.accept(*ends))):
        held.append((yield from cursor.take()))
        cursor.commit()
    cursor.emit("arguments", dumps(typed("".join(held), choices)))
    return end


def value_rules(name: str, schema: Any, tool: Tool) -> list[str]:
    """Return the rules of a raw value and the terminal `END`, or none for free text. A string is held to `NO_END`."""
    choices = list(schemas.alternatives(schema, tool.parameters))
    strings = [schemas.text_terminal(choice, "NO_END") for choice in choices if choice["type"] == "string"]
    if not choices or "" in strings:
        return []
    lines, bodies = [], []
    if strings:
        any_string = " | ".join(f"({limits})" for limits in strings)
        lines.append(f"{name}_text[lazy]: ({any_string}) END")
        bodies.append(f"{name}_text")
    kinds = [choice["type"] for choice in choices]
    others = [kind for kind in schemas.TYPES if kind != "string" and kind in kinds]
    if others:
        alone = schemas.standing_alone(schema, tool.parameters) | {"type": others}
        bodies.append(f"{schemas.json_rule(alone, tool)} END")
    bodies += [f'"{word}" END' for word, value in _PYTHONS.items() if _fits(value, choices)]
    return [*lines, f"{name}: {' | '.join(bodies)}"]
