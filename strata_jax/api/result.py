"""What a request gives back."""

import copy
import dataclasses
from typing import Any

from strata_jax.base import display
from strata_jax.decoding.timeline import Timeline


class Record(dict[str, Any]):
    """A dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """An end token is in neither `text` nor `token_ids`. A stop string is cut from `text` alone."""

    text: str
    token_ids: list[int]
    prompt_tokens: int
    reused_tokens: int
    finish_reason: str  # stop, length or context
    timings: Record = dataclasses.field(repr=False)
    requested: Record = dataclasses.field(repr=False)
    effective: Record = dataclasses.field(repr=False)
    counters: Record = dataclasses.field(repr=False)
    thinking: str | None = dataclasses.field(repr=False)  # kept apart from `text` in a conversation
    logprobs: list[float] = dataclasses.field(repr=False)  # under the model, before temperature and penalties
    timeline: Timeline = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self.text

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        left_out = {"logprobs", "timeline"} | ({"thinking"} if self.thinking is None else set())
        items = {name: copy.deepcopy(value) for name, value in vars(self).items() if name not in left_out}
        return {name: dict(value) if isinstance(value, Record) else value for name, value in items.items()}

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


def summarize(result: Result) -> str:
    timings, counters, ran = result.timings, result.counters, result.effective
    parts = [
        f"{result.prompt_tokens - result.reused_tokens} prompt tokens at {timings.prefill_tok_s:.0f} tok/s",
        f"{len(result.token_ids)} generated at {timings.decode_tok_s:.1f} tok/s ({result.finish_reason})",
        f"{ran.kernels} kernels on {len(ran.split) + 1} {ran.platform.upper()} stage(s)",
    ]
    parts += [f"{counters.accepted} of {counters.drafted} drafts accepted"] if counters.drafted else []
    return ", ".join(parts)
