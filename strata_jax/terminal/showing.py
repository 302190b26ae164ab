"""Printing an answer as it comes, and then how it ended."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from typing import Any, Self

from prompt_toolkit.utils import is_dumb_terminal

from strata_jax.api.result import Result, Step, summarize
from strata_jax.base.errors import for_stream
from strata_jax.base.notes import say
from strata_jax.terminal.outputs import write_trace

_FAINT, _NORMAL = "\x1b[2m", "\x1b[22m"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Screen:
    as_json: bool
    is_chat: bool  # then the thinking is not in the text
    trace: str | None
    can_set: bool = False  # whether the user has the command /set

    @classmethod
    def of(cls, args: Any, *, can_set: bool = False) -> Self:
        return cls(as_json=bool(args.json), is_chat=bool(args.chat), trace=args.trace, can_set=can_set)

    def show(self, steps: Iterable[Step]) -> Result:
        was_thinking = False
        for step in steps:
            if self.as_json:
                continue
            if self.is_chat and step.thinking:
                _show_thinking(step.thinking)
                was_thinking = True
            if step.text and was_thinking:
                _end_thinking()
                was_thinking = False
            print(for_stream(step.text, sys.stdout), end="", flush=True)
        assert step.result
        self._conclude(step.result)
        return step.result

    def _conclude(self, result: Result) -> None:
        print(json.dumps(result.to_dict()) if self.as_json else "", flush=True)
        say(summarize(result))
        if advice := self._advice(result):
            say(advice)
        if self.trace:
            write_trace(result.timeline, self.trace)

    def _advice(self, result: Result) -> str | None:
        """Thinking uses up the limits in a way that surprises people. Otherwise the summary says enough."""
        if not (result.thinking or self.can_set):
            return None
        when = " while the model was still thinking" if result.thinking and not result.answer else ""
        if result.finish_reason == "context":
            return f"the context filled up{when}, so the answer is cut short; raise --context"
        if result.finish_reason != "length":
            return None
        length, setting = len(result.token_ids), "/set " if self.can_set else "--"
        more = f"raise it, as in {setting}max-tokens {_more_than(length)}"
        less = f", or think less, as in {setting}thinking-budget {length // 2}" if result.thinking else ""
        return f"max_tokens ({length}) cut the answer short{when}; {more}{less}"


def _more_than(length: int) -> int:
    return max(4096, 2 * length)


def _show_thinking(text: str) -> None:
    text = for_stream(text, sys.stderr)
    has_styles = sys.stderr.isatty() and not is_dumb_terminal()
    print(f"{_FAINT}{text}{_NORMAL}" if has_styles else text, end="", file=sys.stderr, flush=True)


def _end_thinking() -> None:
    """On a terminal, the answer would go on in the same line."""
    if sys.stderr.isatty():
        print(file=sys.stderr, flush=True)
