"""Each kind of tokenizer against llama.cpp's results, which `record_tokens.py` stores; and their end tokens."""

import json

import hypothesis
import hypothesis.strategies as st
import pytest

from strata_jax import StrataError, Tokenizer
from strata_jax.text.stream import TextStream
from strata_jax.text.template import ChatTemplate
from strata_jax.text.vocabulary import PATTERNS
from tests.support import tiny, vocabularies
from tests.support.common import DATA
from tests.support.families import OWN_TOKENIZERS, OWN_VOCABULARIES

IDS = json.loads((DATA / "token_ids.json").read_text())
PIECES = json.loads((DATA / "piece_lengths.json").read_text())
GEMMA = OWN_TOKENIZERS["gemma"]
USER = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize("pre", PATTERNS)
def test_ids_match_llama_cpp(pre):
    tokenizer = Tokenizer(vocabularies.with_an_unmerged_word(pre))
    assert [tokenizer.encode(text) for text in tiny.TEXTS] == IDS[pre]


@pytest.mark.parametrize("pre", PIECES)
def test_text_is_cut_as_in_llama_cpp(pre):
    tokenizer = Tokenizer(vocabularies.revealing(pre, vocabularies.TEXTS))
    for text, lengths in zip(vocabularies.TEXTS, PIECES[pre], strict=True):
        assert [len(tokenizer.decode([token])) for token in tokenizer.encode(text)] == lengths, text


def test_ids_of_gemmas_kind_match_llama_cpp():
    assert [GEMMA.encode(text) for text in vocabularies.GEMMA_TEXTS] == IDS["gemma4"]


@hypothesis.given(st.text(" \n\r\0thea12雪雨🦊é<0x>"))
def test_text_survives_gemmas_kind_and_its_stream(text):
    ids, stream = GEMMA.encode(text), TextStream(GEMMA)
    assert GEMMA.decode(ids) == "".join(map(stream.push, ids)) == text


def test_gemmas_kind_needs_every_byte():
    metadata = vocabularies.gemma()
    tokens = metadata["tokenizer.ggml.tokens"]
    tokens[tokens.index("<0x7F>")] = "other"
    with pytest.raises(StrataError, match="lacks the byte token <0x7F>"):
        Tokenizer(metadata)


@pytest.mark.parametrize("source", ["{{ bos_token }}a", "a"])
def test_gemma_gets_one_bos_whatever_its_file_says(source):
    assert GEMMA.decode(ChatTemplate(source, GEMMA).encode(USER)) == "<bos>a"


def test_glm_gets_no_bos_unless_its_file_asks():
    silent = {"tokenizer.ggml.add_bos_token": None}
    adds = [Tokenizer(tiny.tokenizer_metadata(pre) | silent).adds_bos for pre in ("llama-bpe", "glm4")]
    assert adds == [True, False]


def endings(metadata):
    tokenizer = Tokenizer(metadata)
    return {tokenizer.decode([token]) for token in tokenizer.stop_ids} - {"<|im_end|>", "<|endoftext|>"}


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        ("harmony", {"<|return|>", "<|call|>"}),
        ("gemma", {"<eos>", "<turn|>", "<|tool_response>"}),
        ("glm", {"<|user|>", "<|observation|>"}),
        ("deepseek", {"<\uff5cend▁of▁sentence\uff5c>"}),
    ],
)
def test_end_tokens(family, wanted):
    assert endings(OWN_VOCABULARIES[family]) == wanted


def test_a_spelling_ends_only_its_own_familys_answers():
    assert not endings(OWN_VOCABULARIES["glm"] | {"tokenizer.ggml.pre": "qwen2"})
    tokens = [
        text.replace("<|call|>", "<|other|>") for text in OWN_VOCABULARIES["harmony"]["tokenizer.ggml.tokens"]
    ]
    assert endings(OWN_VOCABULARIES["harmony"] | {"tokenizer.ggml.tokens": tokens}) == {"<|end|>"}


def test_harmonys_end_of_a_message_ends_no_answer_even_if_a_key_names_it():
    (end,) = OWN_TOKENIZERS["harmony"].encode("<|end|>")
    tokenizer = Tokenizer(OWN_VOCABULARIES["harmony"] | {"tokenizer.ggml.eot_token_id": end})
    assert end in tokenizer.vocabulary.message_end_ids - tokenizer.stop_ids
