"""A call as a JSON object with a name and arguments, in either order, as several families write it."""

import json
from collections.abc import Mapping, Sequence

from strata_jax.text.calls import schemas
from strata_jax.text.calls.cursor import Cursor, Mismatch, Reading
from strata_jax.text.calls.syntax import Function
from strata_jax.text.tools import Tool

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
