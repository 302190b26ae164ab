"""Qwen3-Coder, Qwen3.5 and later: a tag on its own line for the function, and for each parameter.

A value is raw text, so only what follows a closing tag says whether it ends the value.
"""

from collections.abc import Iterable, Mapping, Sequence

from strata_jax.text.calls import qwen_xml_rules, raw_values, schemas
from strata_jax.text.calls.cursor import Cursor, Mismatch, Reading
from strata_jax.text.calls.syntax import Function, Syntax
from strata_jax.text.tools import Tool, Toolbox

_MORE, _END, _CLOSE = "<parameter=", "</function>", "\n</tool_call>"
_LAST = _END + _CLOSE
_REPAIR = f"\n{_MORE}"  # after `_END`; see qwen_xml_rules.py


def _ends(*thens: str) -> list[str]:
    """Of a value."""
    return [f"{newline}</parameter>\n{then}" for newline in ("\n", "") for then in thens]


def _read_call(cursor: Cursor, tools: Mapping[str, Tool], *, is_tagged: bool) -> Reading[None]:
    name = yield from cursor.until(">")
    if name not in tools:
        raise Mismatch
    tool, last = tools[name], _LAST if is_tagged else _END
    ends = _ends(_MORE, last, _END + _REPAIR) if is_tagged else _ends(_MORE, last)
    lacking = set(schemas.required(schemas.outermost(tool)))
    cursor.emit("call", tool.name)
    cursor.emit("arguments", "{")
    passed = yield from cursor.expect(_MORE, last)
    separator = ""
    while passed.endswith(_MORE):
        key = yield from cursor.until(">")
        if not key:  # the other repair
            yield from cursor.expect(last)
            break
        cursor.emit("arguments", f"{separator}{raw_values.dumps(key)}: ")
        yield from cursor.accept("\n")
        passed = yield from raw_values.read(cursor, raw_values.choices_of(tool, key), ends)
        lacking.discard(key)
        if passed.endswith(_END) and lacking:
            passed = yield from cursor.accept(_REPAIR)
        separator = ", "
    cursor.emit("arguments", "}")


def _written_call(call: Function) -> str:
    parameters = "".join(
        f"{_MORE}{key}>\n{raw_values.written(value)}\n</parameter>\n"
        for key, value in call["arguments"].items()
    )
    return f"{QwenXmlCalls.opening}{call['name']}>\n{parameters}{_LAST}"


class QwenXmlCalls(Syntax):
    tags = ("<tool_call>",)
    lead = "<function="
    opening = "<tool_call>\n<function="

    def fits(self, template: str) -> bool:
        return all(tag in template for tag in ("<tool_call>", "<function=", "<parameter="))

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        yield from _read_call(cursor, tools, is_tagged=True)

    def read_untagged(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        yield from _read_call(cursor, tools, is_tagged=False)
        yield from cursor.accept(_CLOSE)

    def untagged_openings(self, tools: Iterable[str]) -> list[str]:
        """Leaving out the tag is a habit of Qwen3-Coder's."""
        return [f"{self.lead}{name}>" for name in tools]

    def rules(self, toolbox: Toolbox) -> str:
        return qwen_xml_rules.rules(list(toolbox.tools.values()))

    def unheld_rule(self, tool: Tool) -> str | None:
        return min(schemas.across_members(tool), default=None)

    def written(self, calls: Sequence[Function]) -> str:
        return "\n".join(map(_written_call, calls))
