"""The tokenizer's keys of a GGUF file, checked against their types and each other, and the known pre-tokenizers."""

import collections
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import TokenType

from strata_jax.base.errors import StrataError, brief

_APOSTROPHE = "'s|'t|'re|'ve|'m|'ll|'d"
_SIMPLE = _APOSTROPHE + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ANY_CASE = f"(?i:{_APOSTROPHE})"
# As in llama.cpp. `_ANY_CASE` also takes U+017F for an s.
_ASCII_CASES = "(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"


def _llama3_like(word: str, letters: str, digits: str, apostrophe: str = _ANY_CASE) -> str:
    return rf"{apostrophe}|{_BEFORE_A_WORD}{word}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


# As in llama.cpp, only ASCII letters have a case: any other counts as both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_BY_CASE = (
    f"{_BEFORE_A_WORD}{_UPPER}*{_LOWER}+{_ASCII_CASES}?|{_BEFORE_A_WORD}{_UPPER}+{_LOWER}*{_ASCII_CASES}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)

_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_BY_PUNCTUATION = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)

# Each pattern cuts the pieces that the one before it left.
PATTERNS = {
    "qwen2": (_llama3_like(r"\p{L}", r"\p{L}", r"\p{N}"),),
    "qwen35": (_llama3_like(r"[\p{L}\p{M}]", r"\p{L}\p{M}", r"\p{N}"),),
    "llama-bpe": (_llama3_like(r"\p{L}", r"\p{L}", r"\p{N}{1,3}"),),
    "refact": (r"\p{N}", _SIMPLE),
    "smollm": (r"\p{N}", _SIMPLE),
    "gpt-2": (_SIMPLE,),
    "gpt-4o": (_BY_CASE,),
    "glm4": (_llama3_like(r"\p{L}", r"\p{L}", r"\p{N}{1,3}", _ASCII_CASES),),
    "deepseek-v3": (r"\p{N}{1,3}", _HAN_AND_KANA, _BY_PUNCTUATION),
}

WHOLE_PIECES = ("llama-bpe", "glm4")  # with these, a piece that is a token is not merged up from its bytes

_MAX_SPECIAL_CHARACTERS = 1 << 21  # they all go into one regular expression
GEMMA = "gemma4"  # a kind of tokenizer. It has no pre-tokenizer, so this stands for that too
NORMALIZER_KEY = "tokenizer.strata_jax.normalizer"  # of our imports; GGUF has no such key
TEMPLATE_KEY = "tokenizer.chat_template"
TOOL_TEMPLATE_KEY = f"{TEMPLATE_KEY}.tool_use"  # for prompts with tools, in a file that has two
BYTE_TOKENS = {f"<0x{byte:02X}>": byte for byte in range(256)}  # of that kind

# llama.cpp's converter makes these user-defined so that it prints them. A grammar's text must not become them.
_GEMMA_CONTROLS = {
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>',
}  # fmt: skip
_PREFIX = "tokenizer.ggml."
_TYPES = frozenset([0, *TokenType])  # llama.cpp calls 0 undefined
_NO_ID = (-1, (1 << 32) - 1)  # what some converters write for a token that the model lacks
_NOUNS: dict[type, str] = {str: "strings", numbers.Integral: "integers"}

# The spellings of control tokens that end an answer.
_USUAL_ENDS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}
# By pre-tokenizer, since other families have some of these spellings for tokens that end nothing.
_FAMILY_ENDS = {
    GEMMA: {"<eos>", "<turn|>", "<|tool_response>"},
    "glm4": {"<|user|>", "<|observation|>"},
    "deepseek-v3": {"<\uff5cend\u2581of\u2581sentence\uff5c>"},
}
# Where these end a turn, as in gpt-oss, `<|end|>` ends only one of its messages.
_HARMONY_ENDS = {"<|return|>", "<|call|>"}
_MESSAGE_END = "<|end|>"

Metadata = Mapping[str, Any]


