"""The reply of OpenAI's /v1/responses."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from strata_jax.server import responses_request
from strata_jax.server.blocks import Blocks, ContentBlock
from strata_jax.server.errors import Failure
from strata_jax.server.exchange import Event, Job, Json, Start
from strata_jax.server.responses_request import INPUT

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


class OpenAiResponse(Blocks):
    prefix = "resp_"

    def read(self, body: str) -> Job:
        self._request = responses_request.ResponsesRequest.model_validate_json(body)
        self._callees = responses_request.callees(self._request)
        self._numbers = itertools.count()  # of events
        return responses_request.job_of(self._request, self.served)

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
            return item | {"type": "custom_tool_call", "input": (block.arguments or {}).get(INPUT, "")}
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
            "max_output_tokens": self.job.options["max_tokens"],
            "reasoning": {"effort": options.reasoning_effort, "summary": None},
            "text": {"format": request.text.format or {"type": "text"}},
            "metadata": request.metadata or {},
            "completed_at": int(time.time()) if status == "completed" else None,
        }
        return frame | asked | _AT_FIRST | {"status": status, **fields} | self.noted

    def on_start(self, index: int, start: Start) -> Iterator[Event]:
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
        """Codex does not count a comment as a sign of life."""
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
