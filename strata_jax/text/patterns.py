"""How text is cut into pieces before merging, by the name in `tokenizer.ggml.pre`."""

_APOSTROPHE = "'s|'t|'re|'ve|'m|'ll|'d"
_SIMPLE = _APOSTROPHE + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _main(word: str, letters: str, digits: str) -> str:
    return (
        rf"(?i:{_APOSTROPHE})|[^\r\n\p{{L}}\p{{N}}]?{word}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# Each pattern cuts the pieces that the one before it left.
PATTERNS = {
    "qwen2": (_main(r"\p{L}", r"\p{L}", r"\p{N}"),),
    "qwen35": (_main(r"[\p{L}\p{M}]", r"\p{L}\p{M}", r"\p{N}"),),
    "llama-bpe": (_main(r"\p{L}", r"\p{L}", r"\p{N}{1,3}"),),
    "refact": (r"\p{N}", _SIMPLE),
    "smollm": (r"\p{N}", _SIMPLE),
    "gpt-2": (_SIMPLE,),
}
