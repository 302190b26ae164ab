"""A request to Anthropic's /v1/messages, as a job."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from strata_jax.server import agents
from strata_jax.server.exchange import Job, Json, Served
from strata_jax.server.fields import Fields, Sampled, schema_of
from strata_jax.text.messages import text_of

_BETWEEN_BLOCKS = "\n\n"
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Tool(Fields):
    name: str = ""
    description: str = ""
    input_schema: Json | None = None  # those with none run on Anthropic's side
    strict: bool = False

    def function(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return function | ({"strict": True} if self.strict else {})


class _Choice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Output(agents.Reasoning):
    format: Json | None = None


class _Request(Sampled):
    messages: Annotated[list[_Message], Field(min_length=1)]
    system: str | list[Json] = ""
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _Choice = _Choice()
    thinking: agents.Thinking = agents.Thinking()
    output_config: _Output = _Output()
    output_format: Json | None = None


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
        text = text_of(block.get("content"), _BETWEEN_BLOCKS)
        if block.get("is_error"):
            text = f"Error: {text}"
        yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
    if said or not blocks:
        yield {"role": role, "content": text_of(said, _BETWEEN_BLOCKS)}


def _messages(request: _Request) -> Iterator[Json]:
    if system := agents.without_billing_header(text_of(request.system, _BETWEEN_BLOCKS)):
        yield {"role": "system", "content": system}
    for message in request.messages:
        blocks = _blocks(message.content)
        if message.role == "assistant":
            yield _assistant(blocks)
        else:
            yield from _others(message.role, blocks)


def job_of(body: bytes, served: Served) -> Job:
    request = _Request.model_validate_json(body)
    messages, choice = list(_messages(request)), request.tool_choice
    options: dict[str, Any] = request.thinking.options()
    last, prefill = messages[-1], ""
    # In this protocol, the model goes on from a last message of its own.
    if len(messages) > 1 and last["role"] == "assistant" and not last["tool_calls"]:
        prefill = messages.pop()["content"]
        options = {"thinking": False}
    job = request.job(
        [messages],
        served,
        tools=[tool.function() for tool in request.tools if tool.input_schema is not None],
        tool_choice=_CHOICES.get(choice.type, {"name": choice.name}),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=request.output_config.effort,
        json_schema=schema_of(request.output_config.format or request.output_format),
        **options,
    )
    return job._replace(prefill=prefill)
