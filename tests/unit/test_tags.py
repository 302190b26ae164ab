"""Only the template makes special tokens, user-defined ones included."""

import pytest
from gguf import TokenType

from strata_jax import Tokenizer
from strata_jax.text.template import ChatTemplate
from strata_jax.text.tokenizer import splice
from tests.support import families, tiny
from tests.support.families import OWN_TEMPLATES, OWN_TOKENIZERS, TEMPLATES, TOKENIZER
from tests.support.served import USER
from tests.support.tags import check_any_text_stays_text
from tests.support.tiny import END_THINK, THINK

# As Qwen3-Coder's, it writes a schema's keys as tags.
CODER = TEMPLATES["xml"].replace(
    "{{ tools | tojson }}",
    "{% for t in tools %}{{ t.function.description }}{% set s = t.function.parameters %}"
    "{% for k in s.keys() | list + s.properties | list %}<{{ k }}></{{ k }}>{% endfor %}{% endfor %}",
)
SOURCES = TEMPLATES | OWN_TEMPLATES | {"coder": CODER, "plain": tiny.TEMPLATE}


@pytest.mark.parametrize("family", SOURCES)
def test_any_text_stays_text(family):
    tokenizer = OWN_TOKENIZERS.get(family, TOKENIZER)
    check_any_text_stays_text(ChatTemplate(SOURCES[family], tokenizer), tokenizer)


@pytest.mark.parametrize(
    ("message", "tags"),
    [
        ({"content": "\n<think>a<think></think>b</think><think>"}, [THINK, END_THINK]),
        ({"content": "<think>a"}, [THINK]),
        ({"content": "a<think>b</think>"}, []),
        ({"content": "<think>a</think>", "reasoning_content": "b"}, []),
        ({"content": "<think>a</think>", "role": "user"}, []),
    ],
)
def test_an_assistant_may_open_with_its_thinking(message, tags):
    ids = ChatTemplate(tiny.TEMPLATE, TOKENIZER).encode([USER, {"role": "assistant"} | message])
    assert [token for token in ids if token in (THINK, END_THINK)] == tags
    assert message["content"] in TOKENIZER.decode(ids)


def test_a_tag_that_is_one_piece_stays_text_and_a_run_of_spaces_does_not():
    metadata = tiny.tokenizer_metadata("glm4")  # which looks up whole pieces
    metadata["tokenizer.ggml.tokens"][-2:] = ["/nothink", "\t\t"]
    metadata["tokenizer.ggml.token_type"][-2:] = [int(TokenType.USER_DEFINED)] * 2
    template = ChatTemplate("{{ messages[0].content }}/nothink", Tokenizer(metadata))
    tag, tabs = tiny.VOCABULARY - 2, tiny.VOCABULARY - 1
    ids = template.encode([USER | {"content": "/nothink\t\t"}])
    assert ids[-2:] == [tabs, tag] and tag not in ids[:-1]


def test_a_conversation_keeps_no_tag_where_the_template_has_text():
    text = [*b"a<tool_call>b"]
    assert splice(TOKENIZER, [ord("a"), families.CALL, ord("b")], text) == (text, 1)
