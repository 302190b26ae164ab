"""Granite 3: a tag, and then a JSON list of all the calls. The smaller models spell the tag in plain text."""

from collections.abc import Mapping, Sequence

from strata_jax.text.calls import json_object
from strata_jax.text.calls.cursor import Cursor, Reading
from strata_jax.text.calls.syntax import Function, Syntax
from strata_jax.text.tools import Tool, Toolbox


class GraniteCalls(Syntax):
    tags = ("<|tool_call|>", "<tool_call>")
    lead = "["
    opening = "<|tool_call|>["

    def fits(self, template: str) -> bool:
        return "<|tool_call|>" in template and "<|start_of_role|>" in template

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        separator = ","
        while separator == ",":
            yield from cursor.expect("{")
            yield from json_object.read(cursor, tools)
            separator = yield from cursor.expect(",", "]")

    def rules(self, toolbox: Toolbox) -> str:
        spaced = json_object.spaced
        lines = [
            f"call: OPEN object {'(NEXT object)*' if toolbox.parallel else ''} END",
            f"OPEN: {spaced('{')}",
            f"NEXT: {spaced(',', '{')}",
            f"END: {spaced(']')}",
        ]
        return "\n".join([*lines, json_object.rules(list(toolbox.tools.values()), either_order=True)])

    def written(self, calls: Sequence[Function]) -> str:
        return f"<|tool_call|>[{', '.join(map(json_object.written, calls))}]"
