"""The byte-level BPE tokenizer that a GGUF file describes.

`Tokenizer` is public. What only the engine needs of it is in the functions below the class.
"""

import functools
import json
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers
from gguf import TokenType

from strata_jax.base.errors import StrataError
from strata_jax.text.patterns import PATTERNS

# Bytes are spelled as printable characters: their own where that is printable, else from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}

# Files often name only one of their end-of-text and end-of-turn tokens.
_ENDINGS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}


class Tokenizer:
    """`encode` and `decode` apply no template and add no BOS."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        def get(key: str, default: Any = None) -> Any:
            return metadata.get(f"tokenizer.ggml.{key}", default)

        if get("model") != "gpt2":
            raise StrataError(
                f"the tokenizer kind {get('model')!r} is not supported, only 'gpt2' (byte-level BPE)"
            )
        self._pre = str(get("pre"))
        if self._pre not in PATTERNS:
            raise StrataError(f"the pre-tokenizer {self._pre!r} is not supported, only {', '.join(PATTERNS)}")
        self._tokens: list[str] = get("tokens")
        self._merges: list[str] = get("merges", [])
        if not isinstance(self._tokens, list):
            raise StrataError("the model has no tokenizer.ggml.tokens")
        kinds = get("token_type", [])[: len(self._tokens)]
        self._special = {
            self._tokens[i]: i
            for i, kind in enumerate(kinds)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED) and self._tokens[i]
        }
        self._control = {text for text, i in self._special.items() if kinds[i] == TokenType.CONTROL}

        def token(role: str) -> int | None:
            value = get(f"{role}_token_id")
            return value if value in range(len(self._tokens)) else None

        self.bos_id = token("bos")
        self.eos_id = token("eos")
        self.adds_bos = self.bos_id is not None and bool(get("add_bos_token", self._pre == "llama-bpe"))
        named = [
            self.eos_id,
            token("eot"),
            token("eom"),
            *(self._special[text] for text in _ENDINGS & self._control),
        ]
        self.stop_ids = frozenset(i for i in named if i is not None)

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, text: str) -> list[int]:
        """The spelling of a special token, such as `<|im_end|>`, becomes that token."""
        return encode_marked(self, text, marker="")

    def decode(self, ids: Iterable[int]) -> str:
        pieces = (token_bytes(self, token) for token in checked_ids(ids, len(self)))
        return b"".join(pieces).decode(errors="replace")

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return _any_of(self._special)

    @functools.cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return _any_of(self._control)

    @functools.cached_property
    def _bpe(self) -> Any:
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in PATTERNS[self._pre]
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        model = {
            "type": "BPE",
            "vocab": {text: i for i, text in enumerate(self._tokens)},
            "merges": [merge.split(" ") for merge in self._merges],
            "ignore_merges": self._pre == "llama-bpe",
        }
        spec = {"version": "1.0", "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]}}
        try:
            built: Any = tokenizers.Tokenizer.from_str(
                json.dumps(spec | {"added_tokens": [], "model": model})
            )
            return built.compile() if hasattr(built, "compile") else built  # since tokenizers 1.0
        except Exception as error:  # the library raises plain Exception
            raise StrataError(f"the model's tokenizer is damaged: {error}") from None


def checked_ids(ids: Iterable[Any], size: int) -> list[int]:
    """As plain integers below `size`, which for a model may be more than its tokenizer's length."""
    try:
        checked = [operator.index(i) for i in ids]
    except TypeError as error:
        raise StrataError(f"token ids must be a flat list of integers: {error}") from None
    for token in checked:
        if not 0 <= token < size:
            raise StrataError(f"the token id {token} is outside the vocabulary, 0 to {size - 1}")
    return checked


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """They may be only part of a character."""
    text = tokenizer._tokens[token]
    if text in tokenizer._special or not all(char in _BYTES for char in text):
        return text.encode()
    return bytes(_BYTES[char] for char in text)


def special_id(tokenizer: Tokenizer, text: str) -> int | None:
    """The control or user-defined token with this spelling, if there is one."""
    return tokenizer._special.get(text)


def mark_controls(tokenizer: Tokenizer, text: str, marker: str) -> str:
    """Break the spelling of each control token with `marker`, so that it is encoded as plain text."""
    return tokenizer._control_pattern.sub(lambda match: marker + marker.join(match[0]) + marker, text)


def encode_marked(tokenizer: Tokenizer, text: str, marker: str) -> list[int]:
    """`Tokenizer.encode`, for text that has been through `mark_controls`. The markers make no tokens."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise StrataError(f"the text is not valid Unicode at character {error.start}") from None
    ids = []
    for piece in tokenizer._special_pattern.split(text):
        if piece in tokenizer._special:
            ids.append(tokenizer._special[piece])
        elif piece:
            ids += tokenizer._bpe.encode(piece.replace(marker, "")).ids
    return ids


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """One group that matches any of the texts, the longest first."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")
