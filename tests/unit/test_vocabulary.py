"""A tokenizer whose keys contradict each other is refused at load, with the file's name."""

import contextlib

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from strata_jax import StrataError, Tokenizer
from strata_jax.text.template import ChatTemplate
from tests.support import tiny

GOOD = tiny.tokenizer_metadata()
TOKENS, KINDS = GOOD["tokenizer.ggml.tokens"], GOOD["tokenizer.ggml.token_type"]


def keyed(**keys):
    return {
        f"tokenizer.{'' if key == 'chat_template' else 'ggml.'}{key}": value for key, value in keys.items()
    }


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (keyed(token_type=list(map(str, KINDS))), "token_type must be a list of integers"),
        (keyed(token_type=[kind + 0.5 for kind in KINDS]), "token_type must be a list of integers"),
        (keyed(token_type=3), "token_type must be a list"),
        (keyed(token_type=KINDS[:260]), "token_type has 260 entries for 320 tokens"),
        (keyed(token_type=[kind * 9 for kind in KINDS]), "token_type has the unknown type 9"),
        (keyed(merges=[1, 2]), "merges must be a list of strings"),
        (keyed(merges="h e"), "merges must be a list"),
        (keyed(merges=None), "merges is missing"),
        (keyed(merges=["he"]), "merges has 'he'"),
        (keyed(merges=["h e r"]), "merges has 'h e r'"),
        (keyed(merges=["x y"]), "merges has 'x y'"),
        (keyed(tokens=list(range(320))), "tokens must be a list of strings"),
        (keyed(tokens=None), "no tokenizer.ggml.tokens"),
        (keyed(tokens=[*TOKENS[:-1], "he"]), "tokens has 'he' more than once"),
        (keyed(tokens=[*TOKENS[: tiny.TURN], "x" * 3_000_000]), "special tokens of more than"),
        (keyed(eos_token_id=320), "eos_token_id must be a token id from 0 to 319"),
        (keyed(eos_token_id="2"), "eos_token_id must be"),
        (keyed(eot_token_id=2.0), "eot_token_id must be"),
        (keyed(bos_token_id=True), "bos_token_id must be"),
        (keyed(bos_token_id=999, chat_template="{{ bos_token }}"), "bos_token_id must be"),
        (keyed(bos_token_id=None, add_bos_token=True), "there is no bos_token_id"),
        (keyed(add_bos_token="false"), "add_bos_token must be true or false"),
        (keyed(pre=["qwen2"]), "pre-tokenizer"),
        (keyed(model=2), "tokenizer kind 2"),
        (keyed(chat_template=7), "chat_template must be a string"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_contradiction_is_refused(keys, cause):
    with pytest.raises(StrataError, match=rf"odd\.gguf .*{cause}"):
        Tokenizer(GOOD | keys, name="odd.gguf")


@pytest.mark.parametrize(
    "keys",
    [
        keyed(token_type=[*KINDS, 1]),
        keyed(token_type=np.array([0, *KINDS[1:]]), add_bos_token=0, eos_token_id=np.uint32(tiny.IM_END)),
        keyed(tokens=[*TOKENS[:-2], "[PAD]", "[PAD]"]),
        keyed(tokens=[*TOKENS[:-4], "", "", "\ufffd", "\ufffd"], token_type=[*KINDS[:-4], 1, 3, 1, 1]),
        keyed(bos_token_id=999, eot_token_id=2**32 - 1, eom_token_id=-1, padding_token_id=999),
        keyed(merges=[*tiny.MERGES, "h e"]),  # in "her", it must still come before "e r"
    ],
)
def test_harmless_oddities_change_nothing(keys):
    odd, good = Tokenizer(GOOD | keys), Tokenizer(GOOD)
    for text in [*tiny.TEXTS, "her"]:
        assert odd.encode(text) == good.encode(text)
    assert (odd.stop_ids, odd.adds_bos) == (good.stop_ids, good.adds_bos)


SCALARS = [
    st.booleans(),
    st.integers(-2, 9),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.text("he Ġ<|{"),
]


@hypothesis.settings(max_examples=100)
@hypothesis.given(
    st.sampled_from(sorted(GOOD)),
    st.one_of(*SCALARS, *map(st.lists, SCALARS)),
    st.none() | st.integers(0, 319),
)
def test_any_value_gives_a_tokenizer_or_one_line(key, value, at):
    if at is not None and isinstance(GOOD[key], list):
        value = [*GOOD[key][:at], value, *GOOD[key][at + 1 :]]
    try:
        tokenizer = Tokenizer(metadata := GOOD | {key: value})
    except StrataError:
        return
    assert tokenizer.decode(tokenizer.encode(" the")) == " the"  # what loads does not fail later
    with contextlib.suppress(StrataError):
        ChatTemplate(metadata["tokenizer.chat_template"], tokenizer).encode(
            [{"role": "user", "content": "hi"}]
        )
