"""What gpt-oss, Gemma 4 and GLM write in a turn, and a way to say it token by token with no engine."""

import functools
import types

import numpy as np

from strata_jax.api.answer import Detokenizer, Transcript, rules_of
from strata_jax.api.options import Options
from strata_jax.api.prompts import TextSide, message_ids
from strata_jax.base.notices import Notices
from strata_jax.text.constraints import Constraints
from strata_jax.text.template import ChatTemplate
from tests.support import tiny
from tests.support.families import OWN_TEMPLATES, OWN_TOKENIZERS
from tests.support.served import USER

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CITY = '{"city": "12"}'
CALLS = [("weather", {"city": "12"})]

# What each family writes: thinking, the start of an answer, its end, and a call with the end of the turn.
Words = types.SimpleNamespace
WORDS = {
    "harmony": Words(
        thought=THOUGHT,
        start=FINAL,
        end="<|return|>",
        call=f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{CITY}<|call|>",
    ),
    "gemma": Words(
        thought="<|channel>thought\nHm.\n<channel|>",
        start="",
        end="<turn|>",
        call='<|tool_call>call:weather{city:<|"|>12<|"|>}<tool_call|><|tool_response>',
    ),
    "glm": Words(
        thought="Hm.</think>",
        start="",
        end="<|user|>",
        call="<tool_call>weather<arg_key>city</arg_key><arg_value>12</arg_value></tool_call><|observation|>",
    ),
}


@functools.cache
def _constraints(family, syntax):
    return Constraints(OWN_TOKENIZERS[family], syntax)


@functools.cache
def text_side(family, source=None):
    tokenizer = OWN_TOKENIZERS[family]
    template = ChatTemplate(source or OWN_TEMPLATES[family], tokenizer)
    return TextSide(
        tokenizer=tokenizer,
        template=template,
        constraints=_constraints(family, template.dialect.syntax),
        notes=Notices(strict=False),
        vocabulary=tiny.VOCABULARY,
        context=1 << 16,
    )


class Turn:
    """One answer, with no engine."""

    def __init__(self, runtime, prompt=None, **keys):
        options = Options(**{"thinking": True, "max_tokens": 5000} | keys)
        self.tokenizer = runtime.tokenizer
        self.tokens = self.tokenizer.encode(prompt) if prompt else message_ids(runtime, [USER], options)
        rules = rules_of(runtime, self.tokens, options)
        self.guide, self.transcript = rules.guide, Transcript(rules.reader, b"")
        self.growing = Detokenizer(rules, options, 5000, hides_thinking=True)

    def wait(self):
        if mask := self.guide.look_ahead(np.array(self.tokens), 1):
            mask.exception()

    def allowed(self):
        mask = np.full((1, tiny.VOCABULARY // 32), 0xFFFFFFFF, np.uint32)
        if self.guide:
            self.wait()
            self.guide.restrict(np.array(self.tokens), mask)
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()

    def take(self, token):
        self.tokens.append(token)
        if texts := self.growing.take(token):
            self.transcript.add(texts)

    def say(self, *pieces):
        """Text or token ids. Returns whether the guide allowed them all."""
        for piece in pieces:
            for token in self.tokenizer.encode(piece) if isinstance(piece, str) else piece:
                if token not in self.allowed():
                    return False
                self.take(token)
        return True

    def parts(self):
        self.transcript.add(self.growing.close(), is_last=True)
        calls = [(call.name, call.arguments) for call in self.transcript.calls()]
        return self.transcript.joined("thinking"), self.transcript.joined("answer"), calls
