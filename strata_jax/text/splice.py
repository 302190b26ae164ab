"""Keeping a model's own spelling of what it has said."""

from collections.abc import Sequence

from strata_jax.text.tokenizer import Tokenizer, is_tag, token_bytes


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
