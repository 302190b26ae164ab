"""Keeping a model's own spelling of what it has said."""

from collections.abc import Sequence

from strata_jax.text.tokenizer import Tokenizer, token_bytes


def splice(tokenizer: Tokenizer, old: Sequence[int], new: Sequence[int]) -> tuple[list[int], int]:
    """`new`, spelled as in `old` for as long as they are the same text; and how many tokens that is.

    A model may write a word in other tokens than the tokenizer would.
    """
    i = j = 0
    shared, ahead, behind = (0, 0), b"", b""
    while ahead.startswith(behind) or behind.startswith(ahead):
        if ahead == behind:
            shared, ahead, behind = (i, j), b"", b""
        if len(ahead) <= len(behind) and i < len(old) and old[i] < len(tokenizer):
            ahead, i = ahead + token_bytes(tokenizer, old[i]), i + 1
        elif len(ahead) > len(behind) and j < len(new):
            behind, j = behind + token_bytes(tokenizer, new[j]), j + 1
        else:
            break
    return [*old[: shared[0]], *new[shared[1] :]], shared[0]
