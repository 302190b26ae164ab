"""OpenAI's /v1/responses. Nothing is stored, so a client sends its whole history."""

import itertools
import re
import time
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from strata_jax.base import pacing
from strata_jax.base.errors import StrataError, brief
from strata_jax.base.stored import Items
from strata_jax.server.exchange import BlockExchange, ContentBlock, Event, Failure, Job, Json, Scores, Served
from strata_jax.server.fields import (
    BETWEEN_PARTS,
    OFF,
    STATEFUL,
    UNSUPPORTED,
    GenerationRequest,
    ReasoningField,
    RequestModel,
    Verbosity,
    left_out,
    schema_of,
    tool_function,
    unsupported,
    with_verbosity,
    without_thinking,
)
from strata_jax.text.messages import result_text, text_of

# A custom tool takes free text. The model sees a function with this one parameter.
_INPUT = "input"
_FREE_TEXT = {"type": "object", "properties": {_INPUT: {"type": "string"}}, "required": [_INPUT]}
_LOGPROBS = "message.output_text.logprobs"
# OpenAI would run these itself.
_HOSTED = re.compile(r"web_search\w*|file_search|code_interpreter|image_generation|mcp")


class _ResponsesTool(RequestModel):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: Json = Field(default_factory=dict)  # of a custom tool's text
    tools: Items["_ResponsesTool"] = Field(default_factory=list)  # of a namespace

    @property
    def is_hosted(self) -> bool:
        return _HOSTED.fullmatch(self.type) is not None

    def listed(self) -> Json:
        """The tool as a reply shows it."""
        shown: Json = {"type": self.type, "name": self.name, "description": self.description}
        if self.type == "namespace":
            return shown | {"tools": [tool.listed() for tool in self.tools]}
        return shown | (
            {"parameters": self.parameters, "strict": self.strict} if self.type == "function" else {}
        )


class _TextConfig(RequestModel):
    verbosity: Verbosity = "medium"
    format: Json | None = None


class _InputItem(RequestModel):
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


class _ResponsesRequest(GenerationRequest):
    unsupported: ClassVar = UNSUPPORTED | dict.fromkeys(
        [*STATEFUL, "top_logprobs", "context_management"], OFF
    )
    include: Items[str] = Field(default_factory=list)
    input: str | Items[_InputItem]
    instructions: str = ""
    tools: Items[_ResponsesTool] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningField = ReasoningField()
    text: _TextConfig = _TextConfig()


class _Callee(NamedTuple):
    """A tool, as the client knows it."""

    namespace: str
    tool: _ResponsesTool

    @property
    def is_custom(self) -> bool:
        return self.tool.type == "custom"

    def function(self, name: str) -> Json:
        tool, description = self.tool, self.tool.description
        if grammar := tool.format.get("definition"):
            description += f"\n\nThe input follows this grammar:\n{grammar}"
        parameters = _FREE_TEXT if self.is_custom else tool.parameters
        return tool_function(name, description, parameters, strict=tool.strict)


def _full_name(namespace: Any, name: Any) -> str:
    return f"{namespace}.{name}" if namespace else name


def _callees(request: _ResponsesRequest) -> dict[str, _Callee]:
    """The tools that are offered, by the names that the model sees."""
    named: dict[str, _Callee] = {}
    for outer in request.tools:
        namespace, tools = (outer.name, outer.tools) if outer.type == "namespace" else ("", [outer])
        for tool in tools if not outer.is_hosted else ():
            if tool.type not in ("function", "custom"):
                raise unsupported(f"a tool of type {brief(tool.type)}", "send it as a function")
            if (name := _full_name(namespace, tool.name)) in named:
                raise StrataError(f"two tools have the name {name}")
            named[name] = _Callee(namespace, tool)
    return named


