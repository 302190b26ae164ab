"""The routes."""

from collections.abc import Awaitable, Callable

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from strata_jax.server import lookups, tasks
from strata_jax.server.body import Bodies, json_text
from strata_jax.server.chat import ChatCompletion
from strata_jax.server.completions import Completion
from strata_jax.server.errors import Failure
from strata_jax.server.exchange import Exchange, Json
from strata_jax.server.guard import KEY, Guard, allowed_origins
from strata_jax.server.messages import AnthropicMessage
from strata_jax.server.reply import Reply, as_failure, as_json
from strata_jax.server.responses import OpenAiResponse
from strata_jax.server.service import Service
from strata_jax.server.settings import ServerSettings

_Handler = Callable[[Service, Request, bytearray], Awaitable[Response]]

_CLIENT_LEFT = 499


def _answering(kind: type[Exchange]) -> tuple[str, _Handler]:
    async def handle(service: Service, request: Request, body: bytearray) -> Response:
        key = request.scope["state"][KEY]
        return Reply(service, await service.helpers.run(lambda: kind(json_text(body), service.served, key)))

    return "POST", handle


def _looking_up(lookup: Callable[[Service, str], Json]) -> tuple[str, _Handler]:
    async def handle(service: Service, request: Request, body: bytearray) -> Response:
        return await service.helpers.run(lambda: as_json(lookup(service, json_text(body))))

    return "POST", handle


def _showing(facts: Callable[[Service], Json]) -> tuple[str, _Handler]:
    async def handle(service: Service, request: Request, body: bytearray) -> Response:
        return as_json(facts(service))

    return "GET", handle


async def _metrics(service: Service, request: Request, body: bytearray) -> Response:
    return Response(service.metrics.exposition(), media_type=prometheus_client.CONTENT_TYPE_LATEST)


# Each is served with /v1 and without, since clients differ on whether their address ends in it.
ROUTES: dict[str, tuple[str, _Handler]] = {
    "/v1/chat/completions": _answering(ChatCompletion),
    "/v1/completions": _answering(Completion),
    "/v1/responses": _answering(OpenAiResponse),
    "/v1/messages": _answering(AnthropicMessage),
    "/v1/messages/count_tokens": _looking_up(lookups.count_tokens),
    "/v1/models": _showing(lookups.models),
    "/v1/models/{name:path}": _showing(lookups.model),
    "/tokenize": _looking_up(lookups.tokenize),
    "/detokenize": _looking_up(lookups.detokenize),
    "/tokenizer_info": _showing(lookups.tokenizer_info),
    "/props": _showing(lookups.props),
    "/health": _showing(lookups.health),
    "/metrics": ("GET", _metrics),
}


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class _Endpoint:
    """From the end of a request's body, a disconnect cancels whatever is being done for it."""

    def __init__(self, path: str, handler: _Handler, bodies: Bodies) -> None:
        self._path, self._handler, self._bodies = path, handler, bodies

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

        async def respond(body: bytearray) -> None:
            try:
                response = await self._handler(service, request, body)
            except Exception as error:
                response = as_failure(request, error)
            await response(scope, receive, noting_status)

        try:
            async with self._bodies.of(request) as body:
                await tasks.first_of(respond(body), _until_gone(receive))
        except Failure as failure:
            await as_failure(request, failure)(scope, receive, noting_status)
        service.metrics.requests.labels(self._path, status).inc()


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    failure = Failure(error.status_code, f"there is no {request.method} {request.scope['path']}")
    return as_failure(request, failure)


def application(settings: ServerSettings) -> Starlette:
    """It answers 503 until `state.service` is set."""
    middleware = [Middleware(Guard, settings)]
    if origins := allowed_origins(settings):
        cors = Middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
        middleware.insert(0, cors)  # a browser's preflight has no key
    bodies = Bodies(settings.max_body)
    routes = [
        Route(prefix + path.removeprefix("/v1"), _Endpoint(path, handler, bodies), methods=[method])
        for path, (method, handler) in ROUTES.items()
        for prefix in ("/v1", "")
    ]
    app = Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_such_route})
    app.state.service = None
    return app
