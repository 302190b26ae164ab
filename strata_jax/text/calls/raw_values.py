"""Values as Qwen's XML and GLM write them: a string as raw text, and all else as JSON.

So only the schema says whether `12` is a string.
"""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from strata_jax.text.calls import schemas
from strata_jax.text.calls.cursor import Cursor, Reading
from strata_jax.text.plain import from_json
from strata_jax.text.tools import Tool


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def written(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value)


def types_of(tool: Tool, key: str) -> list[str]:
    schema = schemas.outermost(tool)
    own = schemas.properties(schema).get(key, schemas.unlisted(schema))
    return [str(choice["type"]) for choice in schemas.alternatives(own, tool.parameters)]


def typed(text: str, types: list[str]) -> Any:
    with contextlib.suppress(ValueError):
        value = from_json(text)
        if not isinstance(value, str) and (schemas.has_type(value, types) or "string" not in types):
            return value
    return text


def _read_string(cursor: Cursor, ends: Sequence[str]) -> Reading[str]:
    cursor.emit("arguments", '"')
    while not (end := (yield from cursor.accept(*ends))):
        character = yield from cursor.take()
        escaped = dumps(character)[1:-1]
        cursor.emit("arguments", escaped)
    cursor.emit("arguments", '"')
    return end


def read(cursor: Cursor, types: list[str], ends: Sequence[str]) -> Reading[str]:
    """Emits it as JSON, a string as it comes. Gives the one of `ends` that ended it."""
    if set(types) == {"string"}:
        return (yield from _read_string(cursor, ends))
    held = []
    cursor.commit()
    while not (end := (yield from cursor.accept(*ends))):
        held.append((yield from cursor.take()))
        cursor.commit()
    cursor.emit("arguments", dumps(typed("".join(held), types)))
    return end


def rules(name: str, schema: Any, tool: Tool) -> list[str]:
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
    return [*lines, f"{name}: {' | '.join(bodies)}"]
