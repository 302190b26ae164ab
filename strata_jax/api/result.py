"""What a request gives back."""

import dataclasses
import json
from typing import Any

from strata_jax.base import display
from strata_jax.runtime.timeline import Timeline
from strata_jax.scheduling.batch import TopLogprobs
from strata_jax.text.calls.syntax import Fragment


class Record(dict[str, Any]):
    """A dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """A finished answer. An end token is in neither `text` nor `token_ids`. A stop string is cut from `text` alone."""

    text: str
    token_ids: list[int]
    prompt_tokens: int
    reused_tokens: int
    finish_reason: str  # stop, tool_calls, length or context
    timings: Record = dataclasses.field(repr=False)
    requested: Record = dataclasses.field(repr=False)
    effective: Record = dataclasses.field(repr=False)
    counters: Record = dataclasses.field(repr=False)
    thinking: str | None = dataclasses.field(repr=False)  # in a conversation, `text` does not have it
    logprobs: list[float] = dataclasses.field(repr=False)  # under the model, before temperature and penalties
    timeline: Timeline = dataclasses.field(repr=False)
    answer: str = dataclasses.field(default="", repr=False)  # the text without thinking and calls
    tool_calls: list[Record] = dataclasses.field(default_factory=list, repr=False)  # id, name and arguments
    seed: int = dataclasses.field(default=0, repr=False)  # the one that was used, even if it was drawn fresh
    top_logprobs: list[TopLogprobs] = dataclasses.field(default_factory=list, repr=False)  # for each token
    warnings: list[str] = dataclasses.field(default_factory=list, repr=False)  # rules that were not enforced

    def __str__(self) -> str:
        return self.text

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        left_out = {"logprobs", "timeline"} | ({"thinking"} if self.thinking is None else set())
        items = {name: value for name, value in vars(self).items() if name not in left_out}
        return json.loads(json.dumps(items))

    def _repr_html_(self) -> str:
        return display.quote(self.text, summarize(self))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """One token of a stream. The last step has no token: it has any text held back, and the result."""

    text: str = ""
    thinking: str = ""
    token_id: int | None = None
    logprob: float | None = None
    drafted: bool = False
    result: Result | None = None
    parts: tuple[Fragment, ...] = ()  # what it adds to the thinking, the answer and the calls, in order
    top_logprobs: TopLogprobs = ()


def summarize(result: Result) -> str:
    """One line on how an answer ran."""
    timings, counters, ran = result.timings, result.counters, result.effective
    parts = [
        f"{result.prompt_tokens - result.reused_tokens} prompt tokens at {timings.prefill_tok_s:.0f} tok/s",
        f"{len(result.token_ids)} generated at {timings.decode_tok_s:.1f} tok/s ({result.finish_reason})",
        f"{ran.kernels} kernels on {len(ran.split) + 1} {ran.platform.upper()} stage(s)",
    ]
    parts += [f"{counters.accepted} of {counters.drafted} drafts accepted"] if counters.drafted else []
    return ", ".join(parts)
