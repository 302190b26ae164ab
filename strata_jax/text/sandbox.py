"""Rendering a chat template, in a worker process.

A template comes from a model file, so it is untrusted code. Jinja's sandbox keeps it from Python's internals,
and the worker's limits bound its time and memory.
"""

import datetime
import functools
import json
import os
import signal
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from strata_jax.text.worker import NICENESS

_MAX_OUTPUT = 1 << 25  # characters
_LONGEST_CAUSE = 1000
_SLOW_S = 0.5  # of CPU time, after which a render gives way to the engine

RenderRequest = tuple[
    str, dict[str, Any], datetime.datetime
]  # a template's source, its variables and its clock


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training; here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    """Compile a template with the settings and functions that transformers gives it."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_Generation, jinja2.ext.loopcontrols],
        optimized=False,  # which would cost more than it saves
    )
    environment.filters["tojson"] = _to_json
    del environment.filters["random"], environment.globals["lipsum"]  # a prompt must follow from its request
    return environment.from_string(source, globals={"raise_exception": _raise})


def render(source: str, variables: dict[str, Any], now: datetime.datetime) -> tuple[str, str]:
    """Return the text, and the cause if the template has failed."""
    try:
        text = _compiled(source).render({"strftime_now": now.strftime} | variables)
    except MemoryError:
        raise  # which ends the worker
    except Exception as error:  # a template is a program, and can raise anything
        return "", " ".join(str(error)[:_LONGEST_CAUSE].split()) or type(error).__name__
    if len(text) > _MAX_OUTPUT:
        return "", f"it writes more than the limit of {_MAX_OUTPUT:,} characters"
    return text, ""


def prepare() -> Callable[[RenderRequest], tuple[str, str]]:
    """Return the function with which a worker answers."""

    def answer(request: RenderRequest) -> tuple[str, str]:
        signal.setitimer(signal.ITIMER_VIRTUAL, _SLOW_S)
        return render(*request)

    signal.signal(signal.SIGVTALRM, lambda *_: os.nice(NICENESS))
    return answer
