"""Messages and tools as clients send them, checked and put into the one form that chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pydantic

from strata_jax.base import pacing
from strata_jax.base.errors import StrataError, brief, unknown
from strata_jax.text.json_values import as_json, as_object, checked_size

Message = Mapping[str, Any]
Definition = dict[str, Any]  # {"type": "function", "function": {"name": ..., "parameters": ...}}
Schema = dict[str, Any]

_MAX_TOOLS = 1024
_NAME = re.compile(r'[^\s"<>\\\x00-\x1f]{1,256}')  # so that every family can write it as it is

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # by type
# What the protocols, MCP and LangChain put in a part of text, and no model reads.
_BESIDE_TEXT = {
    "type", "cache_control", "prompt_cache_breakpoint", "annotations", "citations", "logprobs", "_meta", "id", "index",
}  # fmt: skip
# The types of parts that hold media, and the keys in which the protocols put that.
_MEDIA = {"image", "image_url", "input_image", "audio", "input_audio", "document", "file", "input_file"}
_PAYLOADS = _MEDIA | {"source", "data", "file_id", "file_data", "file_url"}
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_UNSUPPORTED = {"function_call": "send it as tool_calls", "audio": "only text is", "images": "only text is"}


def is_message(value: Any) -> bool:
    """Whether a value is a mapping, or a pydantic model as the messages of OpenAI's client are."""
    return isinstance(value, Mapping | pydantic.BaseModel)


def text_of(content: Any, separator: str = "\n") -> str:
    """Return the text of a message's content, which is text, nothing, or a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, bytes | bytearray | memoryview):
        raise StrataError(f"a message holds text, not {type(content).__name__}; decode it first")
    if not isinstance(content, list | tuple):
        raise StrataError(f"a message's content must be text or a list of parts, not {brief(content)}")
    return separator.join(map(_part_text, content))


def _part_text(part: Any) -> str:
    pacing.checkpoint()
    if not isinstance(part, Mapping):
        part = {"text": part}
    kind = part.get("type", "text")
    if not (isinstance(kind, str) and kind in _TEXT_KEYS):
        raise StrataError(f"a message has a part of type {brief(kind)}, and only text is supported")
    text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise StrataError(f"a part of a message needs text, but one is {brief(part)}")
    return text


def _is_part(item: Any) -> bool:
    """Whether an item is text or media as the protocols write them, and not data that happens to have a `type`."""
    kind = item.get("type") if isinstance(item, Mapping) else None
    if not isinstance(kind, str):
        return False
    keys = {key for key, value in item.items() if value is not None}
    if kind in _TEXT_KEYS:
        return isinstance(item.get(_TEXT_KEYS[kind]), str) and keys - _BESIDE_TEXT == {_TEXT_KEYS[kind]}
    return kind in _MEDIA and not _PAYLOADS.isdisjoint(keys)


def _as_text(data: Any) -> str:
    return json.dumps(as_json(data, "a tool's result"), ensure_ascii=False)


def result_text(content: Any, separator: str = "\n") -> str:
    """Return the text of a tool's result. Plain data, alone or among its parts, is written as JSON."""
    if isinstance(content, str | bytes | None):
        return text_of(content)
    checked_size(content, "a tool's result")
    if not (isinstance(content, list | tuple) and any(map(_is_part, content))):
        return _as_text(content)
    return text_of(
        [item if isinstance(item, str) or _is_part(item) else _as_text(item) for item in content], separator
    )


def _call(call: Any) -> dict[str, Any]:
    """Normalize a tool call, from OpenAI's form or from the flat one of a `Result`."""
    function: Any = call.get("function", call) if isinstance(call, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (isinstance(name, str) and name):
        raise StrataError(f"a tool call needs a name, but one is {brief(call)}")
    # A stream has already sent the start of a call when `max_tokens` cuts it short, and clients send that back.
    given = function.get("arguments") or {}
    arguments = as_object(given, f"the arguments of the call to {brief(name)}", may_be_cut=True)
    identity = {} if call.get("id") is None else {"id": str(call["id"])}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _normalized_message(message: Any) -> dict[str, Any]:
    pacing.checkpoint()
    if isinstance(message, pydantic.BaseModel):
        message = message.model_dump()
    role = message.get("role") if isinstance(message, Mapping) else None
    if not (isinstance(role, str) and role.strip()):
        raise StrataError(f"a message needs a role and content, but one is {brief(message)}")
    role = _ROLES.get(role.strip().lower(), role)
    normal = {key: value for key, value in message.items() if value is not None}
    for key, advice in _UNSUPPORTED.items():
        if normal.get(key):
            raise StrataError(f"a message has {key}, which is not supported: {advice}")
    if "content" not in message and role not in ("assistant", "tool"):  # most likely a misspelt key
        raise StrataError(f"a message needs a role and content, but one is {brief(message)}")
    normal["role"] = role
    refusal = normal.pop("refusal", None)
    content = normal.get("content", refusal)
    normal["content"] = result_text(content) if role == "tool" else text_of(content)
    reasoning = normal.pop("reasoning", None)
    if thought := text_of(normal.pop("reasoning_content", None) or reasoning):
        normal["reasoning_content"] = thought
    if calls := normal.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise StrataError(f"tool_calls must be a list in an assistant's message, not {brief(message)}")
        normal["tool_calls"] = list(map(_call, calls))
    return normal


def normalized(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Return copies in which content is text, a `developer` is `system`, and arguments are a dict. Other keys stay."""
    checked_size(messages, "the messages")
    return list(map(_normalized_message, messages))


class Tool(NamedTuple):
    """A function that the model may call, as grammars and parsers need it."""

    name: str
    parameters: Schema
    is_strict: bool = False  # a rule of its schema that cannot be enforced is an error


class Toolbox(NamedTuple):
    """The calls that one answer may make."""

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
    """Check tools, which may be bare functions, and return them in OpenAI's form."""
    listed = as_json(tools, "tools")
    if not isinstance(listed, list) or len(listed) > _MAX_TOOLS:
        raise StrataError(f"tools must be a list of up to {_MAX_TOOLS:,} functions, not {brief(tools)}")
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
    """Return the mode and the tools of OpenAI's `allowed_tools`. Chat nests them, and Responses does not."""
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": list(some)}:
            return mode, {tool.name: tool for tool in (_named(each, tools) for each in some)}
    raise StrataError(
        f"allowed_tools needs a mode, auto or required, and a list of tools, not {brief(choice)}"
    )


def toolbox_of(listed: Sequence[Definition], choice: Any, *, parallel: bool) -> Toolbox | None:
    """Return what an answer may call, or None if there are no tools.

    `choice` is auto, none, required, a tool's name, or OpenAI's object with that name or with `allowed_tools`.
    """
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