class Vocabulary:
    """A file's tokens and merges, and what each special token is for. Errors leave out their subject, the file."""

    def __init__(self, metadata: Metadata, file_name: str) -> None:
        self.file_name, self.pre = file_name, _pre(metadata)
        self.has_nfc = _has_nfc(metadata)  # whether text is put into Unicode's NFC before it is cut
        self.tokens: list[str] = _list(metadata, "tokens", str) or []
        if not (count := len(self.tokens)):
            raise StrataError(f"has no {_PREFIX}tokens")
        kinds = _kinds(metadata, count)
        _check_distinct(self.tokens, kinds)
        if self.pre == GEMMA and (missing := BYTE_TOKENS.keys() - self.tokens):  # characters would vanish
            raise _damaged("tokens", f"lacks the byte token {min(missing)}")

        self.special = special = _special(self.tokens, kinds)
        named = _GEMMA_CONTROLS if self.pre == GEMMA else set()
        self.control = {text for text, i in special.items() if kinds[i] == TokenType.CONTROL or text in named}
        # A user's text must not become a tag. A special character or run of spaces is only how that is spelled.
        self.tags = {text for text in special if len(text) > 1 and not text.isspace()}
        self.merges = _merges(metadata, self.tokens, kinds)
        # No answer may have these. As in Transformers, ids past the vocabulary do no harm.
        suppressed = _list(metadata, "suppress_tokens", numbers.Integral) or []
        self.suppressed_ids = frozenset(int(token) for token in suppressed if 0 <= token < count)

        self.bos_id, self.adds_bos = _bos(metadata, self.pre, count)
        self.eos_id = _id(metadata, "eos", count)
        self.stop_ids = self._stop_ids(self.eos_id, _id(metadata, "eot", count), _id(metadata, "eom", count))
        self.message_end_ids = self.stop_ids | {special[text] for text in self.control & {_MESSAGE_END}}

    def _stop_ids(self, *named: int | None) -> frozenset[int]:
        """Return the ids that end an answer: those that the file's keys name, and those with a known spelling."""
        is_harmony = self.control >= _HARMONY_ENDS
        spellings = _USUAL_ENDS | _FAMILY_ENDS.get(self.pre, set()) | (_HARMONY_ENDS if is_harmony else set())
        ids = {*named, *(self.special[text] for text in spellings & self.control)}
        if is_harmony:
            ids.discard(self.special.get(_MESSAGE_END))
        return frozenset(i for i in ids if i is not None)

    @property
    def special_ids(self) -> list[int]:
        """The end tokens, and then the other control and user-defined ones."""
        return [*sorted(self.stop_ids), *sorted(set(self.special.values()) - self.stop_ids)]


def _damaged(key: str, cause: str) -> StrataError:
    return StrataError(f"is damaged: {_PREFIX}{key} {cause}")


def _is_a(kind: type, wanted: type) -> bool:
    return issubclass(kind, wanted) and kind is not bool


def _list(metadata: Metadata, key: str, item: type) -> list[Any] | None:
    value = metadata.get(_PREFIX + key)
    if value is None:
        return None
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple) or not all(_is_a(kind, item) for kind in set(map(type, items))):
        raise _damaged(key, f"must be a list of {_NOUNS[item]}, not {brief(value)}")
    return list(items)


def _pre(metadata: Metadata) -> str:
    model, pre = metadata.get(_PREFIX + "model"), metadata.get(_PREFIX + "pre")
    if not isinstance(model, str) or model not in ("gpt2", GEMMA):
        raise StrataError(
            f"has the tokenizer kind {brief(model)}, which is not supported, "
            f"only 'gpt2' (byte-level BPE) and {GEMMA!r}"
        )
    if model == GEMMA:
        return GEMMA
    if not isinstance(pre, str) or pre not in PATTERNS:
        raise StrataError(
            f"has the pre-tokenizer {brief(pre)}, which is not supported, only {', '.join(PATTERNS)}"
        )
    return pre


def _has_nfc(metadata: Metadata) -> bool:
    name = metadata.get(NORMALIZER_KEY)
    if name is not None and not (isinstance(name, str) and name == "NFC"):
        raise StrataError(f"has the normalizer {brief(name)}, which is not supported, only 'NFC'")
    return name is not None


