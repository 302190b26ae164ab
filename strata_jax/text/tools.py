"""The tools of a request, and which of them the model may call."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from strata_jax.base.errors import StrataError, unknown
from strata_jax.base.quoting import brief
from strata_jax.text.plain import as_json

MAX_TOOLS = 1024
_NAME = re.compile(r'[^\s"<>\\\x00-\x1f]{1,256}')  # so that every family can write it as it is

Definition = dict[str, Any]  # {"type": "function", "function": {"name": ..., "parameters": ...}}
Schema = dict[str, Any]


class Tool(NamedTuple):
    name: str
    parameters: Schema
    is_strict: bool = False  # a rule of its schema that cannot be enforced is an error


class Toolbox(NamedTuple):
    tools: Mapping[str, Tool]  # that may be called, by name
    must_call: bool = False
    parallel: bool = True


def _definition(tool: Any) -> Definition:
    if not isinstance(tool, dict):
        raise StrataError(f"a tool must be a JSON object, not {brief(tool)}")
    if tool.get("type", "function") != "function":
        raise StrataError(f"a tool has the type {brief(tool['type'])}, and only function is supported")
    if "function" not in tool:
        tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    name = tool["function"].get("name") if isinstance(tool["function"], dict) else None
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise StrataError(
            f"a tool needs a name of up to 256 characters, with no space, quote, backslash, < or >, not {brief(name)}"
        )
    parameters = tool["function"].get("parameters") or {}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise StrataError(f"the parameters of the tool {name} must be the JSON schema of an object")
    return tool


def definitions(tools: Any) -> list[Definition]:
    """In OpenAI's form, from that or from the bare functions."""
    listed = as_json(tools, "tools")
    if not isinstance(listed, list) or len(listed) > MAX_TOOLS:
        raise StrataError(f"tools must be a list of up to {MAX_TOOLS:,} functions, not {brief(tools)}")
    checked = list(map(_definition, listed))
    seen = set()
    for tool in checked:
        name = tool["function"]["name"]
        if name in seen:
            raise StrataError(f"two tools have the name {name}")
        seen.add(name)
    return checked


def _tool(definition: Definition) -> Tool:
    function = definition["function"]
    return Tool(function["name"], function.get("parameters") or {}, is_strict=bool(function.get("strict")))


def _named(choice: Any, tools: Mapping[str, Tool], *others: str) -> Tool:
    function = choice.get("function", choice) if isinstance(choice, dict) else {"name": choice}
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(name, str) and name in tools):
        raise unknown("tool_choice", name if isinstance(name, str) else brief(choice), [*others, *tools])
    return tools[name]


def _allowed(choice: dict[str, Any], tools: Mapping[str, Tool]) -> tuple[str, dict[str, Tool]]:
    """The mode and the tools of OpenAI's `allowed_tools`. Chat nests them, and Responses does not."""
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": list(some)}:
            return mode, {tool.name: tool for tool in (_named(each, tools) for each in some)}
    raise StrataError(
        f"allowed_tools needs a mode, auto or required, and a list of tools, not {brief(choice)}"
    )


def toolbox_of(listed: Sequence[Definition], choice: Any, *, parallel: bool) -> Toolbox | None:
    """`choice` is auto, none, required, a tool's name, or OpenAI's object with that name or with `allowed_tools`."""
    tools = {tool.name: tool for tool in map(_tool, listed)}
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        choice, tools = _allowed(choice, tools)
    if choice in ("auto", "none"):
        if not listed:
            return None
        return Toolbox(tools if choice == "auto" else {}, parallel=parallel)
    if not tools:
        raise StrataError(f"tool_choice is {brief(choice)}, but there are no tools")
    if choice == "required":
        return Toolbox(tools, must_call=True, parallel=parallel)
    tool = _named(choice, tools, "auto", "none", "required")
    return Toolbox({tool.name: tool}, must_call=True, parallel=False)
