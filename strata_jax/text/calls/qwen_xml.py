"""Qwen3-Coder, Qwen3.5 and later: a tag on its own line for the function, and for each parameter.

A value is raw text, so only the schema says whether `12` is a string, and only what follows a closing tag says
whether it ends the value.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from strata_jax.text.calls import qwen_xml_rules, schemas
from strata_jax.text.calls.cursor import Cursor, Mismatch, Reading
from strata_jax.text.calls.syntax import Function, Syntax
from strata_jax.text.plain import from_json
from strata_jax.text.tools import Tool, Toolbox

_MORE, _LAST = "<parameter=", "</function>\n</tool_call>"
_THEN = _MORE, _LAST, f"</function>\n{_MORE}"  # the last is a repair; see qwen_xml_rules.py
_ENDS = [f"{newline}</parameter>\n{then}" for newline in ("\n", "") for then in _THEN]
_ACROSS_PARAMETERS = {
    "$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "dependencies", "dependentRequired",
    "dependentSchemas", "minProperties", "maxProperties", "patternProperties", "propertyNames",
}  # fmt: skip


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _typed(text: str, types: list[str]) -> Any:
    with contextlib.suppress(ValueError):
        value = from_json(text)
        if not isinstance(value, str) and (schemas.has_type(value, types) or "string" not in types):
            return value
    return text


def _value(cursor: Cursor, types: list[str]) -> Reading[str]:
    """Emits it as JSON, a string as it comes. Gives the tags that ended it."""
    is_string, held = set(types) == {"string"}, []
    yield from cursor.accept("\n")
    cursor.emit("arguments", '"' if is_string else "")
    while not (end := (yield from cursor.accept(*_ENDS))):
        held.append((yield from cursor.take()))
        cursor.emit("arguments", _dumps(held.pop())[1:-1] if is_string else "")
    cursor.emit("arguments", '"' if is_string else _dumps(_typed("".join(held), types)))
    return end


class QwenXml(Syntax):
    tags = ("<tool_call>",)
    lead = "<function="
    opening = "<tool_call>\n<function="

    def fits(self, template: str) -> bool:
        return all(tag in template for tag in ("<tool_call>", "<function=", "<parameter="))

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        if not (tool := tools.get((yield from cursor.until(">")))):
            raise Mismatch
        cursor.emit("call", tool.name)
        cursor.emit("arguments", "{")
        end, separator = (yield from cursor.expect(_MORE, _LAST)), ""
        schema = schemas.outermost(tool)
        listed, others = schemas.properties(schema), schemas.unlisted(schema)
        while end.endswith(_MORE):
            if not (key := (yield from cursor.until(">"))):  # the other repair
                yield from cursor.expect(_LAST)
                break
            cursor.emit("arguments", f"{separator}{_dumps(key)}: ")
            choices = schemas.alternatives(listed.get(key, others), tool.parameters)
            end, separator = (yield from _value(cursor, [str(choice["type"]) for choice in choices])), ", "
        cursor.emit("arguments", "}")

    def rules(self, toolbox: Toolbox) -> str:
        return qwen_xml_rules.rules(list(toolbox.tools.values()))

    def unheld_rule(self, tool: Tool) -> str | None:
        return min(_ACROSS_PARAMETERS & schemas.outermost(tool).keys(), default=None)

    def written(self, calls: Sequence[Function]) -> str:
        def parameter(key: str, value: Any) -> str:
            return f"{_MORE}{key}>\n{value if isinstance(value, str) else _dumps(value)}\n</parameter>\n"

        bodies = ["".join(parameter(*item) for item in call["arguments"].items()) for call in calls]
        pairs = zip(calls, bodies, strict=True)
        return "\n".join(f"{self.opening}{call['name']}>\n{body}{_LAST}" for call, body in pairs)
