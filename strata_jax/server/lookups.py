"""The routes that run no model: its name, its settings and its tokenizer."""

from typing import Any

from pydantic import AliasChoices, Field, StrictInt

from strata_jax.api.prompts import message_ids
from strata_jax.server import messages_request
from strata_jax.server.exchange import Json
from strata_jax.server.fields import Fields
from strata_jax.server.service import Service
from strata_jax.text.plain import check_size
from strata_jax.text.template import with_bos


class _Tokenize(Fields):
    """In vLLM's words or llama.cpp's."""

    text: str = Field(validation_alias=AliasChoices("prompt", "content"))
    add_bos: bool = Field(False, validation_alias=AliasChoices("add_special_tokens", "add_special"))


class _Detokenize(Fields):
    tokens: list[StrictInt]


def model(service: Service, body: bytes) -> Json:
    """With the fields of both OpenAI and Anthropic."""
    name, context = service.served.name, service.runtime.context
    for_openai = {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "strata-jax",
        "max_model_len": context,
    }
    return for_openai | {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}


def models(service: Service, body: bytes) -> Json:
    name = service.served.name
    return {
        "object": "list",
        "data": [model(service, body)],
        "has_more": False,
        "first_id": name,
        "last_id": name,
    }


def health(service: Service, body: bytes) -> Json:
    service.check_health()
    return {"status": "ok"}


def props(service: Service, body: bytes) -> Json:
    """In llama.cpp's words, for editors that ask."""
    runtime, defaults = service.runtime, service.defaults
    params = {name: getattr(defaults, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    return {
        "default_generation_settings": {"n_ctx": runtime.context, "params": params},
        "total_slots": runtime.plan.slots,
        "model_alias": service.served.name,
        "modalities": {"vision": False, "audio": False},
        "chat_template": runtime.template.source or "",
        "chat_template_caps": {"supports_tool_calls": runtime.template.dialect.syntax is not None},
    }


def tokenizer_info(service: Service, body: bytes) -> Json:
    tokenizer = service.served.tokenizer
    ids: dict[str, Any] = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id, "pad_token": None}
    spelt = {name: None if token is None else tokenizer.decode([token]) for name, token in ids.items()}
    return spelt | {"chat_template": service.runtime.template.source}


def tokenize(service: Service, body: bytes) -> Json:
    request, tokenizer = _Tokenize.model_validate_json(body), service.served.tokenizer
    check_size(len(request.text))
    ids = tokenizer.encode(request.text)
    if request.add_bos:
        ids = with_bos(tokenizer, ids)
    return {"tokens": ids, "count": len(ids), "max_model_len": service.runtime.context}


def detokenize(service: Service, body: bytes) -> Json:
    text = service.served.tokenizer.decode(_Detokenize.model_validate_json(body).tokens)
    return {"prompt": text, "content": text}


def count_tokens(service: Service, body: bytes) -> Json:
    """It counts past the context too, since that is when an agent most needs to know."""
    job = messages_request.job_of(body, service.served)
    ids = message_ids(service.runtime, job.prompts[0], service.options(job), limited=False)
    return {"input_tokens": len(ids) + len(service.prefill(job))}