def _message(item: _InputItem) -> Json:
    pacing.checkpoint()
    match item.type:
        case "message":
            return {"role": item.role, "content": text_of(item.content, BETWEEN_PARTS)}
        case "reasoning":
            parts = item.content or item.summary
            texts = [parts] if isinstance(parts, str) else [part.get("text") for part in parts]
            return {"role": "assistant", "reasoning_content": text_of(texts, BETWEEN_PARTS)}
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.type == "function_call" else {_INPUT: item.input}
            call = {"id": item.call_id, "name": _full_name(item.namespace, item.name), "arguments": arguments}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output" | "custom_tool_call_output":
            return {
                "role": "tool",
                "tool_call_id": item.call_id,
                "content": result_text(item.output, BETWEEN_PARTS),
            }
    raise StrataError(f"input has an item of type {brief(item.type)}, which is not supported")


def _merged(messages: list[Json]) -> Json:
    """One message with all the text, thinking and calls of an assistant's messages."""
    texts = {
        key: BETWEEN_PARTS.join(filter(None, (message.get(key) for message in messages)))
        for key in ("content", "reasoning_content")
    }
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    return {"role": "assistant", **texts, "tool_calls": calls}


def _messages(request: _ResponsesRequest) -> Iterator[Json]:
    """The messages of a request, in which the items of one answer are merged."""
    if request.instructions:
        yield {"role": "system", "content": request.instructions}
    items = [_InputItem(content=request.input)] if isinstance(request.input, str) else request.input
    for role, run in itertools.groupby(map(_message, items), lambda message: message["role"]):
        messages = list(run)
        yield from [_merged(messages)] if role == "assistant" else messages


def _choice(choice: Any) -> Any:
    """A `tool_choice`, with the names that the model sees."""
    match choice:
        case {"type": "allowed_tools", "tools": list(tools)}:
            return choice | {"tools": list(map(_choice, tools))}
        case {"name": name}:
            return {"name": _full_name(choice.get("namespace"), name)}
    return choice


