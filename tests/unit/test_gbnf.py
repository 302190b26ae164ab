"""A GBNF grammar accepts the strings that it does in llama.cpp."""

import contextlib
import random

import numpy as np
import pytest
from gguf import TokenType

from strata_jax import StrataError
from strata_jax.text.constraints import Constraints
from strata_jax.text.gbnf import lexemes, parser
from strata_jax.text.grammar import GrammarCompiler, MaskRequest, ResponseFormat
from strata_jax.text.tokenizer import BYTES, Tokenizer
from tests.support import recognizer
from tests.support.recognizer import ALPHABET, LONGEST

# Ã starts both é and è, which © and ¨ end. So tokens span lexemes, and some end within a character.
MERGES = ["Ã ©", "a a", "a b", "b a", "b b", "ab a", "ba b", "aa b", "a Ã©", "Ã© b", "b Ã", "¨ a"]
TOKENS = [*sorted(BYTES, key=BYTES.__getitem__), *(merge.replace(" ", "") for merge in MERGES), "<|im_end|>"]
END = len(TOKENS) - 1
TOKENIZER = Tokenizer(
    {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [TokenType.NORMAL.value] * END + [TokenType.CONTROL.value],
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.eos_token_id": END,
    }
)
GRAMMARS = GrammarCompiler(TOKENIZER, None)
PIECES = {token: TOKENIZER.codec.token_bytes(token) for token in [*set(ALPHABET.encode()), *range(256, END)]}


def matcher_of(source):
    return GRAMMARS.matcher(ResponseFormat(grammar=source), None)


def allowed(matcher):
    return np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")


def accepts(source, text):
    matcher, ids = matcher_of(source), TOKENIZER.encode(text)
    return matcher.try_consume_tokens(ids) == len(ids) and bool(allowed(matcher)[END])


def compare_with_the_recognizer(seed):
    """Visit every short text that may be begun, and compare the tokens allowed there. Return how many it visited."""
    grammar = recognizer.random_grammar(random.Random(seed))
    source, (wholes, starts) = recognizer.gbnf(grammar), recognizer.strings(grammar)["root"]
    begun = {text.encode()[:end] for text in starts for end in range(len(text.encode()) + 1)}
    waiting, visited = [("", matcher_of(source))], 0
    while waiting:
        text, matcher = waiting.pop()
        visited += 1
        assert matcher.is_accepting() == (text in wholes), (source, text)
        onward = [character for character in ALPHABET if text + character in starts]
        mask = allowed(matcher)
        assert mask[END] == (text in wholes), (source, text)
        is_forced = bool(matcher.compute_ff_bytes())  # then the mask has only the tokenizer's own choice
        for token, piece in PIECES.items():
            if len(text) + len(piece.decode(errors="replace")) <= LONGEST and not piece.endswith(b"\xc3"):
                is_right = text.encode() + piece in begun
                assert mask[token] <= is_right if is_forced else mask[token] == is_right, (
                    source,
                    text,
                    piece,
                )
                assert matcher.validate_tokens([token]) == is_right, (source, text, piece)
        for character in onward:
            longer = matcher.deep_copy()
            assert longer.consume_tokens(list(character.encode())), (source, text + character)
            waiting.append((text + character, longer))
    return visited


def test_random_grammars_accept_what_the_recognizer_does():
    assert sum(map(compare_with_the_recognizer, range(60))) > 4_000


@pytest.mark.parametrize("ways", [slice(1, None), slice(0)], ids=["merged", "characters"])
def test_grammars_too_hard_to_search_are_as_exact(monkeypatch, ways):
    monkeypatch.setattr(lexemes, "_WAYS", lexemes._WAYS[ways])
    assert sum(map(compare_with_the_recognizer, range(150, 168))) > 700


NESTED = '\nnested ::= "s" | "(" nested ")"'


