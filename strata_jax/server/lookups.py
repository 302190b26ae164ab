"""The routes that run no model: its name, its settings and its tokenizer."""

import contextlib
from collections.abc import Callable
from typing import Any

from pydantic import AliasChoices, Field, StrictInt

from strata_jax.api.prompts import message_ids
from strata_jax.base.errors import PromptTooLong, StrataError
from strata_jax.base.stored import Items
from strata_jax.server import messages_request
from strata_jax.server.chat import ChatRequest
from strata_jax.server.exchange import Job, Json
from strata_jax.server.fields import RequestModel, named
from strata_jax.server.service import Service
from strata_jax.text.marks import Marks
from strata_jax.text.plain import check_size
from strata_jax.text.template import with_bos
from strata_jax.text.tokenizer import Tokenizer, encode_marked, token_bytes, token_name

MAX_TOKENS = 1 << 18  # or twice the context, if that is more


class _Tokenize(RequestModel):
    """In vLLM's words or llama.cpp's."""

    text: str | None = named("prompt", "content")
    messages: Any = None
    add_generation_prompt: bool = True
    add_bos: bool = Field(False, validation_alias=AliasChoices("add_special_tokens", "add_special"))
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False


class _Detokenize(RequestModel):
    tokens: Items[StrictInt]


def model(service: Service) -> Json:
    """With the fields of both OpenAI and Anthropic."""
    name, context = service.served.name, service.runtime.context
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


def models(service: Service) -> Json:
    name = service.served.name
    return {
        "object": "list",
        "data": [model(service)],
        "has_more": False,
        "first_id": name,
        "last_id": name,
    }


def health(service: Service) -> Json:
    service.check_health()
    return {"status": "ok"}


def props(service: Service) -> Json:
    """In llama.cpp's words, for editors that ask."""
    runtime, defaults = service.runtime, service.defaults
    params = {name: getattr(defaults, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    return {
        "default_generation_settings": {"n_ctx": runtime.context, "params": params},
        "total_slots": runtime.plan.slots,
        "model_alias": service.served.name,
        "modalities": {"vision": False, "audio": False},
        "chat_template": runtime.template.source or "",
        "chat_template_caps": {"supports_tool_calls": runtime.template.for_tools.dialect.syntax is not None},
    }


def tokenizer_info(service: Service) -> Json:
    tokenizer = service.served.tokenizer
    ids: dict[str, Any] = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id, "pad_token": None}
    spelt = {name: None if token is None else tokenizer.decode([token]) for name, token in ids.items()}
    return spelt | {"chat_template": service.runtime.template.source}


def _limited(service: Service, encode: Callable[[int], list[int]]) -> list[int]:
    """`encode` is given the limit. That is past the context, since then an agent most needs to know the count."""
    limit = max(MAX_TOKENS, 2 * service.runtime.context)
    with contextlib.suppress(PromptTooLong):
        if len(ids := encode(limit)) <= limit:
            return ids
    raise PromptTooLong(f"the text has more than the limit of {limit:,} tokens")


def _message_ids(service: Service, job: Job, *, reply: bool = True) -> list[int]:
    runtime, options = service.runtime, service.options(job)
    return _limited(
        service, lambda limit: message_ids(runtime, job.prompts[0], options, reply=reply, limit=limit)
    )


def _text_ids(service: Service, text: str, *, parse_special: bool) -> list[int]:
    check_size(len(text))
    tokenizer, marker = service.served.tokenizer, ""
    if not parse_special:
        marks = Marks(tokenizer, text)
        text, marker = marks.value(text), marks.marker
    return _limited(service, lambda limit: encode_marked(tokenizer, text, marker, limit))


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    """As llama.cpp gives it: the bytes, if they are no whole characters."""
    try:
        return token_bytes(tokenizer, token).decode()
    except UnicodeDecodeError:
        return list(token_bytes(tokenizer, token))


def tokenize(service: Service, body: str) -> Json:
    request, tokenizer = _Tokenize.model_validate_json(body), service.served.tokenizer
    if (request.text is None) == (request.messages is None):
        raise StrataError("give one of prompt, content and messages")
    if request.text is None:
        chat = ChatRequest.model_validate_json(body).model_copy(update={"add_generation_prompt": True})
        ids = _message_ids(service, chat.chat_job(service.served), reply=request.add_generation_prompt)
    else:
        ids = _text_ids(service, request.text, parse_special=request.parse_special)
    if request.add_bos:
        ids = with_bos(tokenizer, ids)
    reply: Json = {"tokens": ids, "count": len(ids), "max_model_len": service.runtime.context}
    if request.with_pieces:
        reply["tokens"] = [{"id": token, "piece": _piece(tokenizer, token)} for token in ids]
    if request.return_token_strs:
        reply["token_strs"] = [token_name(tokenizer, token) for token in ids]
    return reply


def detokenize(service: Service, body: str) -> Json:
    tokens = _Detokenize.model_validate_json(body).tokens
    text = service.served.tokenizer.decode(_limited(service, lambda _: tokens))
    return {"prompt": text, "content": text}


def count_tokens(service: Service, body: str) -> Json:
    return {"input_tokens": len(_message_ids(service, messages_request.job_of(body, service.served)))}
