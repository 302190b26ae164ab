"""Anthropic's /v1/messages."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from strata_jax.base import pacing
from strata_jax.base.errors import brief
from strata_jax.base.stored import Items
from strata_jax.server.exchange import BlockExchange, ContentBlock, Event, Failure, Job, Json, Scores, Served
from strata_jax.server.fields import (
    BETWEEN_PARTS,
    GenerationRequest,
    RequestModel,
    ThinkingField,
    left_out,
    schema_of,
    tool_function,
    unsupported,
    without_thinking,
)
from strata_jax.text.messages import result_text, text_of

# Anthropic would run these itself. No client waits for a call to one.
_HOSTED = re.compile(r"(web_search|web_fetch|code_execution|tool_search_tool|advisor|wait)_\w+")

# Claude Code opens each system prompt with this line for Anthropic's servers, and a new stamp in it.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}

_TEXT: Json = {"type": "string"}
_LINE: Json = {"type": "integer"}
_BASH = (
    "Runs `command` in a shell that keeps its state between calls. `restart` starts a new shell.",
    {"type": "object", "properties": {"command": _TEXT, "restart": {"type": "boolean"}}},
)


def _text_editor(version: str) -> tuple[str, Json]:
    """The description and parameters of Anthropic's editor tool, which clients name by its type alone."""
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
    parameters = {"type": "object", "properties": properties, "required": ["command", "path"]}
    return f"Reads and edits the file at `path`. {meanings}", parameters


class _Message(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json]


class _MessagesTool(RequestModel):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None
    strict: bool = False

    @property
    def is_hosted(self) -> bool:
        return self.input_schema is None and _HOSTED.fullmatch(self.type) is not None

    def function(self) -> Json:
        kind, _, version = self.type.rpartition("_")
        if self.input_schema is not None or self.type == "custom":
            description, parameters = self.description, self.input_schema
        elif kind == "bash":
            description, parameters = _BASH
        elif kind == "text_editor":
            description, parameters = _text_editor(version)
        else:
            raise unsupported(f"a tool of type {brief(self.type)}", "give it an input_schema")
        return tool_function(self.name, description, parameters, strict=self.strict)


class _ToolChoice(RequestModel):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputConfig(RequestModel):
    unsupported: ClassVar = {"task_budget": ()}
    effort: str | None = None
    format: Json | None = None


class _ContextManagement(RequestModel):
    edits: Items[Json] = Field(default_factory=list)

    def applied(self, messages: list[Json]) -> list[Json]:
        """The messages after the edits. Only that which drops earlier thinking is supported."""
        kept = []
        for edit in self.edits:
            if not str(edit.get("type")).startswith("clear_thinking"):
                raise unsupported(f"context_management with an edit of type {brief(edit.get('type'))}")
            match edit.get("keep", {"value": 1}):
                case {"value": int(turns)} if turns > 0:
                    kept.append(turns)
        return without_thinking(messages, but=min(kept)) if kept else messages


class _MessagesRequest(GenerationRequest):
    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: str | Items[Json] = ""
    tools: Items[_MessagesTool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: ThinkingField = ThinkingField()
    output_config: _OutputConfig = _OutputConfig()
    output_format: Json | None = None
    context_management: _ContextManagement = _ContextManagement()


def _assistant(blocks: list[Json]) -> Json:
    """The message of an assistant's blocks."""
    said, thoughts, calls = [], [], []
    for block in blocks:
        match block.get("type"):
            case "thinking":
                thoughts.append(block.get("thinking"))
            case "redacted_thinking":  # only Anthropic can read it
                pass
            case "tool_use":
                calls.append(
                    {"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")}
                )
            case _:
                said.append(block)
    content, reasoning = text_of(said, BETWEEN_PARTS), text_of(thoughts, BETWEEN_PARTS)
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}


def _others(role: str, blocks: list[Json]) -> Iterator[Json]:
    """The messages of a user's or the system's blocks. Each result of a tool is one of its own."""
    said = []
    for block in blocks:
        if block.get("type") != "tool_result":
            said.append(block)
            continue
        text = result_text(block.get("content"), BETWEEN_PARTS)
        if block.get("is_error"):
            text = f"Error: {text}"
        yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
    if said or not blocks:
        yield {"role": role, "content": text_of(said, BETWEEN_PARTS)}