@pytest.mark.parametrize(
    ("source", "right", "wrong"),
    [
        ('root ::= word tail\nword ::= [a-z]+\ntail ::= "s" | "(" tail ")"', ["cats", "cat(s)"], ["cat", "s"]),
        ('root ::= "x" ws "\\n"\nws ::= [ \\n]*', ["x\n", "x \n\n"], ["x", "x\n "]),
        ('root ::= (nested ws "\\n")+\nws ::= [ \\n]*' + NESTED, ["s\n", "(s)\n\ns \n"], ["s", "s s\n"]),
        ('root ::= "<t>" .* "</t>" nested' + NESTED, ["<t>a\n</b></t>s", "<t></t></t>(s)"], ["<t></t>"]),
        ('root ::= word nested\nword ::= "é"+\nnested ::= "è" | "(" nested ")"', ["ééè"], ["éé"]),
        ('root ::= "a" root', [], ["", "a"]),
        ('root ::= root "a" | "b"', ["b", "baa"], ["a"]),
        (r'root ::= "\x00\x7f\xe9\u00e9\u96ea\U0001F98A\t\r\n\\\"\[\]\-/"', ['\0\x7féé雪🦊\t\r\n\\"[]-/'], []),
        (r"root ::= [a&&b~~/[:^-]+ [\]\-\\] [--/]", ["a&~/[:^-].", "b\\-"], ["c].", "a]0"]),
        (r"root ::= [^\x00-a\U0001F98B-\U7FFFFFFF] [z-a0]", ["b0", "🦊0"], ["a0", "🦋0", "bz"]),
        ("root ::= . .", ["\n🦊"], ["a", "abc"]),
        ('root ::= "a"{2} "b"{ 1 , } "c"{0,2} "d"{0} "ef"+?', ["aab", "aabbccefef"], ["ab", "aabccc", "aabd"]),
        ('root ::= ("a"{2,3} " "?){1,2}', ["aaaa", "aa aaa "], ["a", "aaa a", "a" * 7]),
        ('root ::= "a"{1,99999999999999999999}', ["a", "aaaa"], [""]),
        ('root ::= | "a" ( | "b" ) "" () []', ["", "a", "ab"], ["b"]),
        ('root ::= "a" |', ["", "a"], ["aa"]),
        ('\ufeff# a\r\nroot ::= # b\r\n "#" | # c\r\n ( "b" # d\r\n "c"\r\n * ) x\rx ::= [#]', ["#", "bcc#"], ["b"]),
        ('root ::= A a a-b a_b start\nA ::= "1"\na ::= "2"\na-b ::= "3"\na_b ::= "4"\nstart ::= "5"', ["12345"], []),
        ('root ::= x\nx ::= "a"\nx ::= "b"', ["b"], ["a"]),
        ('root ::= "\nstart: a\n%llguidance"', ["\nstart: a\n%llguidance"], ["a"]),
        ('// root ::= "b"\n# a\nA: "::="\nstart: A', ["::="], ["b"]),
        ('%llguidance {}\nstart: "a"', ["a"], ["b"]),
        ('start[capture]: "a"', ["a"], ["b"]),
    ],
)  # fmt: skip
def test_strings(source, right, wrong):
    assert [text for text in right + wrong if accepts(source, text)] == right


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('a ::= "a"', "it has no rule named root"),
        ('root ::= a\r\n\r\na ::= "a" b', "line 3: the rule 'b' is not defined"),
        ('\nroot := "a"', "line 2: expected '::='"),
        ('root ::= "a"\n | "b"', "line 2: expected a rule's name"),
        ('root ::= "a" |\nb ::= "b"', "line 2: expected a literal, a class, a name or a group"),
        ('root ::= "a', "line 1: expected a literal that is closed"),
        ("root ::= [a\\]", "line 1: expected a class that is closed"),
        ('root ::= ("a"\n', "line 2: expected '\\)'"),
        ('root ::= "a")', "line 1: expected a literal"),
        ("root ::= *", "line 1: expected a literal"),
        (r"root ::= [\d]", "line 1: the escape .*d' is unknown"),
        (r'root ::= "\u12"', "line 1: the escape .*u' is unknown or lacks digits"),
        (r'root ::= "\ud83e"', "line 1: .* matches no character"),
        ("root ::= [z-a]", "line 1: .* matches no character"),
        ('root ::= "a"{,2}', "line 1: expected {m}, {m,} or {m,n}"),
        ('root ::= "a"{3,2}', "line 1: the counts .* are in the wrong order"),
        ('root ::= "a"{2001}', "line 1: a repeat's least count is over the limit of 2,000"),
        ("root ::= <think>", "line 1: the token reference '<think>' is not supported"),
        ("root ::= !<[12]>*", r"line 1: the token reference '!<\[12\]>' is not supported"),
        pytest.param(
            "root ::= " + "(" * 2**20, "line 1: it has over the limit of 100,000 elements", id="long"
        ),
    ],
)
def test_a_malformed_grammar_is_refused_with_its_line(source, cause):
    with pytest.raises(StrataError, match=f"^grammar cannot be used: {cause}.*$"):
        matcher_of(source)


