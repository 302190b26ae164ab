"""A request to OpenAI's /v1/responses, as a job. Nothing is stored, so a client sends its whole history."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import Field

from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief
from strata_jax.server import agents
from strata_jax.server.exchange import Job, Json, Served
from strata_jax.server.fields import Fields, Sampled, schema_of
from strata_jax.text.messages import text_of

# A custom tool takes free text. The model sees a function with this one parameter.
INPUT = "input"
_FREE_TEXT = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
_NO_PARAMETERS = {"type": "object", "properties": {}}
_BETWEEN_PARTS = "\n\n"
_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")


class _Tool(Fields):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: Json = Field(default_factory=dict)  # of a custom tool's text
    tools: list["_Tool"] = Field(default_factory=list)  # of a namespace


class _Text(Fields):
    format: Json | None = None


class _Item(Fields):
    type: str = "message"
    role: str = "user"
    content: str | list[Json] = ""
    summary: list[Json] = Field(default_factory=list)
    call_id: str | None = None
    name: str = ""
    namespace: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: str | list[Json] = ""


class Request(Sampled):
    input: str | list[_Item]
    instructions: str = ""
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: agents.Reasoning = agents.Reasoning()
    text: _Text = _Text()
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None


class Callee(NamedTuple):
    """A tool, as the client knows it."""

    namespace: str
    tool: _Tool

    @property
    def is_custom(self) -> bool:
        return self.tool.type == "custom"

    def function(self, name: str) -> Json:
        tool, description = self.tool, self.tool.description
        if grammar := tool.format.get("definition"):
            description += f"\n\nThe input follows this grammar:\n{grammar}"
        parameters = _FREE_TEXT if self.is_custom else (tool.parameters or _NO_PARAMETERS)
        function = {"name": name, "description": description, "parameters": parameters}
        return function | ({"strict": True} if tool.strict else {})


def _full_name(namespace: Any, name: Any) -> str:
    return f"{namespace}.{name}" if namespace else name


def callees(request: Request) -> dict[str, Callee]:
    """By the names that the model sees. Tools that OpenAI would host are left out."""
    listed = []
    for tool in request.tools:
        if tool.type == "namespace":
            listed += [Callee(tool.name, inner) for inner in tool.tools]
        else:
            listed.append(Callee("", tool))
    own = (callee for callee in listed if callee.tool.type in ("function", "custom"))
    return {_full_name(callee.namespace, callee.tool.name): callee for callee in own}


def _message(item: _Item) -> Json:
    match item.type:
        case "message":
            return {"role": item.role, "content": text_of(item.content, _BETWEEN_PARTS)}
        case "reasoning":
            parts = item.content or item.summary
            texts = [parts] if isinstance(parts, str) else [part.get("text") for part in parts]
            return {"role": "assistant", "reasoning_content": text_of(texts, _BETWEEN_PARTS)}
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.type == "function_call" else {INPUT: item.input}
            call = {"id": item.call_id, "name": _full_name(item.namespace, item.name), "arguments": arguments}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output" | "custom_tool_call_output":
            return {
                "role": "tool",
                "tool_call_id": item.call_id,
                "content": text_of(item.output, _BETWEEN_PARTS),
            }
    raise StrataError(f"input has an item of type {brief(item.type)}, which is not supported")


def _merge(turn: Json, more: Json) -> None:
    for key in ("content", "reasoning_content"):
        turn[key] = _BETWEEN_PARTS.join(filter(None, [turn.get(key), more.get(key)]))
    turn["tool_calls"] = turn.get("tool_calls", []) + more.get("tool_calls", [])


def _messages(request: Request) -> Iterator[Json]:
    """The items of one answer are one message."""
    if request.instructions:
        yield {"role": "system", "content": request.instructions}
    items = [_Item(content=request.input)] if isinstance(request.input, str) else request.input
    turn: Json = {}
    for message in map(_message, items):
        if turn.get("role") == message["role"] == "assistant":
            _merge(turn, message)
            continue
        if turn:
            yield turn
        turn = message
    if turn:
        yield turn


def job_of(request: Request, served: Served) -> Job:
    for name in _STATEFUL:
        if getattr(request, name):
            raise StrataError(f"{name} is not supported, since nothing is stored; send the whole input")
    choice = request.tool_choice
    if isinstance(choice, dict) and "name" in choice:
        choice = {"name": _full_name(choice.get("namespace"), choice["name"])}
    return request.job(
        [list(_messages(request))],
        served,
        tools=[callee.function(name) for name, callee in callees(request).items()],
        tool_choice=choice,
        parallel_tool_calls=request.parallel_tool_calls,
        reasoning_effort=request.reasoning.effort,
        json_schema=schema_of(request.text.format),
    )