def _job(request: _ResponsesRequest, callees: dict[str, _Callee], served: Served) -> Job:
    if _LOGPROBS in request.include:
        raise unsupported(f"include with {_LOGPROBS}", "/v1/chat/completions has log-probabilities")
    messages = with_verbosity(list(_messages(request)), request.text.verbosity)
    if request.reasoning.context == "current_turn":
        messages = without_thinking(messages, but=1)
    job = request.job(
        [messages],
        served,
        schema_of(request.text.format),
        tools=[callee.function(name) for name, callee in callees.items()],
        tool_choice=_choice(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        **request.reasoning.options(),
    )
    return job._replace(warnings=[left_out(tool.type) for tool in request.tools if tool.is_hosted])


_TEXTS = {"thinking": "reasoning_text", "answer": "output_text"}
_ID_PREFIXES = {"thinking": "rs", "answer": "msg", "call": "fc"}
# The other keys that the specification requires of a response.
_AT_FIRST: Json = {
    **dict.fromkeys(["error", "incomplete_details", "usage", "previous_response_id", "max_tool_calls"]),
    **dict.fromkeys(["safety_identifier", "prompt_cache_key"]),
    "output": [],
    "store": False,
    "background": False,
    "top_logprobs": 0,
    "truncation": "disabled",
    "service_tier": "default",
}


def _part(block: ContentBlock) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if block.kind == "answer" else {}
    return {"type": _TEXTS[block.kind], "text": block.text, **extras}


class OpenAiResponse(BlockExchange):
    """A request to /v1/responses, and its reply."""

    prefix = "resp_"

    def __init__(self, body: str, served: Served) -> None:
        self._request = _ResponsesRequest.model_validate_json(body)
        self._callees = _callees(self._request)
        self._numbers = itertools.count()  # of events
        super().__init__(_job(self._request, self._callees, served), served)

    def _event(self, name: str, /, **fields: Any) -> Event:
        name = f"response.{name}"
        return Event({"type": name, "sequence_number": next(self._numbers), **fields}, name)

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix(self.prefix)}_{block.index}"

    def _within(self, block: ContentBlock, name: str, /, **fields: Any) -> Event:
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **place, **fields)

    def _of_text(self, block: ContentBlock, stage: str, **fields: Any) -> Event:
        extras: Json = {"logprobs": []} if block.kind == "answer" else {}
        return self._within(block, f"{_TEXTS[block.kind]}.{stage}", **fields, **extras)

    def _is_custom(self, block: ContentBlock) -> bool:
        return block.kind == "call" and self._callees[block.name].is_custom

    def _item(self, block: ContentBlock, status: str = "completed") -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        content = [_part(block)] if block.kind != "call" and block.pieces else []
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "answer":
            return item | {"type": "message", "role": "assistant", "content": content}
        namespace, tool = self._callees[block.name]
        item |= {"call_id": block.id, "name": tool.name}
        if namespace:
            item["namespace"] = namespace
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": (block.arguments or {}).get(_INPUT, "")}
        return item | {"type": "function_call", "arguments": block.text}

    def _framed(self, status: str, **fields: Any) -> Json:
        request, options = self._request, self.options
        frame = {"id": self.id, "object": "response", "created_at": self.created, "model": self.served.name}
        asked: Json = {
            "instructions": request.instructions or None,
            "tools": [tool.listed() for tool in request.tools if not tool.is_hosted],
            "tool_choice": request.tool_choice,
            "parallel_tool_calls": request.parallel_tool_calls,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "presence_penalty": options.presence_penalty,
            "frequency_penalty": options.frequency_penalty,
            "max_output_tokens": self.job.options.get("max_tokens"),
            "reasoning": {"effort": options.reasoning_effort, "summary": None},
            "text": {"format": request.text.format or {"type": "text"}},
            "metadata": request.metadata or {},
            "completed_at": int(time.time()) if status == "completed" else None,
        }
        return frame | asked | _AT_FIRST | {"status": status, **fields} | self.noted

    def on_start(self, index: int, prompt: list[int], scores: Scores) -> Iterator[Event]:
        yield self._event("created", response=self._framed("in_progress"))
        yield self.on_silence()

    def on_open(self, block: ContentBlock) -> Iterator[Event]:
        yield self._event(
            "output_item.added", output_index=block.index, item=self._item(block, "in_progress")
        )
        if block.kind != "call":
            yield self._within(block, "content_part.added", part=_part(block))

    def on_piece(self, block: ContentBlock, text: str) -> Iterator[Event]:
        if block.kind != "call":
            yield self._of_text(block, "delta", delta=text)
        elif not self._is_custom(block):
            yield self._within(block, "function_call_arguments.delta", delta=text)

    def on_close(self, block: ContentBlock) -> Iterator[Event]:
        if block.is_cut_short:  # an agent runs every call that is done
            return
        item = self._item(block)
        if block.kind != "call":
            yield self._of_text(block, "done", text=block.text)
            yield self._within(block, "content_part.done", part=_part(block))
        elif self._is_custom(block):
            yield self._within(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._within(block, "custom_tool_call_input.done", input=item["input"])
        else:
            yield self._within(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def on_end(self) -> Iterator[Event]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def on_silence(self) -> Event:
        """A real event, since Codex does not count a comment as a sign of life."""
        return self._event("in_progress", response=self._framed("in_progress"))

    def on_failure(self, failure: Failure) -> Event:
        error = {
            "code": "invalid_prompt" if failure.status == 400 else "server_error",
            "message": str(failure),
        }
        return self._event("failed", response=self._framed("failed", error=error))

    def whole(self) -> Json:
        result = self.result
        is_cut = result.finish_reason in ("length", "context")
        usage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.reused_tokens, "cache_write_tokens": 0},
            "output_tokens": len(result.token_ids),
            "output_tokens_details": {"reasoning_tokens": self.thinking_tokens},
            "total_tokens": result.prompt_tokens + len(result.token_ids),
        }
        return self._framed(
            "incomplete" if is_cut else "completed",
            output=[self._item(block) for block in self.blocks if not block.is_cut_short],
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            usage=usage,
        )
