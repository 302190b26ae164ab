"""A request to OpenAI's /v1/responses, as a job. Nothing is stored, so a client sends its whole history."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from strata_jax.base import pacing
from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief
from strata_jax.base.stored import Items
from strata_jax.server import agents, refusals
from strata_jax.server.exchange import Job, Json, Served
from strata_jax.server.fields import RequestModel, Sampled, schema_of
from strata_jax.text.messages import result_text, text_of

# A custom tool takes free text. The model sees a function with this one parameter.
INPUT = "input"
_FREE_TEXT = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
_NO_PARAMETERS = {"type": "object", "properties": {}}
_BETWEEN_PARTS = "\n\n"
_LOGPROBS = "message.output_text.logprobs"
_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_HOSTED = re.compile(
    r"web_search\w*|file_search|code_interpreter|image_generation|mcp"
)  # OpenAI would run them


class _Tool(RequestModel):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: Json = Field(default_factory=dict)  # of a custom tool's text
    tools: Items["_Tool"] = Field(default_factory=list)  # of a namespace

    @property
    def is_hosted(self) -> bool:
        return _HOSTED.fullmatch(self.type) is not None

    def listed(self) -> Json:
        """As a reply shows it."""
        shown: Json = {"type": self.type, "name": self.name, "description": self.description}
        if self.type == "namespace":
            return shown | {"tools": [tool.listed() for tool in self.tools]}
        return shown | (
            {"parameters": self.parameters, "strict": self.strict} if self.type == "function" else {}
        )


class _Text(RequestModel):
    verbosity: agents.Verbosity = "medium"
    format: Json | None = None


class _Item(RequestModel):
    type: str = "message"
    role: str = "user"
    content: str | Items[Json] = ""
    summary: Items[Json] = Field(default_factory=list)
    call_id: str | None = None
    name: str = ""
    namespace: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: Any = ""


class ResponsesRequest(Sampled):
    unsupported: ClassVar = {**refusals.UNSUPPORTED, "top_logprobs": (0,), "context_management": ([],)}
    include: Items[str] = Field(default_factory=list)
    input: str | Items[_Item]
    instructions: str = ""
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: agents.ReasoningField = agents.ReasoningField()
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


def callees(request: ResponsesRequest) -> dict[str, Callee]:
    """By the names that the model sees."""
    named: dict[str, Callee] = {}
    for outer in request.tools:
        namespace, tools = (outer.name, outer.tools) if outer.type == "namespace" else ("", [outer])
        for tool in tools if not outer.is_hosted else ():
            if tool.type not in ("function", "custom"):
                raise refusals.unsupported(f"a tool of type {brief(tool.type)}", "send it as a function")
            if (name := _full_name(namespace, tool.name)) in named:
                raise StrataError(f"two tools have the name {name}")
            named[name] = Callee(namespace, tool)
    return named


def _message(item: _Item) -> Json:
    pacing.checkpoint()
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
                "content": result_text(item.output, _BETWEEN_PARTS),
            }
    raise StrataError(f"input has an item of type {brief(item.type)}, which is not supported")


def _merged(messages: list[Json]) -> Json:
    texts = {
        key: _BETWEEN_PARTS.join(filter(None, (message.get(key) for message in messages)))
        for key in ("content", "reasoning_content")
    }
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    return {"role": "assistant", **texts, "tool_calls": calls}


def _messages(request: ResponsesRequest) -> Iterator[Json]:
    """The items of one answer are one message."""
    if request.instructions:
        yield {"role": "system", "content": request.instructions}
    items = [_Item(content=request.input)] if isinstance(request.input, str) else request.input
    for role, run in itertools.groupby(map(_message, items), lambda message: message["role"]):
        messages = list(run)
        yield from [_merged(messages)] if role == "assistant" else messages


def _choice(choice: Any) -> Any:
    """With the names that the model sees."""
    match choice:
        case {"type": "allowed_tools", "tools": list(tools)}:
            return choice | {"tools": list(map(_choice, tools))}
        case {"name": name}:
            return {"name": _full_name(choice.get("namespace"), name)}
    return choice


def job_of(request: ResponsesRequest, served: Served) -> Job:
    for name in _STATEFUL:
        if getattr(request, name):
            raise StrataError(f"{name} is not supported, since nothing is stored; send the whole input")
    if _LOGPROBS in request.include:
        raise refusals.unsupported(f"include with {_LOGPROBS}", "/v1/chat/completions has log-probabilities")
    messages = agents.with_verbosity(list(_messages(request)), request.text.verbosity)
    if request.reasoning.context == "current_turn":
        messages = agents.without_thinking(messages, but=1)
    job = request.job(
        [messages],
        served,
        schema_of(request.text.format),
        tools=[callee.function(name) for name, callee in callees(request).items()],
        tool_choice=_choice(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        **request.reasoning.options(),
    )
    return job._replace(warnings=[refusals.left_out(tool.type) for tool in request.tools if tool.is_hosted])