def _kinds(metadata: Metadata, count: int) -> list[int]:
    """Return each token's type. As in llama.cpp, the list may be absent or too long."""
    kinds = _list(metadata, "token_type", numbers.Integral)
    if kinds is None:
        return [TokenType.NORMAL] * count
    if len(kinds) < count:
        raise _damaged("token_type", f"has {len(kinds):,} entries for {count:,} tokens")
    if unknown := set(kinds[:count]) - _TYPES:
        raise _damaged("token_type", f"has the unknown type {brief(min(unknown))}")
    return kinds[:count]


def _check_distinct(tokens: list[str], kinds: list[int]) -> None:
    """Refuse a repeated token, but for padding and for names that the file's reader could not decode."""
    counts = collections.Counter(tokens)
    if len(counts) == len(tokens):
        return
    for text, kind in zip(tokens, kinds, strict=True):
        if counts[text] > 1 and kind != TokenType.UNUSED and text and "\ufffd" not in text:
            raise _damaged("tokens", f"has {brief(text)} more than once")


def _merges(metadata: Metadata, tokens: list[str], kinds: list[int]) -> list[str]:
    merges, known = _list(metadata, "merges", str) or [], set(tokens)
    pairs = zip(tokens, kinds, strict=True)
    if not merges and any(kind == TokenType.NORMAL and len(text) > 1 for text, kind in pairs):
        raise _damaged("merges", "is missing, though there are tokens of several bytes")
    known.discard("")
    for merge in merges:
        left, _, right = merge.partition(" ")
        if not (left in known and right in known and left + right in known) or " " in right:
            raise _damaged("merges", f"has {brief(merge)}, which is not two tokens that make a third")
    # llama.cpp ranks a repeat by its first place, `tokenizers` by its last.
    return list(dict.fromkeys(merges))


def _special(tokens: list[str], kinds: list[int]) -> dict[str, int]:
    """Return the ids of the control and user-defined tokens, by their spelling."""
    wanted = {TokenType.CONTROL, TokenType.USER_DEFINED}
    special = {tokens[i]: i for i, kind in enumerate(kinds) if kind in wanted and tokens[i]}
    if sum(map(len, special)) > _MAX_SPECIAL_CHARACTERS:
        raise StrataError(f"has special tokens of more than {_MAX_SPECIAL_CHARACTERS:,} characters in all")
    return special


def _id(metadata: Metadata, role: str, count: int, *, is_used: bool = True) -> int | None:
    key = f"{role}_token_id"
    value = metadata.get(_PREFIX + key)
    if value is None:
        return None
    is_integer = _is_a(type(value), numbers.Integral)
    if is_integer and 0 <= value < count:
        return int(value)
    if is_integer and (value in _NO_ID or not is_used):
        return None
    raise _damaged(key, f"must be a token id from 0 to {count - 1}, not {brief(value)}")


def _asks_for_bos(metadata: Metadata) -> bool | None:
    value = metadata.get(_PREFIX + "add_bos_token")
    if value is None:
        return None
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise _damaged("add_bos_token", f"must be true or false, not {brief(value)}")
    return bool(value)


def _template(metadata: Metadata, key: str) -> str:
    template = metadata.get(key, "")
    if not isinstance(template, str | None):
        raise StrataError(f"is damaged: {key} must be a string, not {brief(template)}")
    return template or ""


def _bos(metadata: Metadata, pre: str, count: int) -> tuple[int | None, bool]:
    """Return the id of BOS, and whether every prompt starts with it."""
    templates = [_template(metadata, key) for key in (TEMPLATE_KEY, TOOL_TEMPLATE_KEY)]
    asked = _asks_for_bos(metadata)
    if pre == GEMMA:
        is_added = True  # it needs one whatever the file says, as in llama.cpp
    elif asked is None:
        is_added = pre == "llama-bpe"
    else:
        is_added = asked
    bos_id = _id(metadata, "bos", count, is_used=is_added or any("bos_token" in each for each in templates))
    if asked and bos_id is None:
        raise _damaged("add_bos_token", "is true, but there is no bos_token_id")
    return bos_id, is_added and bos_id is not None
