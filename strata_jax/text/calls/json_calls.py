"""Calls as JSON objects with a name and arguments, as Hermes, Qwen2.5, Qwen3 and Granite write them."""

import json
import re
from collections.abc import Mapping, Sequence

from strata_jax.text.calls import schemas
from strata_jax.text.calls.syntax import Cursor, Function, Mismatch, Reading, Syntax
from strata_jax.text.messages import Tool, Toolbox

_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}


def read_arguments(cursor: Cursor, *, emit: bool = True) -> Reading[None]:
    """Read a JSON object, and with `emit` pass it on as it comes."""
    piece = yield from cursor.expect("{")
    depth, in_string = 1, False
    while True:
        if emit:
            cursor.emit("arguments", piece)
        if depth == 0:
            return
        piece = yield from cursor.take()
        if piece == "\\":
            piece += yield from cursor.take()
        elif piece == '"':
            in_string = not in_string
        elif not in_string:
            depth += _DEPTHS.get(piece, 0)


def _name(cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
    yield from cursor.expect('"')
    name = yield from cursor.until('"')
    if name not in tools:
        raise Mismatch
    cursor.emit("call", name)


def _key(cursor: Cursor, *keys: str) -> Reading[str]:
    key = yield from cursor.expect(*map(json.dumps, keys))
    yield from cursor.expect(":")
    return key.strip('"')


def _read_call(cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
    """Read a call from after its opening brace. Arguments that come before the name are held back."""
    if (yield from _key(cursor, "name", "arguments")) == "arguments":
        start = cursor.at
        yield from read_arguments(cursor, emit=False)
        arguments = cursor.text[start : cursor.at].lstrip()
        yield from cursor.expect(",")
        yield from _key(cursor, "name")
        yield from _name(cursor, tools)
        cursor.emit("arguments", arguments)
    else:
        yield from _name(cursor, tools)
        if (yield from cursor.expect(",", "}")) == "}":
            cursor.emit("arguments", "{}")
            return
        yield from _key(cursor, "arguments")
        yield from read_arguments(cursor)
    yield from cursor.expect("}")
    cursor.commit()


def _spaced(*words: str) -> str:
    """Return the body of a Lark terminal: these words, each after optional white space."""
    return " ".join(f"/{schemas.GAP}?/ {schemas.literal(word)}" for word in words)


def _object_rules(toolbox: Toolbox, *, either_order: bool) -> str:
    """Return Lark, in which `object` is what follows a call's opening brace."""
    key = _spaced('"arguments"', ":") + f" /{schemas.GAP}?/"
    lines = [f"ARGUMENTS: {key}", f"COMMA: {_spaced(',')}", f"CLOSE: {_spaced('}')}"]
    choices = []
    for i, tool in enumerate(toolbox.tools.values()):
        name = _spaced('"name"', ":", f'"{tool.name}"')
        lines += [f"FIRST{i}: {name} COMMA ARGUMENTS", f"arguments{i}: {schemas.arguments_rule(tool)}"]
        choices.append(f"FIRST{i} arguments{i} CLOSE")
        if either_order:
            lines.append(f"LAST{i}: COMMA {name} CLOSE")
            choices.append(f"ARGUMENTS arguments{i} LAST{i}")
    return "\n".join([*lines, f"object: {' | '.join(choices)}"])


def _written_call(call: Function) -> str:
    return schemas.dumps({"name": call["name"], "arguments": call["arguments"]})


class HermesCalls(Syntax):
    """`<tool_call>{"name": "f", "arguments": {}}</tool_call>`, once for each call."""

    tags = ("<tool_call>",)
    lead = "{"
    opening = "<tool_call>\n{"

    def fits(self, template: str) -> bool:
        return "<tool_call>" in template and bool(re.search(r'"arguments\\?":', template))

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        yield from _read_call(cursor, tools)
        yield from cursor.expect("</tool_call>")

    def rules(self, toolbox: Toolbox) -> str:
        objects = _object_rules(toolbox, either_order=False)
        return f"call: object END\nEND: {_spaced('</tool_call>')}\n{objects}"

    def written(self, calls: Sequence[Function]) -> str:
        return "\n".join(f"<tool_call>\n{_written_call(call)}\n</tool_call>" for call in calls)


class GraniteCalls(Syntax):
    """`<|tool_call|>[{"name": "f", "arguments": {}}]`, with all the calls in one list."""

    tags = ("<|tool_call|>", "<tool_call>")
    lead = "["
    opening = "<|tool_call|>["

    def fits(self, template: str) -> bool:
        return "<|tool_call|>" in template and "<|start_of_role|>" in template

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        separator = ","
        while separator == ",":
            yield from cursor.expect("{")
            yield from _read_call(cursor, tools)
            separator = yield from cursor.expect(",", "]")

    def rules(self, toolbox: Toolbox) -> str:
        lines = [
            f"call: OPEN object {'(NEXT object)*' if toolbox.parallel else ''} END",
            f"OPEN: {_spaced('{')}",
            f"NEXT: {_spaced(',', '{')}",
            f"END: {_spaced(']')}",
        ]
        return "\n".join([*lines, _object_rules(toolbox, either_order=True)])

    def written(self, calls: Sequence[Function]) -> str:
        return f"<|tool_call|>[{', '.join(map(_written_call, calls))}]"
