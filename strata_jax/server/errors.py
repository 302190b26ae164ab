"""Failures, and each protocol's way of reporting them."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

import pydantic
from starlette.requests import Request

from strata_jax.base.errors import ConstraintError, PromptTooLong, StrataError, TemplateError, one_line

_log = logging.getLogger(__name__)

_TYPES = {  # Anthropic's, which OpenAI's clients take as well
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Failure(Exception):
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
        return {"type": _TYPES.get(self.status, "invalid_request_error"), "message": str(self)}

    def for_openai(self) -> dict[str, Any]:
        return {"error": self._fields | {"param": None, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        return {"type": "error", "error": self._fields, "request_id": None}

    def for_client_of(self, request: Request) -> dict[str, Any]:
        if (
            request.scope["path"].removeprefix("/v1").startswith("/messages")
            or "anthropic-version" in request.headers
        ):
            return self.for_anthropic()
        return self.for_openai()


def _fault(error: Exception) -> Failure:
    """Another library's message may quote the prompt, so it is not logged. Ours may name a file, so it is not sent."""
    kind = type(error).__name__
    cause = str(error) if isinstance(error, StrataError) else kind
    _log.error("a request failed: %s\n%s", cause, "".join(traceback.format_tb(error.__traceback__)))
    return Failure(500, f"the server failed: {kind}; its log has more")


def stopping() -> Failure:
    return Failure(503, "the server is stopping")


def of_request(error: Exception) -> Failure:
    """For an error that came before any work began."""
    match error:
        case Failure():
            return error
        case PromptTooLong():  # agents look for these words, and then shorten their history
            message = f"prompt is too long for the model's maximum context length: {error}"
            return Failure(400, message, "context_length_exceeded")
        case TemplateError():
            return Failure(400, error.cause)
        case StrataError():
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
    """For an error of a request that had passed its checks."""
    return Failure(400, str(error)) if isinstance(error, ConstraintError) else _fault(error)
