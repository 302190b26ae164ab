"""How text is cut into pieces before merging, by the name in `tokenizer.ggml.pre`."""

_APOSTROPHE = "'s|'t|'re|'ve|'m|'ll|'d"
_SIMPLE = _APOSTROPHE + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ANY_CASE = f"(?i:{_APOSTROPHE})"
# As in llama.cpp. `_ANY_CASE` also takes U+017F for an s.
_ASCII_CASES = "(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"


def _main(word: str, letters: str, digits: str, apostrophe: str = _ANY_CASE) -> str:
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
    "qwen2": (_main(r"\p{L}", r"\p{L}", r"\p{N}"),),
    "qwen35": (_main(r"[\p{L}\p{M}]", r"\p{L}\p{M}", r"\p{N}"),),
    "llama-bpe": (_main(r"\p{L}", r"\p{L}", r"\p{N}{1,3}"),),
    "refact": (r"\p{N}", _SIMPLE),
    "smollm": (r"\p{N}", _SIMPLE),
    "gpt-2": (_SIMPLE,),
    "gpt-4o": (_BY_CASE,),
    "glm4": (_main(r"\p{L}", r"\p{L}", r"\p{N}{1,3}", _ASCII_CASES),),
    "deepseek-v3": (r"\p{N}{1,3}", _HAN_AND_KANA, _BY_PUNCTUATION),
}

WHOLE_PIECES = ("llama-bpe", "glm4")  # with these, a piece that is a token is not merged up from its bytes
