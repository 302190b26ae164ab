"""The routes."""

import asyncio
import codecs
from collections.abc import Awaitable, Callable

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from strata_jax.server import lookups
from strata_jax.server.chat import ChatCompletion
from strata_jax.server.completions import Completion
from strata_jax.server.errors import Failure
from strata_jax.server.exchange import Exchange, Json
from strata_jax.server.guard import Guard, allowed_origins
from strata_jax.server.messages import AnthropicMessage
from strata_jax.server.reply import STALL_S, Reply, as_failure, as_json
from strata_jax.server.responses import OpenAiResponse
from strata_jax.server.service import Service
from strata_jax.server.settings import Settings

_Handler = Callable[[Service, bytes], Awaitable[Response]]

_CLIENT_LEFT = 499


def _answering(kind: type[Exchange]) -> _Handler:
    async def handle(service: Service, body: bytes) -> Response:
        return Reply(service, await service.aside(kind, body, service.served))

    return handle


def _looking_up(lookup: Callable[[Service, bytes], Json]) -> _Handler:
    async def handle(service: Service, body: bytes) -> Response:
        if not body:  # so that health never waits behind a long prompt
            return as_json(lookup(service, body))
        return await service.aside(lambda: as_json(lookup(service, body)))

    return handle


async def _metrics(service: Service, body: bytes) -> Response:
    return Response(service.metrics.exposition(), media_type=prometheus_client.CONTENT_TYPE_LATEST)


ROUTES: dict[str, tuple[str, _Handler]] = {
    "/v1/chat/completions": ("POST", _answering(ChatCompletion)),
    "/v1/completions": ("POST", _answering(Completion)),
    "/v1/responses": ("POST", _answering(OpenAiResponse)),
    "/v1/messages": ("POST", _answering(AnthropicMessage)),
    "/v1/messages/count_tokens": ("POST", _looking_up(lookups.count_tokens)),
    "/v1/models": ("GET", _looking_up(lookups.models)),
    "/v1/models/{name:path}": ("GET", _looking_up(lookups.model)),
    "/tokenize": ("POST", _looking_up(lookups.tokenize)),
    "/detokenize": ("POST", _looking_up(lookups.detokenize)),
    "/tokenizer_info": ("GET", _looking_up(lookups.tokenizer_info)),
    "/props": ("GET", _looking_up(lookups.props)),
    "/health": ("GET", _looking_up(lookups.health)),
    "/metrics": ("GET", _metrics),
}


async def _body(request: Request, limit: int) -> bytes:
    too_large = f"the request is larger than the limit of {limit:,} bytes; raise --max_body"
    if int(request.headers.get("content-length", 0)) > limit:
        raise Failure(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(STALL_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise Failure(413, too_large)
    except (TimeoutError, ClientDisconnect):
        raise Failure(408, f"the request did not arrive whole within {STALL_S} seconds") from None
    return bytes(body).removeprefix(codecs.BOM_UTF8)  # PowerShell's files begin with one


class _Endpoint:
    def __init__(self, path: str, handler: _Handler) -> None:
        self._path, self._handler = path, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        service: Service | None = request.app.state.service
        if service is None:
            response = as_failure(request, Failure(503, "the model is loading"))
            return await response(scope, receive, send)
        status = _CLIENT_LEFT  # until the last of the reply is sent

        async def noting_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                scope["status"] = message["status"]
            elif not message.get("more_body"):
                status = scope["status"]
            await send(message)

        try:
            response = await self._handler(service, await _body(request, service.settings.max_body))
        except Exception as error:
            response = as_failure(request, error)
        await response(scope, receive, noting_status)
        service.metrics.requests.labels(self._path, status).inc()


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    failure = Failure(error.status_code, f"there is no {request.method} {request.scope['path']}")
    return as_failure(request, failure)


def application(settings: Settings) -> Starlette:
    """It answers 503 until `state.service` is set."""
    middleware = [Middleware(Guard, settings)]
    if origins := allowed_origins(settings):
        cors = Middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
        middleware.insert(0, cors)  # a browser's preflight has no key
    routes = [
        Route(path, _Endpoint(path, handler), methods=[method]) for path, (method, handler) in ROUTES.items()
    ]
    app = Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_such_route})
    app.state.service = None
    return app
