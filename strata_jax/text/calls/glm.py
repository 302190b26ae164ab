"""GLM-4.5 and later: the function's name after the tag, and a pair of tags for each key and each value.

GLM-4.7 writes nothing between the tags, and earlier models a newline. A string ends at the first closing tag.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from strata_jax.base.errors import StrataError
from strata_jax.text.calls import notation, schemas
from strata_jax.text.calls.schemas import dumps
from strata_jax.text.calls.syntax import Cursor, Function, Reading, Syntax
from strata_jax.text.messages import Schema, Tool, Toolbox

_KEY, _END_KEY, _VALUE, _END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_LAST = "</tool_call>"
_AFTER_NAME = _KEY, _LAST, f"\n{_KEY}", f"\n{_LAST}"

_COMMON = rf"""
MORE: "\n"? "{_KEY}"
LAST: "\n"? "{_LAST}"
THEN_VALUE: "{_END_KEY}" "\n"? "{_VALUE}"
ANY_KEY: /[^<\n]+/ THEN_VALUE
ANY: /(?s:.*)/
END: "{_END_VALUE}"
NO_END: ~(ANY END ANY)
text[lazy]: ANY END
"""


def _key_terminal(key: str) -> str:
    if "<" in key or "\n" in key:
        raise StrataError(f"the parameter {key!r:.80} cannot be written in this model's calls")
    return f"{schemas.literal(key)} THEN_VALUE"


_NOTATION = notation.Notation(
    first="MORE", separator="MORE", key=_key_terminal, any_key="ANY_KEY", end="LAST"
)


def _parameter_rules(name: str, tool: Tool) -> list[str]:
    lines, numbers = [], itertools.count()

    def value(schema: Any) -> str:
        own = f"{name}_value{next(numbers)}"
        held = notation.value_rules(own, schema, tool)
        lines.extend(held)
        return own if held else "text"

    return notation.member_rules(name, schemas.outermost(tool), _NOTATION, value) + lines


def _read_json(cursor: Cursor, choices: list[Schema]) -> Reading[None]:
    """Read a value that is no string. A closing tag within one of its strings ends nothing."""
    start, in_string = cursor.at, False
    while in_string or not (yield from cursor.accept(_END_VALUE)):
        character = yield from cursor.take()
        if in_string and character == "\\":
            yield from cursor.take()
        elif character == '"':
            in_string = not in_string
    text = cursor.text[start : cursor.at].removesuffix(_END_VALUE)
    cursor.emit("arguments", dumps(notation.typed(text, choices)))


def _written_call(call: Function) -> str:
    parameters = "".join(
        f"{_KEY}{key}{_END_KEY}{_VALUE}{notation.raw_text(value)}{_END_VALUE}"
        for key, value in call["arguments"].items()
    )
    return f"{GlmCalls.opening}{call['name']}{parameters}{_LAST}"


class GlmCalls(Syntax):
    tags = ("<tool_call>",)
    lead = ""
    opening = tags[0]

    def fits(self, template: str) -> bool:
        return all(tag in template for tag in ("<tool_call>", _KEY, _VALUE))

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        passed = yield from cursor.expect(*(name + then for name in tools for then in _AFTER_NAME))
        tool = tools[passed.partition("<")[0].rstrip()]
        cursor.emit("call", tool.name)
        cursor.emit("arguments", "{")
        separator = ""
        while passed.endswith(_KEY):
            key = yield from cursor.until("<")
            yield from cursor.expect(_END_KEY.removeprefix("<"))
            yield from cursor.expect(_VALUE)
            cursor.emit("arguments", f"{separator}{dumps(key)}: ")
            choices = notation.choices_of(tool, key)
            if choices and all(choice["type"] != "string" for choice in choices):
                yield from _read_json(cursor, choices)
            else:
                yield from notation.read_value(cursor, choices, [_END_VALUE])
            passed = yield from cursor.expect(_KEY, _LAST)
            separator = ", "
        cursor.emit("arguments", "}")

    def rules(self, toolbox: Toolbox) -> str:
        tools = list(enumerate(toolbox.tools.values()))
        heads = [f"{schemas.literal(tool.name)} tool{i}" for i, tool in tools]
        bodies = [line for i, tool in tools for line in _parameter_rules(f"tool{i}", tool)]
        return "\n".join([f"call: {' | '.join(heads)}", *bodies, _COMMON])

    def unenforced_keyword(self, tool: Tool) -> str | None:
        return min(schemas.across_members(tool), default=None)

    def written(self, calls: Sequence[Function]) -> str:
        return "".join(map(_written_call, calls))
