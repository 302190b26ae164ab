"""The server's own settings, and the options that it gives a request which names none."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, StrictStr

from strata_jax.api.options import Options
from strata_jax.base.errors import StrataError
from strata_jax.base.notices import say
from strata_jax.base.settings import Listed, Size, between, key, such_that, validated

KEY_VARIABLE = "STRATA_JAX_API_KEY"


def _keys(given: Any) -> Any:
    """Split one text of API keys, such as the variable's, at its spaces."""
    return (given.split() or [""]) if isinstance(given, str) else given or ()


_Keys = Annotated[tuple[Any, ...], BeforeValidator(_keys)]
_Word = Annotated[StrictStr, such_that(re.compile(r"\s*\S+\s*").fullmatch, "a name with no spaces")]
_Seconds = Annotated[float, between(0.01, 86400)]

# The options that have flags, each with its default in words.
DEFAULTS = {
    "max_tokens": "what the context leaves",
    "temperature": "the file's, or 1",
    "top_k": "the file's, or 0",
    "top_p": "the file's, or 1",
    "min_p": "the file's, or 0",
    "repetition_penalty": "the file's, or 1",
    "presence_penalty": "0",
    "thinking": "the template's",
    "reasoning_effort": "the template's",
    "thinking_budget": "none",
    "template_args": "none",
}
_FILE_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


@validated
class ServerSettings:
    """Where the server listens, whom it lets in, and its limits."""

    host: _Word = key("127.0.0.1", "the address to listen on")
    port: Annotated[int, between(0, 65535)] = key(8080, "0 takes any free one")
    api_key: _Keys = key((), f"clients must send it; may be repeated. {KEY_VARIABLE} sets it too")
    allowed_hosts: Listed[_Word] = key("", "more names by which clients may reach it with no key, or *")
    allowed_origins: Listed[_Word] = key("", "web pages that may use it, such as http://localhost:3000")
    model_name: _Word | None = key(None, "what it calls the model; by default the file's name")
    max_queue: Annotated[int, between(0, 4096)] = key(256, "answers that may wait for a slot")
    max_body: Size = key("32MiB", "the largest request")
    keep_alive: _Seconds = key(15, "seconds of silence after which a stream sends a sign of life")
    drain: _Seconds = key(30, "seconds that answers get to finish when it is stopped")

    def __post_init__(self) -> None:
        # An empty one is most often a shell variable that was not set. The error must not show the key.
        if not all(re.fullmatch(r"[!-~]+", each) for each in self.api_key):
            raise StrataError("api_key must be printable ASCII with no spaces, and not empty")


def default_options(general: Mapping[str, Any], context: int, given: Mapping[str, Any]) -> Options:
    """Return a request's defaults: the flags in `given`, and then the model file's keys in `general`."""
    options = Options(max_tokens=context, temperature=1, seed=None)
    for name, option in _FILE_KEYS.items():
        if (value := general.get(f"general.sampling.{name}")) is not None:
            try:
                options = options.replace(**{option: value})
            except StrataError as error:
                say(f"the file's general.sampling.{name} is not used: {error}")
    return options.replace(**given)
