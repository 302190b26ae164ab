"""Carrying an exchange over HTTP, as one JSON body or as server-sent events, for as long as its client is there."""

import asyncio
import json
import time
from collections.abc import Iterable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from strata_jax.api.generation import Generation
from strata_jax.server import errors, tasks
from strata_jax.server.errors import Failure
from strata_jax.server.exchange import Event, Exchange
from strata_jax.server.service import Service

STALL_S = 300  # for which a client may leave a request unsent, or a stream unread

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


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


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
        await tasks.first_of(self._answer(scope, receive, send), _until_gone(receive))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, exchange = self._service, self._exchange
        try:
            with service.place_for(exchange.job):
                generations = await service.prepare(exchange.job)
                if exchange.job.stream:
                    return await self._stream(generations, send)
                await service.run(exchange, generations, _exhaust)
            response = await service.aside(lambda: as_json(exchange.whole()))
        except Exception as error:
            response = as_failure(Request(scope), error)
        await response(scope, receive, send)

    async def _stream(self, generations: list[Generation], send: Send) -> None:
        service, exchange, stream = self._service, self._exchange, _Stream(send)

        async def answer() -> None:
            try:
                await service.run(exchange, generations, stream.emit)
            except Failure as failure:
                await stream.emit([exchange.on_failure(failure)])
            await send({"type": "http.response.body", "body": b""})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await tasks.first_of(answer(), stream.keep_alive(exchange, service.settings.keep_alive))
