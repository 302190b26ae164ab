"""Vocabularies and texts on which `record_tokens.py` stores llama.cpp's results."""

import itertools
import random

from gguf import TokenType

from strata_jax.text.tokenizer import BYTES
from strata_jax.text.vocabulary import BYTE_TOKENS
from tests.support import tiny

_LETTERS = {byte: letter for letter, byte in BYTES.items()}
_BITS = [
    *"aeZQsStT019'.,/-_$+<~^`|\\[\"  \n\n\r\t",
    *["'s", "'LL", "'Re", "'d", "Ab", "123", "\r\n", "  ", "\n\n", "\x0b", "\x1c", "\x00", "\x85"],
    *"\u00e9\u00c9\u00df\u01c5\u017f\u02b0\u0301\u093e\u0416\u0436\u0645\ud55c",  # letters and marks
    *"\u96ea\u9fa5\u9fa6\u3042\u30ab\u30fc\u30fb\u3099\u3400",  # in and beside DeepSeek's ranges
    *"\u0663\u00b2\u2167\u2019\u3002\u20ac\u00d7\u2581\U0001f98a\u00a0\u3000\u2028\u200d\ue000",
]


def mixed_texts(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(_BITS, k=rng.randint(2, 9))) for _ in range(count)]


TEXTS = [
    *["camelCaseHTTPUrl", "caf\u00e9\u00c9cole", "IT'S we'Ll x'\u017f", "1234567 8.90", "a://b/\n/c.d(e)"],
    *["x  \n\n  y   ", "\u96ea1\u3042a\u3002\u30ab b", " !?\r\n\r\n$a ~b+c"],
    *["\u0301T", "'\u017fZ"],
    *mixed_texts(200),
]


def _spelled(text):
    return "".join(_LETTERS[byte] for byte in text.encode())


def revealing(pre, texts):
    """The keys of a vocabulary in which each piece of these texts merges into one token, so tokens show the cuts."""
    characters = sorted({_spelled(character) for text in texts for character in text})
    merges = [(whole[:end], whole[end]) for whole in characters for end in range(1, len(whole))]
    for text in texts:
        for start, cut, end in itertools.combinations(range(len(text) + 1), 3):
            merges.append((_spelled(text[start:cut]), _spelled(text[cut:end])))
    merges = dict.fromkeys(merges)
    tokens = [*dict.fromkeys([*BYTES, *map("".join, merges)])]
    return tiny.tokenizer_metadata(pre) | {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(TokenType.NORMAL)] * len(tokens),
        "tokenizer.ggml.merges": [" ".join(merge) for merge in merges],
    }


def with_an_unmerged_word(pre):
    """No merges lead to the token `other`, so only a tokenizer that looks up whole pieces finds it."""
    metadata = tiny.tokenizer_metadata(pre)
    metadata["tokenizer.ggml.tokens"][-1] = "\u0120other"
    metadata["tokenizer.ggml.token_type"][-1] = int(TokenType.NORMAL)
    return metadata


def gemma():
    """Gemma's kind, in the size of the tiny models. No merges lead to its four newlines, or to `tea`."""
    control = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|think|>", "<|tool>", "<tool|>"]
    defined = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
    defined += ["<|tool_response>", "<tool_response|>"]
    merges = ["\n \n", "▁ ▁", "t h", "▁ th", "▁th e", "e ▁", "h e", "1 2", "a ▁", "a▁ a", "\n\n \n", "雪 a"]
    normal = [*"▁\nthea12雪<>|", *(merge.replace(" ", "") for merge in merges), "\n\n\n\n", "tea"]
    kinds = dict.fromkeys(control, TokenType.CONTROL) | dict.fromkeys(defined, TokenType.USER_DEFINED)
    kinds |= dict.fromkeys(BYTE_TOKENS, TokenType.BYTE) | dict.fromkeys(normal, TokenType.NORMAL)
    kinds |= {f"<unused{i}>": TokenType.UNUSED for i in range(tiny.VOCABULARY - len(kinds))}
    return {
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.pre": None,
        "tokenizer.ggml.tokens": list(kinds),
        "tokenizer.ggml.token_type": list(map(int, kinds.values())),
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": control.index("<bos>"),
        "tokenizer.ggml.eos_token_id": control.index("<eos>"),
        "tokenizer.ggml.add_bos_token": False,
    }


GEMMA_TEXTS = [
    *tiny.TEXTS,
    *[
        "tea",
        " the  the a a a▁a",
        "a\n\n\nthe\n\n\n\n \n\n\n\n\n",
        "雪a雨a <0x41>",
        '<|turn>a<|"|> <turn|>\n',
    ],
]
