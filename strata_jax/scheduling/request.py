"""What a caller asks of the scheduler, and what comes back."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from strata_jax.drafting.drafters import DraftSource
from strata_jax.models.state import Saved
from strata_jax.runtime.timeline import Timeline, Work
from strata_jax.scheduling.batch import Edits, Readout, Sampling, Tokens, TopLogprobs


class Generate(NamedTuple):
    sampling: Sampling
    end: int  # most tokens of prompt and answer
    is_last: Callable[[int], bool]  # is given each token once, in order
    sources: Sequence[DraftSource] = ()  # of drafts, asked before the engine's


class Export(NamedTuple):
    """Give back the state at `length`, or at the last restart before it."""

    length: int


class Origin(NamedTuple):
    """State from elsewhere, which stands for a prompt's first tokens."""

    number: int  # of the state: requests share only what follows the same one
    length: int
    saved: Saved


class Tenant(NamedTuple):
    """A server's client. It shares state with no other, and with its own earlier requests only in whole pages."""

    name: str
    request: int  # from `course.new_number`. The answers of one request share their prompt's last tokens too


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    prompt: Tokens
    task: Generate | Readout | Export
    edits: Edits | None = None  # of the model, at every position
    label: str = ""  # what else tells it from other requests, for the other hosts
    ahead: int | None = None  # how many tokens a stream may run ahead of its reader; None if it is no stream
    marks: tuple[int, ...] = ()  # positions from which a later request may well go on
    # A conversation's. Its earlier answers were made by windows, which may round differently from prefill.
    decoded: tuple[range, ...] = ()
    origin: Origin | None = None
    keeps_answer: bool = False
    uses_cache: bool = True
    tenant: Tenant | None = None

    @property
    def variant(self) -> str:
        """Equal for requests that run the same model: with the same edits, or with none."""
        return self.edits.digest if self.edits else ""


class Token(NamedTuple):
    id: int
    logprob: float
    drafted: bool
    likeliest: TopLogprobs = ()


class Summary(NamedTuple):
    reused: int
    length: int  # positions that were run
    seconds: Mapping[str, float]
    counters: Mapping[str, int]
    work: list[Work]
    arrays: list[Any]  # of a readout, chunk by chunk; or the exported state
    seed: int  # each host draws a fresh one of its own, and this is the leader's


class Update(NamedTuple):
    """News of one request. The last has a summary or an error."""

    read: int = 0  # more tokens of the prompt
    tokens: tuple[Token, ...] = ()
    summary: Summary | None = None
    timeline: Timeline | None = None  # each process adds its own to the summary
    error: BaseException | None = None

    @property
    def is_last(self) -> bool:
        return self.summary is not None or self.error is not None
