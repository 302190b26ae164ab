"""What a caller asks of the scheduler, and what comes back. All of it is plain data."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from strata_jax.drafting.policy import Tokens
from strata_jax.scheduling.batch import Edits, Readout, Token

TENANT_BLOCK = 64  # a tenant's prompts are matched, and their reuse is counted, in blocks of this many tokens


class Generate(NamedTuple):
    """Answer the prompt. The runner holds the sampler's settings, and says which token is the last."""

    end: int  # most tokens of prompt and answer
    seed: int = 0
    drafters: tuple[str, ...] = ()  # the names of its own, which are asked before the engine's
    has_grammar: bool = False
    readout: Readout | None = None


class Export(NamedTuple):
    """Give back the state at `length`, or at the last restart before it."""

    length: int


class Embedded(NamedTuple):
    """A segment of a prompt that is given as rows, such as a picture's, which stand for its tokens' embeddings.

    The prompt still has an id at each of its positions, since drafters, penalties and n-gram tables read ids.
    """

    start: int
    rows: Float[np.ndarray, "n *C d"]  # of the first layer's input
    digest: str  # of the rows: the prefix cache knows them by it
    rotary_length: int  # how many rotary positions it takes from what follows it

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)


class Origin(NamedTuple):
    """State from elsewhere, which stands for a prompt's first tokens."""

    number: int  # of the state: requests share only what follows the same one
    length: int
    saved: dict[str, np.ndarray]


class Tenant(NamedTuple):
    """A server's client. It shares state with no other, and with its own earlier requests only in whole blocks."""

    name: str
    request: int  # from `new_number`. The answers of one request share their prompt's last tokens too


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    """A prompt, what is wanted of it, and what it may share with other requests."""

    prompt: Tokens
    task: Generate | Readout | Export
    embedded: tuple[Embedded, ...] = ()  # in their order, and all before the last token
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
        """A name that is equal for requests that run the same model: with the same edits, or with none."""
        return self.edits.digest if self.edits else ""

    @property
    def readout(self) -> Readout | None:
        if isinstance(self.task, Generate):
            return self.task.readout
        return self.task if isinstance(self.task, Readout) else None


class Work(NamedTuple):
    """A sequence's rows in one batch, for its timeline."""

    batch: int
    kind: str
    position: int
    rows: int


class Summary(NamedTuple):
    reused: int
    length: int  # positions that were run
    seconds: Mapping[str, float]
    counters: Mapping[str, int]
    work: list[Work]
    arrays: list[Any]  # of a readout, batch by batch; or the exported state
    seed: int  # each host draws a fresh one of its own, and this is the leader's


class Update(NamedTuple):
    """The progress of one request. The last has a summary or an error."""

    prefilled: int = 0  # more tokens of the prompt
    tokens: tuple[Token, ...] = ()
    summary: Summary | None = None
    error: BaseException | None = None

    @property
    def is_last(self) -> bool:
        return self.summary is not None or self.error is not None
