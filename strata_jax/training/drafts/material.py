"""What the model is given while its rows are recorded: prompts to answer, or text to read."""

import hashlib
import json
import random
import textwrap
from collections.abc import Iterable
from typing import NamedTuple, Self

from strata_jax.base.errors import StrataError
from strata_jax.base.files import read_text
from strata_jax.base.paths import Pathlike
from strata_jax.training.drafts import prompts

MAX_BYTES = 16 << 20  # of a file; the rows of its tokens would pass the limit on data
_PASSAGE = 1500  # characters of a text that are read as one sequence
_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 32
_ANSWERS = 4  # to each prompt at most; more of them would differ too little


class Material(NamedTuple):
    """Shuffled, so that any first part is a fair sample."""

    held_out: list[str]
    training: list[str]
    is_text: bool

    @classmethod
    def built_in(cls) -> Self:
        return cls._split(prompts.built_in(), is_text=False)

    @classmethod
    def of_prompts(cls, path: Pathlike) -> Self:
        """One to a line."""
        lines = _distinct(line.strip() for line in _read(path).split("\n"))
        if len(lines) < 2:
            raise StrataError(f"{path} has only one prompt; give one to a line, as some are held out")
        return cls._split(lines, is_text=False)

    @classmethod
    def of_text(cls, path: Pathlike) -> Self:
        passages = _distinct(_passages(_read(path)))
        if len(passages) < 2:
            raise StrataError(
                f"{path} is too short: some is held out, so it needs over {3 * _PASSAGE // 2:,} characters"
            )
        return cls._split(passages, is_text=True)

    @classmethod
    def _split(cls, items: list[str], *, is_text: bool) -> Self:
        items = random.Random(0).sample(items, len(items))
        count = min(max(1, int(_HELD_OUT_SHARE * len(items))), _MOST_HELD_OUT)
        repeats = 1 if is_text else _ANSWERS
        return cls(held_out=items[:count], training=items[count:] * repeats, is_text=is_text)

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:16]


def _distinct(texts: Iterable[str]) -> list[str]:
    """In order, and without the blank ones."""
    return list(dict.fromkeys(text for text in texts if text.strip()))


def _read(path: Pathlike) -> str:
    text = read_text(path, MAX_BYTES).strip()
    if not text:
        raise StrataError(f"{path} is empty")
    if "\0" in text:
        raise StrataError(f"{path} is not text: it has a NUL character")
    return text


def _passages(text: str) -> list[str]:
    """Cut between words, with all the white space kept. A short tail is joined on: it could be all that is held out."""
    passages = textwrap.wrap(
        text,
        _PASSAGE,
        expand_tabs=False,
        replace_whitespace=False,
        drop_whitespace=False,
        break_on_hyphens=False,
    )
    if len(passages[-1]) < _PASSAGE // 2:
        passages[-2:] = ["".join(passages[-2:])]
    return passages
