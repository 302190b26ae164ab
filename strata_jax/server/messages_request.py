"""A request to Anthropic's /v1/messages, as a job."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from strata_jax.base import pacing
from strata_jax.base.quoting import brief
from strata_jax.base.stored import Items
from strata_jax.server import agents, anthropic_tools, refusals
from strata_jax.server.exchange import Job, Json, Served
from strata_jax.server.fields import RequestModel, Sampled, schema_of
from strata_jax.text.messages import result_text, text_of

_BETWEEN_BLOCKS = "\n\n"
_NO_PARAMETERS = {"type": "object", "properties": {}}
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}


class _Message(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json]


class _Tool(RequestModel):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None
    strict: bool = False

    @property
    def is_hosted(self) -> bool:
        return self.input_schema is None and anthropic_tools.HOSTED.fullmatch(self.type) is not None

    def function(self) -> Json:
        own: Json | None = {
            "description": self.description,
            "parameters": self.input_schema or _NO_PARAMETERS,
        }
        if self.input_schema is None and self.type != "custom":
            own = anthropic_tools.function_of(self.type)
        if own is None:
            raise refusals.unsupported(f"a tool of type {brief(self.type)}", "give it an input_schema")
        return {"name": self.name} | own | ({"strict": True} if self.strict else {})


class _Choice(RequestModel):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Output(RequestModel):
    unsupported: ClassVar = {"task_budget": ()}
    effort: str | None = None
    format: Json | None = None


class _Context(RequestModel):
    edits: Items[Json] = Field(default_factory=list)

    def applied(self, messages: list[Json]) -> list[Json]:
        """Of the edits, only that which drops earlier thinking is made."""
        kept = []
        for edit in self.edits:
            if not str(edit.get("type")).startswith("clear_thinking"):
                raise refusals.unsupported(
                    f"context_management with an edit of type {brief(edit.get('type'))}"
                )
            match edit.get("keep", {"value": 1}):
                case {"value": int(turns)} if turns > 0:
                    kept.append(turns)
        return agents.without_thinking(messages, but=min(kept)) if kept else messages


class _Request(Sampled):
    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: str | Items[Json] = ""
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: _Choice = _Choice()
    thinking: agents.ThinkingField = agents.ThinkingField()
    output_config: _Output = _Output()
    output_format: Json | None = None
    context_management: _Context = _Context()


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _assistant(blocks: list[Json]) -> Json:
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
    texts = {
        "content": text_of(said, _BETWEEN_BLOCKS),
        "reasoning_content": text_of(thoughts, _BETWEEN_BLOCKS),
    }
    return {"role": "assistant", **texts, "tool_calls": calls}


def _others(role: str, blocks: list[Json]) -> Iterator[Json]:
    """Each result of a tool is a message of its own."""
    said = []
    for block in blocks:
        if block.get("type") != "tool_result":
            said.append(block)
            continue
        text = result_text(block.get("content"), _BETWEEN_BLOCKS)
        if block.get("is_error"):
            text = f"Error: {text}"
        yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
    if said or not blocks:
        yield {"role": role, "content": text_of(said, _BETWEEN_BLOCKS)}


def _messages(request: _Request) -> Iterator[Json]:
    if system := agents.without_billing_header(text_of(request.system, _BETWEEN_BLOCKS)):
        yield {"role": "system", "content": system}
    for message in request.messages:
        pacing.checkpoint()
        blocks = _blocks(message.content)
        if message.role == "assistant":
            yield _assistant(blocks)
        else:
            yield from _others(message.role, blocks)


def job_of(body: str, served: Served) -> Job:
    request = _Request.model_validate_json(body)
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
    return job._replace(warnings=[refusals.left_out(tool.type) for tool in request.tools if tool.is_hosted])
