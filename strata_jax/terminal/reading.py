"""Prompts from the command line, from files and from pipes."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any

from strata_jax.api.spellings import refuse_model
from strata_jax.base import files
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import say
from strata_jax.base.quoting import brief
from strata_jax.base.settings import Listed, between, parse
from strata_jax.terminal import pipes

_EXAMPLE = "Explain in two sentences what a mixture-of-experts model is."
_Ids = Listed[Annotated[int, between(-(2**31), 2**31)]]  # the engine holds them to the vocabulary


def is_typed() -> bool:
    """Whether standard input is a terminal. It is None if it was closed."""
    return sys.stdin is not None and sys.stdin.isatty()


def given_text(args: Any) -> str | None:
    """The prompt that the command line has, or names the file of."""
    refuse_model(args.plain_prompt or "")
    has_flag = any(given is not None for given in (args.prompt, args.prompt_file, args.prompt_ids))
    if has_flag and args.plain_prompt is not None:
        raise StrataError(
            f"{brief(args.plain_prompt)} would be a second prompt; put quotes round a value that has spaces"
        )
    if args.prompt_file is not None:
        return _whole_file(files.read_text(args.prompt_file), args)
    text = args.plain_prompt if args.prompt is None else args.prompt
    return None if text is None else _checked(text, args)


def only_prompt(args: Any) -> str | list[int]:
    """Piped text and then the given prompt; or whichever of them there is; or else an example."""
    if (text := given_text(args)) is not None:
        piped = _piped_beside(args)
        if not piped.strip():
            return text
        # In a shell's `while read` loop, this is all that shows where the other lines went.
        say(f"read {len(piped):,} characters from standard input, and put them before the prompt")
        return _whole_file(piped, args) + ("" if args.raw else "\n\n") + text
    if args.prompt_ids is not None:
        ids = _ids(args.prompt_ids)
        if _piped_beside(args).strip():
            raise StrataError("--prompt-ids are used as they are, so piped text cannot go with them")
        return ids
    if sys.stdin is not None and not is_typed() and (piped := _all_input()):
        return _whole_file(piped, args)
    say(f"no prompt was given, so here is an example: {_EXAMPLE}")
    return _EXAMPLE


def piped_lines() -> Iterator[str]:
    while sys.stdin and (line := sys.stdin.buffer.readline(files.MAX_TEXT_BYTES + 1)):
        if text := files.text_from(line, "standard input").strip():
            yield _textual(text)


def _piped_beside(args: Any) -> str:
    return _all_input() if pipes.has_input_for_us(args.prompt_file) else ""


def _all_input() -> str:
    return files.text_from(sys.stdin.buffer.read(files.MAX_TEXT_BYTES + 1), "standard input")


def _ids(text: str) -> list[int]:
    try:
        return list(parse("prompt_ids", _Ids, text))
    except StrataError:
        raise StrataError(f"prompt_ids must be integers with commas between, not {brief(text)}") from None


def _whole_file(text: str, args: Any) -> str:
    """A file's last line end is not part of a message."""
    return _checked(text if args.raw else text.rstrip("\n"), args)


def _checked(text: str, args: Any) -> str:
    if not (text if args.raw else text.strip()):
        raise StrataError("the prompt is empty")
    return _textual(text)


def _textual(text: str) -> str:
    if "\0" in text:  # a binary file, or UTF-16 with no mark
        raise StrataError("the prompt has NUL characters, so it is not text; save it as UTF-8")
    return text
