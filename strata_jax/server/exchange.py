"""What a protocol makes of a request, and what it must do to answer one."""

import abc
import hashlib
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from strata_jax.api.generation import Ending
from strata_jax.api.options import Options
from strata_jax.api.result import Step
from strata_jax.decoding.batch import TopLogprobs
from strata_jax.server.errors import Failure
from strata_jax.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Job(NamedTuple):
    prompts: Sequence[Any]  # as the engine takes them
    options: Mapping[str, Any]  # None leaves one to the server
    stream: bool = False
    copies: int = 1  # answers to each prompt
    scores_prompt: bool = False
    uses_cache: bool = True
    tenant: str = ""  # jobs share cached state only if this is equal
    warnings: Sequence[str] = ()  # what the request has, and the model will not


class Served(NamedTuple):
    """What a protocol may know of the model."""

    name: str
    tokenizer: Tokenizer
    vocabulary: int


class Start(NamedTuple):
    prompt: list[int]
    scores: Sequence[tuple[float, TopLogprobs]]  # of its tokens after the first, if the job wants them


class Event(NamedTuple):
    data: Json | str | None  # None makes a comment, which clients skip
    name: str = ""


class Exchange(abc.ABC):
    """One request and its reply. It hears of every step whether or not it is streamed, so both forms agree."""

    prefix: ClassVar[str]  # of its id
    job: Job
    options: Options  # as they run, once the job has been prepared

    def __init__(self, body: str, served: Served, key: str) -> None:
        """`key` is the API key that the request came with."""
        self.served = served
        self.id = self.prefix + secrets.token_hex(12)
        self.created = int(time.time())
        job = self.read(body)
        self.job = job._replace(tenant=hashlib.sha256(f"{key} {job.tenant}".encode()).hexdigest())
        self.warnings = list(job.warnings)

    @property
    def noted(self) -> Json:
        """For a reply, or the first event of a stream."""
        return {"warnings": self.warnings} if self.warnings else {}

    @abc.abstractmethod
    def read(self, body: str) -> Job: ...

    @abc.abstractmethod
    def on_start(self, index: int, start: Start) -> Iterable[Event]:
        """Answers are numbered prompt by prompt."""

    @abc.abstractmethod
    def on_step(self, index: int, step: Step, ending: Ending) -> Iterable[Event]:
        """`ending` counts only with the last step, which has the result."""

    @abc.abstractmethod
    def on_end(self) -> Iterable[Event]: ...

    @abc.abstractmethod
    def on_silence(self) -> Event: ...

    @abc.abstractmethod
    def on_failure(self, failure: Failure) -> Event: ...

    @abc.abstractmethod
    def whole(self) -> Json:
        """The reply, once it has ended, for a client that wants no stream."""
