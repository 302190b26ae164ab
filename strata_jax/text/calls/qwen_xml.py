"""Qwen3-Coder, Qwen3.5 and later: a tag on its own line for the function, and for each parameter.

A value is raw text, so only what follows a closing tag says whether it ends the value.
"""

from collections.abc import Mapping, Sequence

from strata_jax.text.calls import qwen_xml_rules, raw_values, schemas
from strata_jax.text.calls.cursor import THE_END, Cursor, Mismatch, Reading
from strata_jax.text.calls.syntax import Function, Syntax
from strata_jax.text.tools import Tool, Toolbox

_MORE, _LAST = "<parameter=", "</function>\n</tool_call>"
_UNCLOSED = (
    f"</function>{THE_END}",
    f"</function>\n{THE_END}",
)  # a model that left out one tag leaves out both
_THEN = _MORE, _LAST, *_UNCLOSED, f"</function>\n{_MORE}"  # the last is a repair; see qwen_xml_rules.py
_ENDS = [f"{newline}</parameter>\n{then}" for newline in ("\n", "") for then in _THEN]


def _written_call(call: Function) -> str:
    parameters = "".join(
        f"{_MORE}{key}>\n{raw_values.written(value)}\n</parameter>\n"
        for key, value in call["arguments"].items()
    )
    return f"{QwenXml.opening}{call['name']}>\n{parameters}{_LAST}"


class QwenXml(Syntax):
    tags = ("<tool_call>",)
    lead = "<function="
    opening = "<tool_call>\n<function="
    may_lack_tag = True  # a habit of Qwen3-Coder's

    def fits(self, template: str) -> bool:
        return all(tag in template for tag in ("<tool_call>", "<function=", "<parameter="))

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        name = yield from cursor.until(">")
        if name not in tools:
            raise Mismatch
        tool = tools[name]
        cursor.emit("call", tool.name)
        cursor.emit("arguments", "{")
        passed = yield from cursor.expect(_MORE, _LAST, *_UNCLOSED)
        separator = ""
        while passed.endswith(_MORE):
            key = yield from cursor.until(">")
            if not key:  # the other repair
                yield from cursor.expect(_LAST)
                break
            cursor.emit("arguments", f"{separator}{raw_values.dumps(key)}: ")
            yield from cursor.accept("\n")
            passed = yield from raw_values.read(cursor, raw_values.choices_of(tool, key), _ENDS)
            separator = ", "
        cursor.emit("arguments", "}")

    def rules(self, toolbox: Toolbox) -> str:
        return qwen_xml_rules.rules(list(toolbox.tools.values()))

    def unheld_rule(self, tool: Tool) -> str | None:
        return min(schemas.across_members(tool), default=None)

    def written(self, calls: Sequence[Function]) -> str:
        return "\n".join(map(_written_call, calls))
