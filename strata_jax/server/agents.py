"""The habits of coding agents: how they ask for thinking, and what in their prompts would spoil the cache."""

import re
from typing import Any, ClassVar, Literal

from strata_jax.server.exchange import Json
from strata_jax.server.fields import RequestModel

# Without these, Qwen3.6 and GLM drop a tool loop's thinking at the next question, and the whole loop is read again.
TEMPLATE_ARGS = {"preserve_thinking": True, "clear_thinking": False}

Verbosity = Literal["low", "medium", "high"]

_WISHES = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class ReasoningField(RequestModel):
    """OpenAI's, with OpenRouter's switch and budget."""

    unsupported: ClassVar = {"mode": ("standard",), "experimental": ({},)}
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"

    def options(self) -> dict[str, Any]:
        return {"reasoning_effort": self.effort, "thinking": self.enabled, "thinking_budget": self.max_tokens}


class ThinkingField(RequestModel):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: int | None = None

    def options(self) -> dict[str, Any]:
        is_on = None if self.type is None else self.type != "disabled"
        return {"thinking": is_on, "thinking_budget": self.budget_tokens}


def with_verbosity(messages: list[Json], verbosity: Verbosity) -> list[Json]:
    """No template has a place for it, so it ends the system prompt."""
    if verbosity == "medium":
        return messages
    first = next((i for i, each in enumerate(messages) if each.get("role") not in ("system", "developer")), 0)
    return [*messages[:first], {"role": "system", "content": _WISHES[verbosity]}, *messages[first:]]


def without_thinking(messages: list[Json], *, but: int) -> list[Json]:
    """For a client that asks for it to be dropped, but for so many last turns. A turn begins at a user's message."""
    starts = [i for i, message in enumerate(messages) if message["role"] == "user"]
    kept = starts[-but] if len(starts) >= but else 0
    return [message | {"reasoning_content": ""} for message in messages[:kept]] + messages[kept:]


def without_billing_header(system: str) -> str:
    """Claude Code opens each system prompt with this line for Anthropic's servers, and a new stamp in it."""
    return _BILLING_HEADER.sub("", system)
