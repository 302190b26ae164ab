"""Calls as JSON objects with a name and arguments, as Hermes, Qwen2.5, Qwen3 and Granite write them."""

import json
import re
from collections.abc import Mapping, Sequence

from strata_jax.text.calls import schemas
from strata_jax.text.calls.syntax import Cursor, Function, Mismatch, Reading, Syntax
from strata_jax.text.messages import Tool, Toolbox

_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}


def read_arguments(cursor: Cursor, *, emit: bool) -> Reading[str]:
    """Gives the text that it has not emitted."""
    held = []
    piece = yield from cursor.expect("{")
    depth, in_string = 1, False
    while True:
        if emit:
            cursor.emit("arguments", piece)
        else:
            held.append(piece)
        if depth == 0:
            return "".join(held)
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


def read(cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
    """From after its opening brace. Arguments that come before the name are held back."""
    if (yield from _key(cursor, "name", "arguments")) == "arguments":
        arguments = yield from read_arguments(cursor, emit=False)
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
        yield from read_arguments(cursor, emit=True)
    yield from cursor.expect("}")
    cursor.commit()


def spaced(*words: str) -> str:
    """The body of a Lark terminal: these words, each after optional white space."""
    return " ".join(f"/{schemas.GAP}?/ {schemas.literal(word)}" for word in words)


def rules(tools: Sequence[Tool], *, either_order: bool) -> str:
    """Lark, in which `object` is what follows the opening brace."""
    key = spaced('"arguments"', ":") + f" /{schemas.GAP}?/"
    lines = [f"ARGUMENTS: {key}", f"COMMA: {spaced(',')}", f"CLOSE: {spaced('}')}"]
    choices = []
    for i, tool in enumerate(tools):
        name = spaced('"name"', ":", f'"{tool.name}"')
        lines += [f"FIRST{i}: {name} COMMA ARGUMENTS", f"arguments{i}: {schemas.arguments_rule(tool)}"]
        choices.append(f"FIRST{i} arguments{i} CLOSE")
        if either_order:
            lines.append(f"LAST{i}: COMMA {name} CLOSE")
            choices.append(f"ARGUMENTS arguments{i} LAST{i}")
    return "\n".join([*lines, f"object: {' | '.join(choices)}"])


def written(call: Function) -> str:
    return json.dumps({"name": call["name"], "arguments": call["arguments"]}, ensure_ascii=False)


class HermesCalls(Syntax):
    tags = ("<tool_call>",)
    lead = "{"
    opening = "<tool_call>\n{"

    def fits(self, template: str) -> bool:
        return "<tool_call>" in template and bool(re.search(r'"arguments\\?":', template))

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        yield from read(cursor, tools)
        yield from cursor.expect("</tool_call>")

    def rules(self, toolbox: Toolbox) -> str:
        objects = rules(list(toolbox.tools.values()), either_order=False)
        return f"call: object END\nEND: {spaced('</tool_call>')}\n{objects}"

    def written(self, calls: Sequence[Function]) -> str:
        return "\n".join(f"<tool_call>\n{written(call)}\n</tool_call>" for call in calls)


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
            yield from read(cursor, tools)
            separator = yield from cursor.expect(",", "]")

    def rules(self, toolbox: Toolbox) -> str:
        lines = [
            f"call: OPEN object {'(NEXT object)*' if toolbox.parallel else ''} END",
            f"OPEN: {spaced('{')}",
            f"NEXT: {spaced(',', '{')}",
            f"END: {spaced(']')}",
        ]
        return "\n".join([*lines, rules(list(toolbox.tools.values()), either_order=True)])

    def written(self, calls: Sequence[Function]) -> str:
        return f"<|tool_call|>[{', '.join(map(written, calls))}]"