LARGE = {
    "deep": ("root ::= " + '("a" ' * 3000 + "nested" + ")?" * 3000 + NESTED, "aaa"),
    "chain": ("root ::= r0\n" + "".join(f'r{i} ::= "a" r{i + 1}?\n' for i in range(3000)) + 'r3000 ::= "b"', "aaa"),
    "doubling": (
        "root ::= r0 nested\n" + "".join(f'r{i} ::= "a" r{i + 1} | "b" r{i + 1} | ""\n' for i in range(60))
        + 'r60 ::= "s"' + NESTED,
        "abbs",
    ),
    "exponential": ('root ::= [ab]* "a" ' + "[ab] " * 40 + "nested" + NESTED, "ba" + "b" * 40 + "s"),
    "counts": ('root ::= ((([ab]{1,2000} "c"){1,2000} "d"){1,2000} nested){1,2000}' + NESTED, "abcds"),
}  # fmt: skip


@pytest.fixture(scope="module")
def constraints():
    with contextlib.closing(Constraints(TOKENIZER, None)) as constraints:
        yield constraints


@pytest.mark.parametrize("name", LARGE)
def test_large_grammars_convert_within_a_workers_limits(constraints, name):
    source, text = LARGE[name]
    constraint = constraints.acquire(name, ResponseFormat(grammar=source), None)
    following = constraint.ask(MaskRequest(0, np.int32(TOKENIZER.encode(text)).tobytes())).result()
    assert np.unpackbits(np.frombuffer(following.mask, np.uint8), bitorder="little")[END]


JSON = r"""
value ::= (text | [0-9]+ | "[" ws (value ("," ws value)*)? ws "]") ws
text ::= "\"" ([^"\\] | "\\" ["\\n])* "\""
ws ::= [ \n]*
"""


@pytest.mark.parametrize(
    "source",
    [
        "root ::= value" + JSON,
        'root ::= [ab]* "a" ' + "[ab] " * 40 + "value" + JSON,  # too hard for the exact search
        'root ::= "<" ([^<>] | root)* ">"',
        'root ::= "(" ([^)] | word)* ")" word nested\nword ::= [a-z]+' + NESTED,
    ],
    ids=["json", "merged", "markup", "beside a cut"],
)
def test_free_text_stays_one_lexeme(source):
    """Cut into characters, it would cost the parser a step for each token of the vocabulary."""

    def is_free(node):
        return isinstance(node, parser.Character) and node.ranges[-1][1] > ord("雪")

    root = parser.parse(source)
    split = lexemes.divide(root).split
    whole = parser.regular(parser.bottom_up(root))
    texts = {
        node
        for node in whole
        if isinstance(node, parser.Repeat) and any(map(is_free, parser.bottom_up(node)))
    }
    assert texts and not texts & split


def test_counts_within_counts_do_not_exhaust_the_lexer():
    source = 'root ::= line{1,20}\nline ::= [^\\n]{1,200} "\\n"?'
    assert accepts(source, "c" * 4000) and not accepts(source, "c" * 4001)
