"""The routes, and the replies of those that generate nothing."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import prometheus_client
from pydantic import AliasChoices, Field, StrictInt
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from strata_jax.api.prompts import message_ids
from strata_jax.base.errors import PromptTooLong, StrataError
from strata_jax.base.stored import Items
from strata_jax.server import queueing
from strata_jax.server.anthropic import AnthropicMessage, job_of
from strata_jax.server.completions import ChatCompletion, ChatRequest, Completion
from strata_jax.server.exchange import Exchange, Failure, Job, Json, Served
from strata_jax.server.fields import RequestModel, named
from strata_jax.server.guard import KEY, Guard, allowed_origins
from strata_jax.server.reply import Bodies, answered, error_response, json_response, json_text
from strata_jax.server.responses import OpenAiResponse
from strata_jax.server.service import Service
from strata_jax.server.settings import ServerSettings
from strata_jax.text.json_values import check_size
from strata_jax.text.template import Marks, with_bos
from strata_jax.text.tokenizer import Tokenizer

_MAX_TOKENS = 1 << 18  # or twice the context, if that is more
_CLIENT_LEFT = 499

# It takes a request's API key and body, and returns the response unless it has streamed that.
_Handler = Callable[[Service, str, bytearray, Send], Awaitable[Response | None]]


class _Tokenize(RequestModel):
    """A request to /tokenize, in vLLM's words or llama.cpp's."""

    text: str | None = named("prompt", "content")
    messages: Any = None
    add_generation_prompt: bool = True
    add_bos: bool = Field(False, validation_alias=AliasChoices("add_special_tokens", "add_special"))
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False


class _Detokenize(RequestModel):
    tokens: Items[StrictInt]


def _model(service: Service) -> Json:
    """The served model, with the fields of both OpenAI and Anthropic."""
    name, context = service.served.name, service.text.context
    for_openai = {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "strata-jax",
        "max_model_len": context,
    }
    for_anthropic = {
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }
    return for_openai | for_anthropic | dict.fromkeys(["capabilities", "deprecated_at", "retires_at", "line"])


def _models(service: Service) -> Json:
    name = service.served.name
    return {
        "object": "list",
        "data": [_model(service)],
        "has_more": False,
        "first_id": name,
        "last_id": name,
    }


def _health(service: Service) -> Json:
    service.check_health()
    return {"status": "ok"}


def _props(service: Service) -> Json:
    """The server's properties in llama.cpp's words, for editors that ask."""
    text, defaults = service.text, service.defaults
    params = {name: getattr(defaults, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    return {
        "default_generation_settings": {"n_ctx": text.context, "params": params},
        "total_slots": service.runtime.plan.slots,
        "model_alias": service.served.name,
        "modalities": {"vision": False, "audio": False},
        "chat_template": text.template.source or "",
        "chat_template_caps": {"supports_tool_calls": text.template.for_tools.dialect.syntax is not None},
    }


def _tokenizer_info(service: Service) -> Json:
    tokenizer = service.text.tokenizer
    ids: dict[str, Any] = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id, "pad_token": None}
    spelt = {name: None if token is None else tokenizer.decode([token]) for name, token in ids.items()}
    return spelt | {"chat_template": service.text.template.source}


def _limited(service: Service, encode: Callable[[int], list[int]]) -> list[int]:
    """Call `encode` with a limit on tokens. It lies past the context, where an agent most needs the count."""
    limit = max(_MAX_TOKENS, 2 * service.text.context)
    with contextlib.suppress(PromptTooLong):
        if len(ids := encode(limit)) <= limit:
            return ids
    raise PromptTooLong(f"the text has more than the limit of {limit:,} tokens")


def _message_ids(service: Service, job: Job, *, reply: bool = True) -> list[int]:
    text, options = service.text, service.options(job)
    return _limited(
        service, lambda limit: message_ids(text, job.prompts[0], options, reply=reply, limit=limit)
    )


def _text_ids(service: Service, text: str, *, parse_special: bool) -> list[int]:
    check_size(len(text))
    tokenizer, marker = service.text.tokenizer, ""
    if not parse_special:
        marks = Marks(tokenizer, text)
        text, marker = marks.value(text), marks.marker
    return _limited(service, lambda limit: tokenizer.codec.encode(text, marker, limit))


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    """A token's text as llama.cpp gives it: its bytes, if they are no whole characters."""
    try:
        return tokenizer.codec.token_bytes(token).decode()
    except UnicodeDecodeError:
        return list(tokenizer.codec.token_bytes(token))


