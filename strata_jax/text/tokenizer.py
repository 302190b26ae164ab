"""The BPE tokenizer that a GGUF file describes.

`Tokenizer` is public. What only the engine needs of it is in the functions below the class.
"""

import abc
import bisect
import functools
import json
import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

import tokenizers

from strata_jax.base import pacing
from strata_jax.base.errors import PromptTooLong, StrataError, brief
from strata_jax.text import vocabulary as endings
from strata_jax.text.vocabulary import BYTE_TOKENS, GEMMA, PATTERNS, WHOLE_PIECES, Vocabulary, read_vocabulary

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


MAX_SPACES = 500_000  # in a row. Near a million, the pre-tokenizer's regular expressions run out of stack
_TOO_MANY_SPACES = re.compile(rf"(?<!\s)\s{{{MAX_SPACES + 1}}}")

# Text with more characters than this for each token allowed is counted, a slice at a time, before it is encoded.
_USUAL_TOKEN = 8
_SLICE = 1 << 15

_LONGEST_TAG = 64  # characters; no real one has more


class Tokenizer:
    """`encode` and `decode` apply no template and add no BOS. Errors call the metadata's file `name`."""

    def __init__(self, metadata: Mapping[str, Any], *, name: object = "the model") -> None:
        if not isinstance(metadata, Mapping):
            raise StrataError(f"a tokenizer takes a mapping of GGUF keys, not {brief(metadata)}")
        try:
            vocabulary = read_vocabulary(metadata)
        except StrataError as error:
            raise StrataError(f"{name} {error}") from None
        self._name, self._tokens = str(name), vocabulary.tokens
        self._bpe = bpe_of(vocabulary, self._name)
        self._special, self._control, self._tags = vocabulary.special, vocabulary.control, vocabulary.tags
        self._suppressed = vocabulary.suppressed_ids
        self.bos_id, self.eos_id, self.adds_bos = vocabulary.bos_id, vocabulary.eos_id, vocabulary.adds_bos
        self.stop_ids = endings.stop_ids(vocabulary)
        self._message_ends = endings.message_end_ids(vocabulary)

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, text: str) -> list[int]:
        """The spelling of a special token, such as `<|im_end|>`, becomes that token."""
        if not isinstance(text, str):
            raise StrataError(f"text must be a string, not {type(text).__name__}")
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
    def _tag_pattern(self) -> re.Pattern[str]:
        return _any_of(self._tags)

    @functools.cached_property
    def _sorted_tags(self) -> list[str]:
        return sorted(self._tags)

    @functools.cached_property
    def _tag_starts(self) -> re.Pattern[str]:
        return _any_of({text[0] for text in self._tags if not text[0].isalnum()})


def checked_ids(ids: Iterable[Any], size: int) -> list[int]:
    """As plain integers below `size`, which for a model may be more than its tokenizer's length."""
    if isinstance(ids, bytes | bytearray | memoryview | Mapping | Set):
        raise StrataError(f"token ids must be a flat list of integers, not {type(ids).__name__}")
    try:
        checked = [operator.index(i) for i in ids]
    except TypeError as error:
        raise StrataError(f"token ids must be a flat list of integers: {error}") from None
    for token in checked:
        if not 0 <= token < size:
            raise StrataError(f"the token id {brief(token)} is outside the vocabulary, 0 to {size - 1}")
    return checked


def special_ids(tokenizer: Tokenizer) -> list[int]:
    """The end tokens, and then the other control and user-defined ones."""
    return [*sorted(tokenizer.stop_ids), *sorted(set(tokenizer._special.values()) - tokenizer.stop_ids)]


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """They may be only part of a character."""
    pacing.checkpoint()
    text = tokenizer._tokens[token]
    return text.encode() if text in tokenizer._special else tokenizer._bpe.to_bytes(text)


def token_name(tokenizer: Tokenizer, token: int) -> str:
    """As the vocabulary lists it."""
    return tokenizer._tokens[token]


def file_name(tokenizer: Tokenizer) -> str:
    return tokenizer._name


def special_id(tokenizer: Tokenizer, text: str) -> int | None:
    """The control or user-defined token with this spelling, if there is one."""
    return tokenizer._special.get(text)


def control_ids(tokenizer: Tokenizer, *, but: Collection[str] = ()) -> set[int]:
    return {tokenizer._special[text] for text in tokenizer._control if text not in but}


def message_end_ids(tokenizer: Tokenizer) -> frozenset[int]:
    return tokenizer._message_ends


def suppressed_ids(tokenizer: Tokenizer) -> frozenset[int]:
    return tokenizer._suppressed


