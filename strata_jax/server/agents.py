"""The habits of coding agents: how they ask for thinking, and what in their prompts would spoil the cache."""

import datetime
import re
import time
from typing import Any, Literal

from strata_jax.server.fields import Fields

# Without these, Qwen3.6 and GLM drop a tool loop's thinking at the next question, and the whole loop is read again.
TEMPLATE_ARGS = {"preserve_thinking": True, "clear_thinking": False}

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_PAUSE_S = 3600  # after which a conversation is likely to be over


class Reasoning(Fields):
    effort: str | None = None


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: int | None = None

    def options(self) -> dict[str, Any]:
        is_on = None if self.type is None else self.type != "disabled"
        return {"thinking": is_on, "thinking_budget": self.budget_tokens}


def without_billing_header(system: str) -> str:
    """Claude Code opens each system prompt with this line for Anthropic's servers, and a new stamp in it."""
    return _BILLING_HEADER.sub("", system)


class Calendar:
    """The date for templates. They write it at the top, so it moves on only after a pause, and not at midnight."""

    def __init__(self) -> None:
        self._date = ""
        self._asked_at = -float("inf")

    def today(self) -> str:
        now = time.time()
        if now - self._asked_at > _PAUSE_S:
            self._date = datetime.datetime.fromtimestamp(now).isoformat(timespec="minutes")
        self._asked_at = now
        return self._date