def _tokenize(service: Service, body: str) -> Json:
    request, tokenizer = _Tokenize.model_validate_json(body), service.text.tokenizer
    if (request.text is None) == (request.messages is None):
        raise StrataError("give one of prompt, content and messages")
    if request.text is None:
        chat = ChatRequest.model_validate_json(body).model_copy(update={"add_generation_prompt": True})
        ids = _message_ids(service, chat.chat_job(service.served), reply=request.add_generation_prompt)
    else:
        ids = _text_ids(service, request.text, parse_special=request.parse_special)
    if request.add_bos:
        ids = with_bos(tokenizer, ids)
    reply: Json = {"tokens": ids, "count": len(ids), "max_model_len": service.text.context}
    if request.with_pieces:
        reply["tokens"] = [{"id": token, "piece": _piece(tokenizer, token)} for token in ids]
    if request.return_token_strs:
        reply["token_strs"] = [tokenizer.vocabulary.tokens[token] for token in ids]
    return reply


def _detokenize(service: Service, body: str) -> Json:
    tokens = _Detokenize.model_validate_json(body).tokens
    text = service.text.tokenizer.decode(_limited(service, lambda _: tokens))
    return {"prompt": text, "content": text}


def _count_tokens(service: Service, body: str) -> Json:
    return {"input_tokens": len(_message_ids(service, job_of(body, service.served)))}


def _answering(kind: Callable[[str, Served], Exchange]) -> tuple[str, _Handler]:
    async def handle(service: Service, key: str, body: bytearray, send: Send) -> Response | None:
        exchange = await service.threads.run(lambda: kind(json_text(body), service.served))
        return await answered(service, exchange, key, send)

    return "POST", handle


def _looking_up(lookup: Callable[[Service, str], Json]) -> tuple[str, _Handler]:
    async def handle(service: Service, key: str, body: bytearray, send: Send) -> Response:
        return await service.threads.run(lambda: json_response(lookup(service, json_text(body))))

    return "POST", handle


def _showing(facts: Callable[[Service], Json]) -> tuple[str, _Handler]:
    async def handle(service: Service, key: str, body: bytearray, send: Send) -> Response:
        return json_response(facts(service))

    return "GET", handle


async def _metrics(service: Service, key: str, body: bytearray, send: Send) -> Response:
    return Response(service.metrics.exposition(), media_type=prometheus_client.CONTENT_TYPE_LATEST)


# Each is served with /v1 and without, since clients differ on whether their address ends in it.
ROUTES: dict[str, tuple[str, _Handler]] = {
    "/v1/chat/completions": _answering(ChatCompletion),
    "/v1/completions": _answering(Completion),
    "/v1/responses": _answering(OpenAiResponse),
    "/v1/messages": _answering(AnthropicMessage),
    "/v1/messages/count_tokens": _looking_up(_count_tokens),
    "/v1/models": _showing(_models),
    "/v1/models/{name:path}": _showing(_model),
    "/tokenize": _looking_up(_tokenize),
    "/detokenize": _looking_up(_detokenize),
    "/tokenizer_info": _showing(_tokenizer_info),
    "/props": _showing(_props),
    "/health": _showing(_health),
    "/metrics": ("GET", _metrics),
}


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class _Endpoint:
    """Serves and counts one route's requests. Once a body has come, a disconnect cancels the work on it."""

    def __init__(self, path: str, handler: _Handler, bodies: Bodies) -> None:
        self._path, self._handler, self._bodies = path, handler, bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        service: Service | None = request.app.state.service
        if service is None:
            response = error_response(request, Failure(503, "the model is loading"))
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
                response = await self._handler(service, scope["state"].get(KEY, ""), body, noting_status)
            except Exception as error:
                response = error_response(request, error)
            if response:
                await response(scope, receive, noting_status)

        try:
            async with self._bodies.of(request) as body:
                await queueing.first_of(respond(body), _until_gone(receive))
        except Failure as failure:
            await error_response(request, failure)(scope, receive, noting_status)
        service.metrics.requests.labels(self._path, status).inc()


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    failure = Failure(error.status_code, f"there is no {request.method} {request.scope['path']}")
    return error_response(request, failure)


def application(settings: ServerSettings) -> Starlette:
    """The ASGI application. It answers 503 until `state.service` is set."""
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
