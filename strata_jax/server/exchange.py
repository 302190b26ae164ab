"""What the protocols share: the job that a request becomes, the events of its answer, and failures."""

import abc
import dataclasses
import logging
import secrets
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import pydantic

from strata_jax.api.generation import Ending
from strata_jax.api.options import Options
from strata_jax.api.result import Result, Step
from strata_jax.base.errors import ConstraintError, PromptTooLong, StrataError, TemplateError, one_line
from strata_jax.scheduling.batch import TopLogprobs
from strata_jax.text.calls.syntax import Kind, whole_arguments
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.text.worker import WorkerUnavailable

_log = logging.getLogger(__name__)

Json = dict[str, Any]
Scores = Sequence[tuple[float, TopLogprobs]]  # the log-probabilities of a prompt's tokens after the first

_ERROR_TYPES = {  # Anthropic's, which OpenAI's clients take as well
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Failure(Exception):
    """An error as a client is told of it, with its HTTP status."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(one_line(message))
        self.status, self.code = status, code

    @property
    def headers(self) -> Mapping[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}

    @property
    def _fields(self) -> dict[str, str]:
        return {"type": _ERROR_TYPES.get(self.status, "invalid_request_error"), "message": str(self)}

    def for_openai(self) -> Json:
        return {"error": self._fields | {"param": None, "code": self.code}}

    def for_anthropic(self) -> Json:
        return {"type": "error", "error": self._fields, "request_id": None}


def _fault(error: Exception) -> Failure:
    """Log an error that is the server's own, and make a 500 of it.

    Another library's message may quote the prompt, so it is not logged. Ours may name a file, so it is not sent.
    """
    kind = type(error).__name__
    cause = str(error) if isinstance(error, StrataError) else kind
    _log.error("a request failed: %s\n%s", cause, "".join(traceback.format_tb(error.__traceback__)))
    return Failure(500, f"the server failed: {kind}; its log has more")


def stopping() -> Failure:
    """The failure of work that the server's shutdown has ended."""
    return Failure(503, "the server is stopping")


def of_request(error: Exception) -> Failure:
    """The failure for an error that came before any work began."""
    match error:
        case Failure():
            return error
        case PromptTooLong():  # agents look for these words, and then shorten their history
            message = f"prompt is too long for the model's maximum context length: {error}"
            return Failure(400, message, "context_length_exceeded")
        case TemplateError():
            return Failure(400, error.cause)
        case StrataError() if not isinstance(error, WorkerUnavailable):
            return Failure(400, str(error))
        case pydantic.ValidationError():
            deepest = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
            if isinstance(own := deepest.get("ctx", {}).get("error"), StrataError):
                return Failure(400, ".".join([*map(str, deepest["loc"]), str(own)]))
            # A step with a bracket names a branch of a union, such as `list[str]`, and not a field.
            place = ".".join(str(step) for step in deepest["loc"] if "[" not in str(step))
            return Failure(400, f"{place or 'the request'}: {deepest['msg']}")
    return _fault(error)


def of_work(error: Exception) -> Failure:
    """The failure for an error of a request that had passed its checks."""
    return Failure(400, str(error)) if isinstance(error, ConstraintError) else _fault(error)


class Job(NamedTuple):
    """What a request of any protocol asks of the engine."""

    prompts: Sequence[Any]  # as the engine takes them
    options: Mapping[str, Any]  # those that the client has given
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


class Event(NamedTuple):
    """A server-sent event."""

    data: Json | str | None  # None makes a comment, which clients skip
    name: str = ""


class Exchange(abc.ABC):
    """One request and its reply. It hears of every step whether or not it is streamed, so both forms agree."""

    prefix: ClassVar[str]  # of its id
    options: Options  # as they run, once the job has been prepared

    def __init__(self, job: Job, served: Served) -> None:
        """A protocol's own constructor takes the request's body in place of the job."""
        self.job, self.served, self.warnings = job, served, list(job.warnings)
        self.id = self.prefix + secrets.token_hex(12)
        self.created = int(time.time())

    @property
    def noted(self) -> Json:
        """The warnings, as fields to add to a reply or to the first event of a stream."""
        return {"warnings": self.warnings} if self.warnings else {}

    @abc.abstractmethod
    def on_start(self, index: int, prompt: list[int], scores: Scores) -> Iterable[Event]:
        """The events that open an answer. Answers are numbered prompt by prompt. Few jobs want `scores`."""

    @abc.abstractmethod
    def on_step(self, index: int, step: Step, ending: Ending) -> Iterable[Event]:
        """The events of a step. `ending` counts only with the last step, which has the result."""

    @abc.abstractmethod
    def on_end(self) -> Iterable[Event]:
        """The events that follow the last answer."""

    @abc.abstractmethod
    def on_silence(self) -> Event:
        """The event that keeps a silent stream alive."""

    @abc.abstractmethod
    def on_failure(self, failure: Failure) -> Event:
        """The event that ends a stream that has failed."""

    @abc.abstractmethod
    def whole(self) -> Json:
        """The reply, once it has ended, for a client that wants no stream."""


@dataclasses.dataclass
class ContentBlock:
    """A run of thinking, a run of the answer, or one call."""

    index: int
    kind: Kind  # thinking, answer or call
    name: str = ""  # of a call, whose text is its arguments
    id: str = ""
    pieces: list[str] = dataclasses.field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Any:
        return whole_arguments(self.text)

    @property
    def is_cut_short(self) -> bool:
        return self.kind == "call" and self.arguments is None


class BlockExchange(Exchange):
    """An exchange whose one answer is a list of content blocks, as in Responses and Messages."""

    result: Result
    stop_string: str | None

    def __init__(self, job: Job, served: Served) -> None:
        super().__init__(job, served)
        self.blocks: list[ContentBlock] = []
        self.thinking_tokens = 0

    @abc.abstractmethod
    def on_open(self, block: ContentBlock) -> Iterable[Event]:
        """The events that open a block, which is still empty."""

    @abc.abstractmethod
    def on_piece(self, block: ContentBlock, text: str) -> Iterable[Event]:
        """The events of more text in a block."""

    @abc.abstractmethod
    def on_close(self, block: ContentBlock) -> Iterable[Event]:
        """The events that close a block."""

    def _close_last(self) -> Iterable[Event]:
        return self.on_close(self.blocks[-1]) if self.blocks else ()

    def on_step(self, index: int, step: Step, ending: Ending) -> Iterator[Event]:
        if step.thinking:
            self.thinking_tokens += 1
        for kind, text, call_id in step.parts:
            goes_on = kind == "arguments" or (kind != "call" and self.blocks and self.blocks[-1].kind == kind)
            if not goes_on:
                yield from self._close_last()
                name = text if kind == "call" else ""
                self.blocks.append(ContentBlock(len(self.blocks), kind, name, call_id))
                yield from self.on_open(self.blocks[-1])
            if kind != "call":
                self.blocks[-1].pieces.append(text)
                yield from self.on_piece(self.blocks[-1], text)
        if step.result:
            self.result, self.stop_string = step.result, ending.stop_string
            yield from self._close_last()