def _messages(request: _MessagesRequest) -> Iterator[Json]:
    if system := _BILLING_HEADER.sub("", text_of(request.system, BETWEEN_PARTS)):
        yield {"role": "system", "content": system}
    for message in request.messages:
        pacing.checkpoint()
        content = message.content
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if message.role == "assistant":
            yield _assistant(blocks)
        else:
            yield from _others(message.role, blocks)


def job_of(body: str, served: Served) -> Job:
    """The job of a request's body."""
    request = _MessagesRequest.model_validate_json(body)
    messages, choice = request.context_management.applied(list(_messages(request))), request.tool_choice
    options: dict[str, Any] = request.thinking.options()
    # In this protocol, the model goes on from a last message of its own.
    last = messages[-1]
    if len(messages) > 1 and last["role"] == "assistant" and not last["tool_calls"]:
        if last["content"] or last["reasoning_content"]:
            options = {
                "continue_final_message": True,
                "thinking": None if last["reasoning_content"] else False,
            }
        else:
            options, messages = {"thinking": False}, messages[:-1]
    job = request.job(
        [messages],
        served,
        schema_of(request.output_config.format or request.output_format),
        tools=[tool.function() for tool in request.tools if not tool.is_hosted],
        tool_choice=_CHOICES.get(choice.type, {"name": choice.name}),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=request.output_config.effort,
        **options,
    )
    return job._replace(warnings=[left_out(tool.type) for tool in request.tools if tool.is_hosted])


_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}
_DELTAS = {  # the type of each, and the key of its text
    "thinking": ("thinking_delta", "thinking"),
    "answer": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}

# The specification requires these keys, and lets them be null.
_NO_DETAILS = dict.fromkeys(["container", "stop_details"])
_NO_OTHER_USAGE = dict.fromkeys(
    ["cache_creation", "inference_geo", "output_tokens_details", "server_tool_use", "service_tier", "speed"]
)


def _event(name: str, **fields: Any) -> Event:
    return Event({"type": name, **fields}, name)


def _content(block: ContentBlock) -> Json:
    if block.kind == "call":
        call = {"type": "tool_use", "id": block.id, "name": block.name, "caller": {"type": "direct"}}
        return call | {"input": block.arguments or {}}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text, "citations": None}


def _usage(prompt: int, cached: int, output: int) -> Json:
    """The counts of tokens. In this protocol, the input is only what was not cached."""
    read = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    return {"input_tokens": prompt - cached, **read, "output_tokens": output} | _NO_OTHER_USAGE


class AnthropicMessage(BlockExchange):
    """A request to /v1/messages, and its reply."""

    prefix = "msg_"

    def __init__(self, body: str, served: Served) -> None:
        super().__init__(job_of(body, served), served)

    def _framed(self, **fields: Any) -> Json:
        frame = {"id": self.id, "type": "message", "role": "assistant", "model": self.served.name}
        return frame | {"diagnostics": None} | _NO_DETAILS | fields | self.noted

    def _stop(self) -> Json:
        if self.stop_string and self.result.finish_reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        return {"stop_reason": _STOP_REASONS[self.result.finish_reason], "stop_sequence": None}

    def _last_usage(self) -> Json:
        return _usage(self.result.prompt_tokens, self.result.reused_tokens, len(self.result.token_ids))

    def on_start(self, index: int, prompt: list[int], scores: Scores) -> Iterator[Event]:
        usage = _usage(len(prompt), cached=0, output=0)  # the last event says how much was cached
        message = self._framed(content=[], stop_reason=None, stop_sequence=None, usage=usage)
        yield _event("message_start", message=message)

    def on_open(self, block: ContentBlock) -> Iterator[Event]:
        yield _event("content_block_start", index=block.index, content_block=_content(block))

    def on_piece(self, block: ContentBlock, text: str) -> Iterator[Event]:
        kind, key = _DELTAS[block.kind]
        yield _event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def on_close(self, block: ContentBlock) -> Iterator[Event]:
        if block.kind == "thinking":
            signature = {"type": "signature_delta", "signature": ""}
            yield _event("content_block_delta", index=block.index, delta=signature)
        yield _event("content_block_stop", index=block.index)

    def on_end(self) -> Iterator[Event]:
        yield _event("message_delta", delta=self._stop() | _NO_DETAILS, usage=self._last_usage())
        yield _event("message_stop")

    def on_silence(self) -> Event:
        return _event("ping")

    def on_failure(self, failure: Failure) -> Event:
        return Event(failure.for_anthropic(), "error")

    def whole(self) -> Json:
        content = [_content(block) for block in self.blocks if not block.is_cut_short]
        return self._framed(content=content, **self._stop(), usage=self._last_usage())
