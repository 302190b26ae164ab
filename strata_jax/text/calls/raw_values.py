"""Values as Qwen's XML and GLM write them: a string as raw text, and all else as JSON.

So only the schema says whether `12` is a string.
"""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from strata_jax.text.calls import schemas
from strata_jax.text.calls.cursor import Cursor, Reading
from strata_jax.text.json_text import from_json
from strata_jax.text.tools import Schema, Tool

_PYTHONS = {
    "None": None,
    "True": True,
    "False": False,
}  # as templates show past calls, and so as models write them


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def written(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value)


def choices_of(tool: Tool, key: str) -> list[Schema]:
    """The schemas, of one type each, of which a parameter's value fits one."""
    schema = schemas.outermost(tool)
    own = schemas.properties(schema).get(key, schemas.unlisted(schema))
    is_nullable = isinstance(own, dict) and own.get("nullable") is True  # as OpenAPI says it
    return [*schemas.alternatives(own, tool.parameters), *[{"type": "null"}] * is_nullable]


def _fits(value: Any, choices: Sequence[Schema]) -> bool:
    """By its type, and any `enum`."""
    return any(
        schemas.has_type(value, [choice["type"]]) and value in schemas.listed_or(choice, [value])
        for choice in choices
    )


def typed(text: str, choices: Sequence[Schema]) -> Any:
    """Text that could be either a string or another value is that value, unless an `enum` lists the string."""
    if any(text in schemas.listed_or(choice, []) for choice in choices):
        return text
    with contextlib.suppress(ValueError):
        value = _PYTHONS[text] if text in _PYTHONS else from_json(text)
        may_be_text = any(choice["type"] == "string" for choice in choices)
        if not isinstance(value, str) and (_fits(value, choices) or not may_be_text):
            return value
    return text


def read_string(cursor: Cursor, ends: Sequence[str]) -> Reading[str]:
    """Emits it as JSON, as it comes. Gives the one of `ends` that ended it."""
    cursor.emit("arguments", '"')
    while not (end := (yield from cursor.accept(*ends))):
        character = yield from cursor.take()
        escaped = dumps(character)[1:-1]
        cursor.emit("arguments", escaped)
    cursor.emit("arguments", '"')
    return end


def read(cursor: Cursor, choices: Sequence[Schema], ends: Sequence[str]) -> Reading[str]:
    """As `read_string`, for a value of any type. One that may be no string is emitted only at its end."""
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
    """For a value and the terminal `END`, or none if it is free text. `NO_END` is the text that a string may be."""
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
