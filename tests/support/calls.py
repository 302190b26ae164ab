"""Awkward tool calls, and ways to put a family's text through its reader and its grammar."""

import functools

from strata_jax.api.answer import Transcript
from strata_jax.scheduling.batch import Texts
from strata_jax.text.calls.syntax import CallReader
from strata_jax.text.dialect import syntax_of
from strata_jax.text.grammar import GrammarCompiler, ResponseFormat
from strata_jax.text.messages import definitions, toolbox_of
from tests.support import families
from tests.support.families import TOKENIZER, WEATHER, function

SYNTAXES = {family: syntax_of(source) for family, source in families.TEMPLATES.items()}
SYNTAXES |= {family: syntax_of(families.OWN_TEMPLATES[family]) for family in ("gemma", "glm")}
EDIT = function(
    "edit",
    text={"type": "string"},
    count={"type": "integer"},
    maybe={"anyOf": [{"type": "string"}, {"type": "null"}]},
    items={"type": "array"},
)
TAGS = "a</parameter>b\n</parameter>\nc\n</function>\n</tool_call>\n</parameter>\n</function>\n"
TAGS += 'd</parameter>\n<tool_call>"}]\\\n</parameter>'
CALLS = [
    {"name": "edit", "arguments": {"text": TAGS, "count": 12, "maybe": None, "items": [{"a": "}"}, 1.5]}},
    {"name": "edit", "arguments": {"text": "12", "maybe": "12"}},
    {"name": "edit", "arguments": {"text": "\n 雪 \n"}},
    {"name": "edit", "arguments": {"text": ""}},
    {"name": "weather", "arguments": {}},
]


def toolbox(*tools, choice="auto", parallel=True):
    return toolbox_of(definitions(tools or [WEATHER, EDIT]), choice, parallel=parallel)


def read(syntax, pieces, box=None):
    transcript = Transcript(CallReader(syntax, (box or toolbox()).tools), b"")
    for piece in pieces:
        transcript.add(Texts(piece, "", piece))
    transcript.add(Texts("", "", ""), is_last=True)
    calls = [{"name": call.name, "arguments": call.arguments} for call in transcript.calls()]
    return transcript.joined("answer"), calls, transcript.joined("arguments")


def read_under_every_cut(syntax, text, box=None):
    """Reads the text whole, a character at a time, and in two pieces at up to 40 places."""
    whole, cuts = read(syntax, [text], box), range(0, len(text), 1 + len(text) // 40)
    assert read(syntax, text, box) == whole
    assert all(read(syntax, [text[:cut], text[cut:]], box) == whole for cut in cuts)
    return whole[:2]


@functools.cache
def _grammars(family):
    return GrammarCompiler(TOKENIZER, SYNTAXES[family])


def matcher(family, box, notes=None):
    _grammars(family).warnings.clear()
    fresh = _grammars(family).matcher(ResponseFormat(), box)
    if notes is not None:
        notes += _grammars(family).warnings
    return fresh


def allows(family, box, text):
    fresh, ids = matcher(family, box), TOKENIZER.encode(text)
    return fresh.try_consume_tokens(ids) == len(ids) and fresh.is_accepting()
