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
from starlette.types import Receive, Scope, Send

from strata_jax.base.errors import StrataError
from strata_jax.server import queueing
from strata_jax.server.exchange import Event, Exchange, Failure, of_request
from strata_jax.server.service import Emit, Service
from strata_jax.text.json_values import fit_to_parse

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
    try:
        return fit_to_parse(body.decode("utf-8-sig"))  # PowerShell's files begin with a BOM
    except ValueError as error:
        raise StrataError(f"the request cannot be read: {error}") from None


def _dumps(data: Any) -> str:
    """Compact JSON in ASCII, since some clients split a stream at Unicode's other line ends."""
    return json.dumps(data, separators=(",", ":"))


def as_json(data: Any, status: int = 200) -> Response:
    return Response(_dumps(data), status, media_type="application/json")


def as_failure(request: Request, error: Exception) -> Response:
    failure = of_request(error)
    response = as_json(failure.for_client_of(request), failure.status)
    response.headers.update(failure.headers)
    return response


def _encoded(event: Event) -> str:
    if event.data is None:
        return ": keep-alive\n\n"
    name = f"event: {event.name}\n" if event.name else ""
    data = event.data if isinstance(event.data, str) else _dumps(event.data)
    return f"{name}data: {data}\n\n"


async def _exhaust(events: Iterable[Event]) -> None:
    for _ in events:
        pass


class _Stream:
    """Writes server-sent events."""

    def __init__(self, send: Send) -> None:
        self._send, self._sent_at = send, time.monotonic()

    async def emit(self, events: Iterable[Event]) -> None:
        if body := "".join(map(_encoded, events)):
            await self._send({"type": "http.response.body", "body": body.encode(), "more_body": True})
            self._sent_at = time.monotonic()

    async def keep_alive(self, exchange: Exchange, seconds: float) -> None:
        """Break each silence of so many seconds. It returns only if the client has stopped reading."""
        while True:
            await asyncio.sleep(self._sent_at + seconds - time.monotonic())
            if time.monotonic() >= self._sent_at + seconds:
                try:
                    async with asyncio.timeout(_STALL_S):
                        await self.emit([exchange.on_silence()])
                except TimeoutError:
                    return


class Reply(Response):
    """The response to an exchange, which queues, runs and sends its answers."""

    def __init__(self, service: Service, exchange: Exchange) -> None:
        super().__init__()
        self._service, self._exchange = service, exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, exchange, job = self._service, self._exchange, self._exchange.job
        try:
            with service.queue.place_for(len(job.prompts) * job.copies) as place:
                generations = await service.prepare(exchange)
                run = functools.partial(service.run, exchange, generations, place)
                if job.stream:
                    return await self._stream(run, send)
                await run(_exhaust)
            response = await service.helpers.run(lambda: as_json(exchange.whole()))
        except Exception as error:
            response = as_failure(Request(scope), error)
        await response(scope, receive, send)

    async def _stream(self, run: Callable[[Emit], Awaitable[None]], send: Send) -> None:
        exchange, stream = self._exchange, _Stream(send)

        async def answer() -> None:
            try:
                await run(stream.emit)
            except Failure as failure:
                await stream.emit([exchange.on_failure(failure)])
            await send({"type": "http.response.body", "body": b""})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await queueing.first_of(answer(), stream.keep_alive(exchange, self._service.settings.keep_alive))
