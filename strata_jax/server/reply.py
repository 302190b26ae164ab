"""Carrying an exchange over HTTP: the request's body, and one JSON reply or server-sent events."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from strata_jax.base.errors import StrataError
from strata_jax.server import queueing
from strata_jax.server.exchange import Event, Exchange, Failure, of_request
from strata_jax.server.service import Emit, Service
from strata_jax.text.json_values import safe_to_parse

_STALL_S = 300  # for which a client may leave a request unsent, or a stream unread

_SMALL = 1 << 20  # bytes, for which there is always room
_LARGEST_AT_ONCE = 4
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
    (b"connection", b"close"),  # after a failure, Codex waits until the socket closes
]


class Bodies:
    """Reads the bodies of requests, within a limit for each and for all that are held at once."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = 0  # bytes

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise Failure(
                413, f"the request is larger than the limit of {self._limit:,} bytes; raise --max_body"
            )
        if size > _SMALL and self._held > _LARGEST_AT_ONCE * self._limit:
            raise Failure(429, "too many large requests are under way; try again, or raise --max_body")

    @contextlib.asynccontextmanager
    async def of(self, request: Request) -> AsyncIterator[bytearray]:
        """A request's body. It counts as held while the block lasts, since what is made of it lasts as long."""
        body = bytearray()
        try:
            if request.method == "POST":
                await self._read(request, body)
            yield body
        finally:
            self._held -= len(body)
            body.clear()  # an error's traceback may refer to it for long

    async def _read(self, request: Request, body: bytearray) -> None:
        self._check(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(_STALL_S):
                async for chunk in request.stream():
                    body += chunk
                    self._held += len(chunk)
                    self._check(len(body))
        except (TimeoutError, ClientDisconnect):
            raise Failure(408, f"the request did not arrive whole within {_STALL_S} seconds") from None


def json_text(body: bytearray) -> str:
    """A body as text that is safe to parse as JSON."""
    try:
        return safe_to_parse(body.decode("utf-8-sig"))  # PowerShell's files begin with a BOM
    except ValueError as error:
        raise StrataError(f"the request cannot be read: {error}") from None


def _dumps(data: Any) -> str:
    """Compact JSON in ASCII, since some clients split a stream at Unicode's other line ends."""
    return json.dumps(data, separators=(",", ":"))


def json_response(data: Any) -> Response:
    return Response(_dumps(data), media_type="application/json")


def error_response(request: Request, error: Exception) -> Response:
    """An error as a response, in the form of the client's protocol."""
    failure, path = of_request(error), request.scope["path"].removeprefix("/v1")
    is_anthropic = path.startswith("/messages") or "anthropic-version" in request.headers
    body = failure.for_anthropic() if is_anthropic else failure.for_openai()
    return Response(_dumps(body), failure.status, failure.headers, "application/json")


def _encoded(event: Event) -> str:
    if event.data is None:
        return ": keep-alive\n\n"
    name = f"event: {event.name}\n" if event.name else ""
    data = event.data if isinstance(event.data, str) else _dumps(event.data)
    return f"{name}data: {data}\n\n"


async def _exhaust(events: Iterable[Event]) -> None:
    for _ in events:
        pass


async def _stream(
    exchange: Exchange, run: Callable[[Emit], Awaitable[None]], send: Send, silence_s: float
) -> None:
    """Send an exchange as server-sent events, with a sign of life after each silence of `silence_s` seconds."""
    sent_at = time.monotonic()

    async def emit(events: Iterable[Event]) -> None:
        nonlocal sent_at
        if body := "".join(map(_encoded, events)):
            await send({"type": "http.response.body", "body": body.encode(), "more_body": True})
            sent_at = time.monotonic()

    async def answer() -> None:
        try:
            await run(emit)
        except Failure as failure:
            await emit([exchange.on_failure(failure)])
        await send({"type": "http.response.body", "body": b""})

    async def keep_alive() -> None:
        with contextlib.suppress(TimeoutError):  # the client has stopped reading
            while True:
                await asyncio.sleep(sent_at + silence_s - time.monotonic())
                if time.monotonic() >= sent_at + silence_s:
                    async with asyncio.timeout(_STALL_S):
                        await emit([exchange.on_silence()])

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await queueing.first_of(answer(), keep_alive())


async def answered(service: Service, exchange: Exchange, key: str, send: Send) -> Response | None:
    """Queue and run an exchange. Return its whole reply, or None if that has been sent as a stream."""
    job = exchange.job
    with service.queue.reserve(len(job.prompts) * job.copies) as reservation:
        generations = await service.threads.run(lambda: service.prepare(exchange, key))
        run = functools.partial(service.run, exchange, generations, reservation)
        if job.stream:
            await _stream(exchange, run, send, service.settings.keep_alive)
            return None
        await run(_exhaust)
    return await service.threads.run(lambda: json_response(exchange.whole()))
