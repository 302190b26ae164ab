"""Gemma 4: `call:NAME{key:value}` between tags. Values are as in JSON, but for bare keys and its own quotes.

A string has no escapes, so it ends at the first quote.
"""

import contextlib
from collections.abc import Mapping, Sequence

from strata_jax.text.calls import gemma_rules, raw_values
from strata_jax.text.calls.cursor import Cursor, Reading
from strata_jax.text.calls.gemma_rules import CLOSE, QUOTE
from strata_jax.text.calls.raw_values import dumps
from strata_jax.text.calls.syntax import Function, Syntax
from strata_jax.text.json_text import from_json
from strata_jax.text.tools import Tool, Toolbox

_CLOSERS = {"{": "}", "[": "]"}


def _key(cursor: Cursor) -> Reading[None]:
    yield from cursor.skip_space()
    if (yield from cursor.accept(QUOTE)):
        yield from raw_values.read_string(cursor, [QUOTE])
        yield from cursor.expect(":")
    else:
        key = yield from cursor.until(":")
        cursor.emit("arguments", dumps(key))
    cursor.emit("arguments", ": ")


def _scalar(cursor: Cursor) -> Reading[None]:
    if (yield from cursor.accept(QUOTE)):
        yield from raw_values.read_string(cursor, [QUOTE])
        return
    start = cursor.at
    while (yield from cursor.peek()) not in (",", "}", "]"):
        yield from cursor.take()
    word = cursor.text[start : cursor.at].strip()
    value = None if word == "None" else word  # as the first templates show a null
    with contextlib.suppress(ValueError):
        value = from_json(word)
    cursor.emit("arguments", dumps(value))


def _arguments(cursor: Cursor) -> Reading[None]:
    """From after the opening brace. It keeps its own stack, since a model can nest without end."""
    cursor.emit("arguments", "{")
    closers, is_first = ["}"], True
    while closers:
        yield from cursor.skip_space()
        if (yield from cursor.accept(closers[-1])):
            cursor.emit("arguments", closers.pop())
            is_first = False
            continue
        if not is_first:
            yield from cursor.expect(",")
            cursor.emit("arguments", ", ")
        if closers[-1] == "}":
            yield from _key(cursor)
        yield from cursor.skip_space()
        opener = yield from cursor.accept(*_CLOSERS)
        if opener:
            cursor.emit("arguments", opener)
            closers.append(_CLOSERS[opener])
        else:
            yield from _scalar(cursor)
        is_first = bool(opener)


class GemmaCalls(Syntax):
    tags = ("<|tool_call>",)
    inner_tags = (QUOTE, CLOSE)
    lead = "call:"
    opening = "<|tool_call>call:"

    def fits(self, template: str) -> bool:
        return self.opening in template and QUOTE in template

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        heads = sorted((f"{name}{{" for name in tools), key=len, reverse=True)  # a name may have a brace
        head = yield from cursor.expect(*heads)
        cursor.emit("call", head.removesuffix("{"))
        yield from _arguments(cursor)
        yield from cursor.expect(CLOSE)

    def rules(self, toolbox: Toolbox) -> str:
        return gemma_rules.rules(list(toolbox.tools.values()))

    def unheld_rule(self, tool: Tool) -> str | None:
        return gemma_rules.unheld_rule(tool)

    def written(self, calls: Sequence[Function]) -> str:
        return "".join(
            f"{self.opening}{call['name']}{gemma_rules.written(call['arguments'])}{CLOSE}" for call in calls
        )
