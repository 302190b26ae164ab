"""The reply of Anthropic's /v1/messages."""

from collections.abc import Iterator
from typing import Any

from strata_jax.server import messages_request
from strata_jax.server.blocks import Blocks, ContentBlock
from strata_jax.server.errors import Failure
from strata_jax.server.exchange import Event, Job, Json, Start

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
    """Here the input is only what was not cached."""
    read = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    return {"input_tokens": prompt - cached, **read, "output_tokens": output} | _NO_OTHER_USAGE


class AnthropicMessage(Blocks):
    prefix = "msg_"

    def read(self, body: str) -> Job:
        return messages_request.job_of(body, self.served)

    def _framed(self, **fields: Any) -> Json:
        frame = {"id": self.id, "type": "message", "role": "assistant", "model": self.served.name}
        return frame | {"diagnostics": None} | _NO_DETAILS | fields | self.noted

    def _stop(self) -> Json:
        if self.stop_string and self.result.finish_reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        return {"stop_reason": _STOP_REASONS[self.result.finish_reason], "stop_sequence": None}

    def _last_usage(self) -> Json:
        return _usage(self.result.prompt_tokens, self.result.reused_tokens, len(self.result.token_ids))

    def on_start(self, index: int, start: Start) -> Iterator[Event]:
        usage = _usage(len(start.prompt), cached=0, output=0)  # the last event says how much was cached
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