def is_tag(tokenizer: Tokenizer, token: int) -> bool:
    return tokenizer._tokens[token] in tokenizer._tags


def has_tag(tokenizer: Tokenizer, text: str) -> bool:
    return tokenizer._tag_pattern.search(text) is not None


def mark_tags(tokenizer: Tokenizer, text: str, marker: str) -> str:
    """Break the spelling of each control or user-defined token with `marker`, so that it is encoded as plain text.

    So is the start of one at the text's end, which whatever a template writes next could complete.
    """

    def broken(match: re.Match[str]) -> str:
        pacing.checkpoint()
        return marker + marker.join(match[0]) + marker

    text = tokenizer._tag_pattern.sub(broken, text)
    tags, end = tokenizer._sorted_tags, len(text.rstrip())
    for start in tokenizer._tag_starts.finditer(text, max(0, end - _LONGEST_TAG), end):
        tail = text[start.start() : end]
        place = bisect.bisect(tags, tail)
        if place < len(tags) and tags[place].startswith(tail):
            return text[:end] + marker + text[end:]
    return text


def encode_plain(tokenizer: Tokenizer, text: str, *, but: Collection[str] = ()) -> list[int]:
    """The spelling of a control token stays text, unless it is in `but`. The tokens decode to this very text."""
    _check_unicode(text)
    ids: list[int] = []
    for i, piece in enumerate(tokenizer._control_pattern.split(text)):
        is_control = i % 2 == 1  # `split` alternates between the text and what it splits at
        if is_control and piece not in but:
            ids += tokenizer._bpe.encode_exactly(piece)
        else:
            ids += _encode(tokenizer, piece, marker="", is_exact=True)
    return ids


def encode_marked(tokenizer: Tokenizer, text: str, marker: str, context: int | None = None) -> list[int]:
    """`Tokenizer.encode`, for text that has been through `mark_tags`. The markers make no tokens.

    Text that is far too long for `context` is refused without encoding all of it.
    """
    _check_unicode(text)
    if context is not None and len(text) > max(_USUAL_TOKEN * context, _SLICE):
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(_encode(tokenizer, text[start : start + _SLICE], marker))
            if count > 2 * context:  # a cut adds only a few tokens, so these cannot fit
                raise too_long(f"more than {context}", context)
    return _encode(tokenizer, text, marker)


def too_long(tokens: int | str, context: int) -> PromptTooLong:
    return PromptTooLong(
        f"the prompt has {tokens} tokens, but context is {context}; shorten it or raise context"
    )


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise StrataError(f"the text is not valid Unicode at character {error.start}") from None


def _encode(tokenizer: Tokenizer, text: str, marker: str, *, is_exact: bool = False) -> list[int]:
    encode = tokenizer._bpe.encode_exactly if is_exact else tokenizer._bpe.encode
    ids = []
    for piece in tokenizer._special_pattern.split(text):
        pacing.checkpoint()
        if piece in tokenizer._special:
            ids.append(tokenizer._special[piece])
        elif plain := piece.replace(marker, ""):
            if len(plain) > MAX_SPACES and _TOO_MANY_SPACES.search(plain):
                raise StrataError(f"the text has more than the limit of {MAX_SPACES:,} spaces in a row")
            ids += encode(plain)
    return ids


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """One group that matches any of the texts, the longest first."""
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    never = "(?!)"
    return re.compile(f"({choices or never})")


def _spelling(tokenizer: Tokenizer, token: int) -> bytes:
    """A tag equals only itself, and not its text. No character has the byte 0xFF."""
    return b"\xff%d\xff" % token if is_tag(tokenizer, token) else token_bytes(tokenizer, token)


def splice(tokenizer: Tokenizer, old: Sequence[int], new: Sequence[int]) -> tuple[list[int], int]:
    """`new`, spelled as in `old` for as long as they are the same text; and how many tokens that is.

    A model may write a word in other tokens than the tokenizer would.
    """
    old_read = new_read = 0
    old_shared = new_shared = 0  # tokens up to the last place where both end on the same byte
    old_text = new_text = b""  # since that place
    while old_text.startswith(new_text) or new_text.startswith(old_text):
        if old_text == new_text:
            old_shared, new_shared = old_read, new_read
            old_text = new_text = b""
        if len(old_text) <= len(new_text) and old_read < len(old) and old[old_read] < len(tokenizer):
            old_text += _spelling(tokenizer, old[old_read])
            old_read += 1
        elif len(old_text) > len(new_text) and new_read < len(new):
            new_text += _spelling(tokenizer, new[new_read])
            new_read += 1
        else:
            break
    return [*old[:old_shared], *new[new_shared:]], old_shared
