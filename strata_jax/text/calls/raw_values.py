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


def read(cursor: Cursor, types: list[str], ends: Sequence[str]) -> Reading[str]:
    """Emits it as JSON, a string as it comes. Gives the one of `ends` that ended it."""
    is_string, held = set(types) == {"string"}, []
    cursor.emit("arguments", '"' if is_string else "")
    while not (end := (yield from cursor.accept(*ends))):
        held.append((yield from cursor.take()))
        cursor.emit("arguments", dumps(held.pop())[1:-1] if is_string else "")
    cursor.emit("arguments", '"' if is_string else dumps(typed("".join(held), types)))
    return end


def rules(name: str, schema: Any, tool: Tool) -> list[str]:
    """For a value and the terminal `END`, or none if it is free text. `NO_END` is the text that a string may be."""
    choices = list(schemas.alternatives(schema, tool.parameters))
    strings = [schemas.text_terminal(choice, "NO_END") for choice in choices if choice["type"] == "string"]
    if not choices or "" in strings:
        return []
    lines, bodies = [], []
    if strings:
        lines.append(f"{name}_text[lazy]: ({' | '.join(f'({limits})' for limits in strings)}) END")
        bodies.append(f"{name}_text")
    if others := [kind for kind in schemas.TYPES[1:] if any(choice["type"] == kind for choice in choices)]:
        alone = schemas.standing_alone(schema, tool.parameters) | {"type": others}
        bodies.append(f"{schemas.json_rule(alone, tool)} END")
    return [*lines, f"{name}: {' | '.join(bodies)}"]
