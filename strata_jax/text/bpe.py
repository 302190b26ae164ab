"""The two kinds of BPE, for text with no special tokens: over bytes, and Gemma's over characters."""

import abc
import functools
import json
import re
from typing import Any

import tokenizers

from strata_jax.base.errors import StrataError
from strata_jax.text.patterns import PATTERNS, WHOLE_PIECES
from strata_jax.text.vocabulary import BYTE_TOKENS, GEMMA, Vocabulary

# Bytes are spelled as printable characters: their own where that is printable, else from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTES = {chr(byte): byte for byte in _PRINTABLE}
BYTES |= {chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}

_SPACE = "\u2581"  # as Gemma's tokens spell it
_BLANK_LINES = re.compile(r"(\n{2,})")

_Json = dict[str, Any]


def _split(pattern: str) -> _Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


class Bpe(abc.ABC):
    """Its tables are built at first use. Errors call the vocabulary's file `name`."""

    def __init__(self, vocabulary: Vocabulary, name: str) -> None:
        self._vocabulary, self._name = vocabulary, name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._vocabulary, self._name)  # a copy builds its own tables

    def encode(self, text: str) -> list[int]:
        """As the model's own tokenizer does, with its normalizer."""
        return self._encode(text, self._normalizing_merger if self._vocabulary.has_nfc else self._merger)

    def encode_exactly(self, text: str) -> list[int]:
        """In tokens that decode to this very text, even where `encode` would merge two spellings."""
        return self._encode(text, self._merger)

    @abc.abstractmethod
    def to_bytes(self, token: str) -> bytes:
        """What an ordinary token stands for."""

    @abc.abstractmethod
    def _encode(self, text: str, merger: Any) -> list[int]: ...

    @abc.abstractmethod
    def _recipe(self) -> tuple[list[_Json], dict[str, bool]]:
        """The steps that cut a text, and the options of the merging."""

    @functools.cached_property
    def _merger(self) -> Any:
        return self._built(normalizer=None)

    @functools.cached_property
    def _normalizing_merger(self) -> Any:
        """Python's own NFC would take quadratic time over a long run of accents."""
        return self._built(normalizer={"type": "NFC"})

    def _built(self, normalizer: _Json | None) -> Any:
        steps, options = self._recipe()
        # No merge or lookup may lead to a tag, so each gets a name with a space, which no piece of text has.
        tags, pairs = self._vocabulary.tags, (merge.split(" ") for merge in self._vocabulary.merges)
        model = {
            "type": "BPE",
            "vocab": {f" {i}" if text in tags else text: i for i, text in enumerate(self._vocabulary.tokens)},
            "merges": [pair for pair in pairs if tags.isdisjoint((*pair, "".join(pair)))],
        }
        spec = {"version": "1.0", "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
        try:
            built: Any = tokenizers.Tokenizer.from_str(
                json.dumps(spec | {"normalizer": normalizer, "added_tokens": [], "model": model | options})
            )
            return built.compile() if hasattr(built, "compile") else built  # since tokenizers 1.0
        except Exception as error:  # the library raises plain Exception
            raise StrataError(f"{self._name} has a damaged tokenizer: {error}") from None


class _OverBytes(Bpe):
    def _recipe(self) -> tuple[list[_Json], dict[str, bool]]:
        pre = self._vocabulary.pre
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return [*map(_split, PATTERNS[pre]), to_bytes], {"ignore_merges": pre in WHOLE_PIECES}

    def _encode(self, text: str, merger: Any) -> list[int]:
        return merger.encode(text).ids

    def to_bytes(self, token: str) -> bytes:
        if not all(char in BYTES for char in token):
            return token.encode()
        return bytes(BYTES[char] for char in token)


class _OverCharacters(Bpe):
    """Only newlines cut the text. A character that is no token is spelled in byte tokens."""

    def _recipe(self) -> tuple[list[_Json], dict[str, bool]]:
        return [_split(r"\n+")], {"byte_fallback": True}

    @functools.cached_property
    def _newline_runs(self) -> dict[str, int]:
        """These stay whole, whatever merging would make of them."""
        return {text: i for i, text in enumerate(self._vocabulary.tokens) if _BLANK_LINES.fullmatch(text)}

    @functools.cached_property
    def _space_sign(self) -> list[int]:
        """U+2581 itself, in byte tokens."""
        ids = {BYTE_TOKENS[text]: i for i, text in enumerate(self._vocabulary.tokens) if text in BYTE_TOKENS}
        return [ids[byte] for byte in _SPACE.encode()]

    def _encode(self, text: str, merger: Any) -> list[int]:
        ids: list[int] = []
        for piece in _BLANK_LINES.split(text.replace(" ", _SPACE)):
            whole = self._newline_runs.get(piece)
            ids += merger.encode(piece).ids if whole is None else [whole]
        return ids

    def encode_exactly(self, text: str) -> list[int]:
        first, *others = text.split(_SPACE)
        ids = self._encode(first, self._merger)
        for piece in others:
            ids += self._space_sign + self._encode(piece, self._merger)
        return ids

    def to_bytes(self, token: str) -> bytes:
        return bytes([BYTE_TOKENS[token]]) if token in BYTE_TOKENS else token.replace(_SPACE, " ").encode()


def bpe_of(vocabulary: Vocabulary, name: str) -> Bpe:
    kind = _OverCharacters if vocabulary.pre == GEMMA else _OverBytes
    return kind(vocabulary, name)
