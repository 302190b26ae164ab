"""Prompts and options that are too large, or odd, get one line through every entry."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

import strata_jax
from strata_jax import StrataError, Tokenizer, convert, generate
from strata_jax.text.vocabulary import PATTERNS
from tests.support import tiny
from tests.support.common import SMALL, allocates_under


@pytest.fixture(scope="module")
def engine(model):
    with strata_jax.load(model("llama"), **SMALL) as engine:
        yield engine


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), "x")


def doubled(leaf):
    """Fifty small lists that have 2^50 leaves."""
    return functools.reduce(lambda half, _: [half, half], range(50), leaf)


def cyclic():
    message = {"role": "user"}
    message["content"] = [message, message]
    return [message]


ENTRIES = {
    "generate": lambda engine, text: engine.generate(text),
    "raw": lambda engine, text: engine.generate(text, raw=True),
    "messages": lambda engine, text: engine.generate(user(text)),
    "stream": lambda engine, text: engine.stream(text),
    "batch": lambda engine, text: engine.generate_batch(["hi", text]),
    "chat": lambda engine, text: engine.chat().send(text),
    "system": lambda engine, text: engine.chat(text).send("hi"),
    "render": lambda engine, text: engine.render(text),
    "logits": lambda engine, text: engine.logits(text),
    "logprobs": lambda engine, text: engine.logprobs(text),
    "hidden_states": lambda engine, text: engine.hidden_states(text),
    "routing": lambda engine, text: engine.routing(text),
    "profile": lambda engine, text: engine.profile([text]),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("size", "message"),
    [(20_000_000, "limit of 16,777,216 characters"), (2_000_000, "more than 128 tokens, but context is 128")],
)
def test_a_huge_prompt_is_refused_before_it_is_all_encoded(engine, entry, size, message):
    text = "word " * (size // 5)

    def enter():
        with pytest.raises(StrataError, match=message):
            ENTRIES[entry](engine, text)

    assert allocates_under(5 * size, enter)  # its ids would take eight times its size


def test_a_huge_prompt_file(model, tmp_path):
    (tmp_path / "long.txt").write_text("雪" * 2_000_000, encoding="utf-8")
    flags = ["--model", str(model("llama")), "--context", "128", "--prompt_file", str(tmp_path / "long.txt")]
    with pytest.raises(StrataError, match="more than 128 tokens"):
        generate._main(generate._parser().parse_args(flags))


def test_long_text_of_few_tokens_fits(load, tmp_path):
    """It is counted in slices, which cut its tokens."""
    tokens = tiny.tokenizer_metadata()["tokenizer.ggml.tokens"]
    halves = ["-" * 2**i for i in range(9)]
    tokens[-9:] = [half * 2 for half in halves]
    merges = tiny.MERGES + [f"{half} {half}" for half in halves]
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": merges}
    engine = load(tiny.build(tmp_path / "m.gguf", "llama", keys))
    assert engine.render("a" + "-" * 512 * 127, raw=True) == [ord("a")] + [len(tokens) - 1] * 127
    with pytest.raises(StrataError, match="has 129 tokens"):
        engine.render("a" + "-" * 512 * 128, raw=True)


def test_the_text_that_a_template_drops_does_not_count(engine):
    assert engine.render(user("hi", reasoning_content="x " * 1_000_000)) == engine.render("hi")


@pytest.mark.parametrize("pre", PATTERNS)
def test_a_million_spaces(pre):
    tokenizer = Tokenizer(tiny.tokenizer_metadata(pre))
    with pytest.raises(StrataError, match="limit of 500,000 spaces in a row"):
        tokenizer.encode("a" + " \t\u3000\n" * 250_000 + "b")
    assert tokenizer.encode(" " * 500_000) == [tiny.TOKENS.index("ĠĠ")] * 250_000


ODD_PROMPTS = {
    "endless ids": (itertools.repeat(1), "more than 128 tokens"),
    "a vast range": (range(10**30), "more than 128 tokens"),
    "a vast array": (np.broadcast_to(1, 10**12), "has 1000000000000 tokens"),
    "a vast matrix": (np.broadcast_to(1, (1, 10**12)), "flat list"),
    "a vast id": ([10**5000], "outside the vocabulary"),
    "NaN": (np.array([np.nan]), "list of integers"),
    "a set": ({3, 1, 2}, "not set"),
    "a bytearray": (bytearray(b"hi"), "not bytearray"),
    "deep ids": (nested(5000), "list of integers"),
    "deep messages": (user(nested(5000)), "nested more than 64 deep"),
    "a deep stray": ([*user("hi"), nested(5000)], "nested more than 64 deep"),
    "cyclic messages": (cyclic(), "holds itself"),
    "shared lists": (user(doubled("x" * 999)), "limit"),
    "many messages": (user("hi " * 99) * 1_000_000, "limit"),
    "bytes in a message": (user(b"hi"), "holds text, not bytes"),
    "a vast number in a message": (user("hi", id=10**5000), "messages cannot be used"),
    "half a character": (user("a\ud83e"), "not valid Unicode"),
    "a stray": ([*user("hi"), 7], "needs a role and content, but one is 7"),
}


@pytest.mark.parametrize("name", ODD_PROMPTS)
def test_odd_prompts(engine, name):
    prompt, message = ODD_PROMPTS[name]
    with pytest.raises(StrataError, match=message):
        engine.generate(prompt)


def test_odd_prompts_that_are_fine(engine):
    assert engine.render("a\0b", raw=True) == [*b"a\0b"]
    assert engine.render(iter([1, 2])) == engine.render(range(1, 3)) == [1, 2]
    assert engine.render(user("hi", extra={(1, 2): nested(50), 3: float("nan")})) == engine.render("hi")


ODD_OPTIONS = {
    "many stops": {"stop": ["x"] * 1_000_000},
    "a long stop": {"stop": "x" * 5000},
    "a deep stop": {"stop": nested(5000)},
    "half a character": {"stop": "\ud83e"},
    "bytes": {"stop": b"x"},
    "a vast seed": {"seed": 10**5000},
    "a deep number": {"top_k": nested(5000)},
    "NaN": {"temperature": float("nan")},
    "infinity": {"max_tokens": float("inf")},
}


@pytest.mark.parametrize("name", ODD_OPTIONS)
def test_odd_options(engine, name):
    (option,) = ODD_OPTIONS[name]
    with pytest.raises(StrataError, match=f"^{option} "):
        engine.generate("hi", **ODD_OPTIONS[name])


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(strata_jax.Config)])
def test_odd_settings(name):
    shared = doubled("x")
    for value in (10**5000, nested(5000), shared, {"a": shared}, range(10**30)):
        with pytest.raises(StrataError, match=f"^{name} "):
            strata_jax.Config(**{name: value})


@pytest.mark.parametrize(
    "value", [b"hi", None, [10**5000], nested(5000)], ids=["bytes", "none", "vast", "deep"]
)
def test_odd_values_elsewhere(engine, value):
    def layers(value):
        return engine.hidden_states([1], [value])

    for function in (engine.tokenizer.encode, engine.tokenizer.decode, Tokenizer, layers):
        with pytest.raises(StrataError):
            function(value)


@pytest.mark.parametrize(
    ("source", "cause"), [("{% for %}", "Expected an expression"), ("{{ 'x' * 1000000000 }}", "limit of")]
)
def test_a_broken_or_greedy_template_fails_chat_only(load, tmp_path, source, cause):
    engine = load(tiny.build(tmp_path / "odd.gguf", "llama", {"tokenizer.chat_template": source}))
    with pytest.raises(StrataError, match=rf"odd\.gguf's chat template failed: .*{cause}.*--raw"):
        engine.generate("hi")
    assert engine.generate("hi", raw=True, max_tokens=2, ignore_eos=True).prompt_tokens == 2


def test_load_and_convert_refuse_a_damaged_tokenizer(load, tmp_path):
    path = tiny.build(tmp_path / "odd.gguf", "llama", {"tokenizer.ggml.merges": [1, 2]})
    with pytest.raises(StrataError, match=r"odd\.gguf is damaged"):
        load(path)
    with pytest.raises(StrataError, match=r"odd\.gguf is damaged"):
        convert._main(convert._parser().parse_args(["--model", str(path), "--output", str(tmp_path / "out")]))


def test_a_model_with_no_template_takes_text_and_ids_as_they_are(load, tmp_path):
    engine = load(tiny.build(tmp_path / "base.gguf", "llama", {"tokenizer.chat_template": None}))
    want = engine.generate("hi", raw=True, max_tokens=3).token_ids
    assert [engine.generate(prompt, max_tokens=3).token_ids for prompt in ("hi", [*b"hi"])] == [want] * 2
    with pytest.raises(StrataError, match="has no chat template"):
        engine.generate(user("hi"))
