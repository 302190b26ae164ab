"""Hermes, Qwen2.5, Qwen3 and Granite 4: one JSON object between each pair of tags."""

import re
from collections.abc import Mapping, Sequence

from strata_jax.text.calls import json_object
from strata_jax.text.calls.cursor import Cursor, Reading
from strata_jax.text.calls.syntax import Function, Syntax
from strata_jax.text.tools import Tool, Toolbox


class HermesCalls(Syntax):
    tags = ("<tool_call>",)
    lead = "{"
    opening = "<tool_call>\n{"

    def fits(self, template: str) -> bool:
        return "<tool_call>" in template and bool(re.search(r'"arguments\\?":', template))

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        yield from json_object.read(cursor, tools)
        yield from cursor.expect("</tool_call>")

    def rules(self, toolbox: Toolbox) -> str:
        objects = json_object.rules(list(toolbox.tools.values()), either_order=False)
        return f"call: object END\nEND: {json_object.spaced('</tool_call>')}\n{objects}"

    def written(self, calls: Sequence[Function]) -> str:
        return "\n".join(f"<tool_call>\n{json_object.written(call)}\n</tool_call>" for call in calls)
