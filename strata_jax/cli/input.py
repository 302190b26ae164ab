"""What `generate` and `chat` take: their flags, and prompts from the command line, files and pipes."""

import contextlib
import os
import select
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import psutil

from strata_jax.api.options import Options
from strata_jax.base import files
from strata_jax.base.errors import StrataError, brief
from strata_jax.base.notices import say
from strata_jax.base.settings import Listed, between, expecting, parse
from strata_jax.cli import flags
from strata_jax.cli.output import check_outputs
from strata_jax.config import Config

_EXAMPLE = "Explain in two sentences what a mixture-of-experts model is."
_PATIENCE_S = 2.0  # with a silent pipe
# The engine holds them to the vocabulary.
_Ids = Annotated[Listed[Annotated[int, between(-(2**31), 2**31)]], expecting("integers with commas between")]


def add_flags(parser: flags.Parser, *, for_chat: bool) -> None:
    purpose = "the first message" if for_chat else "piped text goes before it; with neither, an example"
    inputs, outputs = parser.group("input"), parser.group("output")
    prompt = inputs.add_mutually_exclusive_group()
    parser.add_argument("plain_prompt", nargs="?", metavar="PROMPT", help=purpose, group=inputs)
    parser.add_argument("--prompt", metavar="TEXT", help="the same, as a flag", group=prompt)
    parser.add_argument("--prompt-file", metavar="FILE", help="UTF-8 text, up to 64 MiB", group=prompt)
    parser.add_argument("--system", metavar="TEXT", help="a system prompt", group=inputs)
    parser.add_switch("json", "print only the result, as JSON", outputs)
    help = "write the timeline: .json for Perfetto, or a .png, .svg or .pdf"
    parser.add_argument("--trace", metavar="FILE", help=help, group=outputs)
    parser.set_defaults(chat=for_chat, prompt_ids=None, record_profile=None)
    if not for_chat:
        parser.add_argument("--prompt-ids", metavar="1,2,3", help="token ids, used as they are", group=prompt)
        help = "add this request's experts to a profile"
        parser.add_argument("--record-profile", metavar="FILE", help=help, group=outputs)
    parser.group("model")  # so that the help has it before the options
    parser.add_settings(Options)
    parser.add_config()
    parser.usage = f"{parser.usage} [PROMPT]"


def checked_settings(args: Any) -> tuple[Config, dict[str, Any]]:
    """Return the config and the given options. Every mistake that can be is found before the model loads."""
    config, options = flags.config_from(args), flags.given(args, Options)
    Options(**options)
    if (args.chat or args.system) and (args.raw or args.prompt_ids is not None):
        raise StrataError("chat and --system need the chat template, so they exclude --raw and --prompt-ids")
    check_outputs(args, config)
    return config, options


def is_typed() -> bool:
    """Say whether standard input is a terminal."""
    return sys.stdin is not None and sys.stdin.isatty()  # it is None if it was closed


def given_text(args: Any) -> str | None:
    """Return the prompt that the command line has, or names the file of."""
    flags.refuse_model(args.plain_prompt or "")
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
    """Return piped text and then the given prompt; or whichever of them there is; or else an example."""
    if (text := given_text(args)) is not None:
        piped = _piped_beside(args)
        if not piped.strip():
            return text
        # In a shell's `while read` loop, this is all that shows where the other lines went.
        say(f"read {len(piped):,} characters from standard input, and put them before the prompt")
        return _whole_file(piped, args) + ("" if args.raw else "\n\n") + text
    if args.prompt_ids is not None:
        ids = list(parse("prompt_ids", _Ids, args.prompt_ids))
        if _piped_beside(args).strip():
            raise StrataError("--prompt-ids are used as they are, so piped text cannot go with them")
        return ids
    if sys.stdin is not None and not is_typed() and (piped := _all_input()):
        return _whole_file(piped, args)
    say(f"no prompt was given, so here is an example: {_EXAMPLE}")
    return _EXAMPLE


def piped_lines() -> Iterator[str]:
    """Yield each line of standard input that has text."""
    while sys.stdin and (line := sys.stdin.buffer.readline(files.MAX_TEXT_BYTES + 1)):
        if text := files.text_from(line, "standard input").strip():
            yield _textual(text)


def _whole_file(text: str, args: Any) -> str:
    """Return a file's text as a prompt. Its last line end is not part of a message."""
    return _checked(text if args.raw else text.rstrip("\n"), args)


def _checked(text: str, args: Any) -> str:
    if not (text if args.raw else text.strip()):
        raise StrataError("the prompt is empty")
    return _textual(text)


def _textual(text: str) -> str:
    if "\0" in text:  # a binary file, or UTF-16 with no mark
        raise StrataError("the prompt has NUL characters, so it is not text; save it as UTF-8")
    return text


def _all_input() -> str:
    return files.text_from(sys.stdin.buffer.read(files.MAX_TEXT_BYTES + 1), "standard input")


def _piped_beside(args: Any) -> str:
    """Return the text that was piped to a command that has a prompt already. It may wait a little.

    A standard input that was only inherited gives no text. A program that starts us often leaves a pipe open and
    never writes to it, and reading that would wait for ever.
    """
    try:
        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
    except (AttributeError, OSError, ValueError):  # it is closed
        return ""
    file = args.prompt_file
    if file and os.path.exists(file) and os.path.samestat(os.stat(file), status):
        return ""  # it has been read, as /dev/stdin
    if stat.S_ISREG(status.st_mode):
        return _all_input() if _is_unread(descriptor, status.st_size) else ""
    if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
        return _all_input() if _is_written(descriptor) else ""
    return ""  # a terminal, or the device that nohup leaves, which cannot be read


def _is_unread(descriptor: int, size: int) -> bool:
    """Say whether a file is at its start. In `while read ...; done < file`, the rest of the file is the loop's."""
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    if 0 < position < size:
        say("standard input is left alone, since another program is part of the way through that file")
    return position == 0


def _is_written(descriptor: int) -> bool:
    """Say whether a pipe has text or will have some."""
    if _is_ready(descriptor, _PATIENCE_S):
        return True
    if _comes_from_a_pipeline(descriptor):
        say("waiting for the text on standard input")
        return True
    if _is_ready(descriptor, 0):  # its writer ended while we looked for it
        return True
    say(f"standard input is left alone, since it was silent for {_PATIENCE_S:g} s")
    return False


def _is_ready(descriptor: int, timeout: float) -> bool:
    """Say whether a pipe has bytes, or has ended."""
    return bool(select.select([descriptor], [], [], timeout)[0])


def _comes_from_a_pipeline(descriptor: int) -> bool:
    """Say whether a command beside this one holds the other end, as in `slow | strata-jax`. Only Linux tells.

    If a program that started us holds it, that program is most likely waiting for us to end.
    """
    try:
        pipe = os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return False
    writers = {pid for pid in psutil.pids() if _writes_to(pid, pipe)}
    lineage = [os.getpid(), *(parent.pid for parent in psutil.Process().parents())]
    return bool(writers) and writers.isdisjoint(lineage)


def _writes_to(pid: int, pipe: str) -> bool:
    with contextlib.suppress(OSError):  # it is another user's, or has ended
        for link in Path(f"/proc/{pid}/fd").iterdir():  # psutil lists no pipes
            with contextlib.suppress(OSError):  # it was closed meanwhile
                # A link's own mode says how its file was opened.
                if os.readlink(link) == pipe and link.lstat().st_mode & stat.S_IWUSR:
                    return True
    return False
