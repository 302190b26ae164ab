"""What the leading process tells the others about its requests, as plain data."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from strata_jax.base.errors import StrataError
from strata_jax.decoding.runner import Runner
from strata_jax.decoding.timeline import Work
from strata_jax.scheduling.request import Request, Summary, Token, Update

News = dict[str, list[Any]]


def digest(request: Request) -> str:
    """Equal for the same call in two processes, in whatever order their threads make their calls."""
    rest = (
        request.label,
        request.variant,
        request.ahead,
        request.decoded,
        request.origin and request.origin.length,
    )
    return hashlib.sha256(request.prompt.tobytes() + repr(rest).encode()).hexdigest()


def of_arrivals(requests: Mapping[int, Request]) -> News:
    return {"arrivals": [(number, digest(request)) for number, request in requests.items()]}


def of_updates(updates: Iterable[tuple[int, Update]]) -> News:
    def plain(error: BaseException | None) -> str | None:
        if error is None:
            return None
        if isinstance(error, StrataError):
            return str(error)
        return f"the process with the last stage failed: {error!r:.200}"

    return {"updates": [(number, u.read, u.tokens, u.summary, plain(u.error)) for number, u in updates]}


def _token(fields: Sequence[Any]) -> Token:
    token = Token(*fields)
    return token._replace(likeliest=tuple((other, logprob) for other, logprob in token.likeliest))


def _summary(fields: Sequence[Any]) -> Summary:
    summary = Summary(*fields)
    return summary._replace(work=list(map(Work._make, summary.work)))


def updates(news: News) -> Iterator[tuple[int, Update]]:
    """The inverse of `of_updates`."""
    for number, read, tokens, summary, error in news.get("updates", []):
        update = Update(
            read=read,
            tokens=tuple(map(_token, tokens)),
            summary=_summary(summary) if summary else None,
            error=None if error is None else StrataError(error),
        )
        yield number, update


def with_timeline(runner: Runner, number: int, update: Update) -> Update:
    if not update.is_last:
        return update
    return update._replace(timeline=runner.timeline(number, update.summary.work if update.summary else ()))
