"""The tools that Anthropic defines. A request names them by type, since Claude knows their parameters."""

import re

from strata_jax.server.exchange import Json

# Anthropic would run these itself. No client waits for a call to one.
HOSTED = re.compile(r"(web_search|web_fetch|code_execution|tool_search_tool|advisor|wait)_\w+")

_TEXT: Json = {"type": "string"}
_LINE: Json = {"type": "integer"}


def _bash() -> Json:
    properties = {"command": _TEXT, "restart": {"type": "boolean"}}
    return {
        "description": "Runs `command` in a shell that keeps its state between calls. `restart` starts a new shell.",
        "parameters": {"type": "object", "properties": properties},
    }


def _text_editor(version: str) -> Json:
    commands = {
        "view": "shows a file or a folder; `view_range` is the first and last line, from 1",
        "create": "writes `file_text`",
        "str_replace": "replaces the one occurrence of `old_str` with `new_str`",
    }
    inserted = "insert_text" if version >= "20250728" else "new_str"
    commands["insert"] = f"adds `{inserted}` after the line `insert_line`, or first if that is 0"
    if version < "20250429":
        commands["undo_edit"] = "takes back the last edit"
    properties = {
        "command": {"type": "string", "enum": list(commands)},
        "path": _TEXT,
        "view_range": {"type": "array", "items": _LINE},
        **dict.fromkeys(["file_text", "old_str", "new_str"], _TEXT),
        "insert_line": _LINE,
        inserted: _TEXT,
    }
    meanings = " ".join(f"`{name}` {meaning}." for name, meaning in commands.items())
    return {
        "description": f"Reads and edits the file at `path`. {meanings}",
        "parameters": {"type": "object", "properties": properties, "required": ["command", "path"]},
    }


def function_of(kind: str) -> Json | None:
    """The description and parameters of a tool that the client runs, if it is one that can be offered."""
    name, _, version = kind.rpartition("_")
    if name == "bash":
        return _bash()
    return _text_editor(version) if name == "text_editor" else None
