"""Carrying an exchange over HTTP, as one JSON body or as server-sent events."""

import asyncio
import functools
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from strata_jax.server import errors, tasks
from strata_jax.server.body import STALL_S
from strata_jax.server.errors import Failure
from strata_jax.server.exchange import Event, Exchange
from strata_jax.server.service import Emit, Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
    (b"connection", b"close"),  # after a failure, Codex waits until the socket closes
]


def _dumps(data: Any) -> str:
    """In ASCII: some clients split a stream at Unicode's other line ends."""
    return json.dumps(data, separators=(",", ":"))


def as_json(data: Any, status: int = 200) -> Response:
    return Response(_dumps(data), status, media_type="application/json")


def as_failure(request: Request, error: Exception) -> Response:
    failure = errors.of_request(error)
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
    def __init__(self, send: Send) -> None:
        self._send, self._sent_at = send, time.monotonic()

    async def emit(self, events: Iterable[Event]) -> None:
        if body := "".join(map(_encoded, events)):
            await self._send({"type": "http.response.body", "body": body.encode(), "more_body": True})
            self._sent_at = time.monotonic()

    async def keep_alive(self, exchange: Exchange, seconds: float) -> None:
        """Returns only if the client has stopped reading."""
        while True:
            await asyncio.sleep(self._sent_at + seconds - time.monotonic())
            if time.monotonic() >= self._sent_at + seconds:
                try:
                    async with asyncio.timeout(STALL_S):
                        await self.emit([exchange.on_silence()])
                except TimeoutError:
                    return


class Reply(Response):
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
        await tasks.first_of(answer(), stream.keep_alive(exchange, self._service.settings.keep_alive))
