"""A conversation with a person. Only they end it: no mistake, interrupt or limit loses what was said."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from strata_jax.api import chat_edits, llama_flags
from strata_jax.api.chat import Chat
from strata_jax.api.options import Options
from strata_jax.api.parser import section
from strata_jax.api.result import Result, Step
from strata_jax.base.errors import PromptTooLong, StrataError, unknown
from strata_jax.base.notes import say, show_traceback
from strata_jax.base.settings import key_name
from strata_jax.engine import Engine
from strata_jax.terminal.editor import Editor
from strata_jax.terminal.interrupts import Interrupts
from strata_jax.terminal.showing import Screen

_COMMAND = re.compile(r"(/\w*)(?: +(.*))?")  # so a path, or several lines, are a message
_KEYS = {
    "Enter": "send; pasted lines are one message",
    "Alt-Enter": "start a new line",
    "Up, Down, Ctrl-R": "bring back an earlier message",
    "Ctrl-C": "stop the answer, or clear the line",
    "Ctrl-D": "leave",
    "Space, then /": "begin a message with a slash",
}


class _Command(NamedTuple):
    run: Callable[..., None]
    purpose: str
    argument: str = ""


class Session:
    def __init__(
        self, engine: Engine, editor: Editor, screen: Screen, system: str | None, options: Mapping[str, Any]
    ) -> None:
        self._engine, self._editor, self._screen = engine, editor, screen
        self._chat = engine.chat(system, **options)
        self._options = dict(options)  # from flags and /set; they override those of a loaded conversation
        self._commands = {
            "/save": _Command(self._save, "write the conversation", "FOLDER"),
            "/load": _Command(self._load, "go on with a saved one, in place of this one", "FOLDER"),
            "/undo": _Command(self._undo, "forget the last message and its answer"),
            "/clear": _Command(self._clear, "forget all but the system prompt"),
            "/set": _Command(
                self._set, "as in /set max-tokens 4096; no value means the default", "OPTION [VALUE]"
            ),
            "/help": _Command(self._help, "show this"),
            "/exit": _Command(_leave, "leave"),
        }

    def run(self, first: str | None) -> None:
        say("type a message, or /help")
        interrupts = Interrupts()
        with interrupts.held(), contextlib.suppress(EOFError):
            for act in self._actions(first):
                try:
                    with interrupts.allowed():
                        act()
                except KeyboardInterrupt:
                    pass
                except StrataError as error:
                    say(f"error: {error}")
                except (EOFError, BrokenPipeError):  # the user, or the reader of the answers, has left
                    raise
                except Exception as error:  # such as a card that is out of memory
                    show_traceback(error)
                    say("that failed, but the conversation is kept")

    def _actions(self, first: str | None) -> Iterator[Callable[[], None]]:
        if first:
            self._editor.remember([first])
            yield functools.partial(self._send, first)
        while True:
            try:
                line = self._editor.read()
            except KeyboardInterrupt:
                say("to leave, press Ctrl-D")
            else:
                yield functools.partial(self._obey, line)

    def _obey(self, line: str) -> None:
        if match := _COMMAND.fullmatch(line.rstrip()):
            self._run_command(match[1].lower(), match[2])
        elif line.strip():
            self._send(line.strip())

    def _run_command(self, name: str, argument: str | None) -> None:
        if name not in self._commands:
            raise unknown("command", name, self._commands)
        command = self._commands[name]
        if bool(argument) != bool(command.argument):
            raise StrataError(f"write it as {name} {command.argument}".rstrip())
        command.run(*filter(None, [argument]))

    def _send(self, text: str) -> None:
        while True:
            before = self._chat.fork()
            try:
                result = self._answer(text)
            except PromptTooLong:
                if not self._offer_to_drop(before, text, "send this"):
                    raise
                continue
            if result.finish_reason != "context" or not self._offer_to_drop(before, text, "answer again"):
                return

    def _answer(self, text: str) -> Result:
        turns, shown = len(self._chat), list[Step]()
        try:
            with contextlib.closing(self._chat.stream(text)) as steps:
                return self._screen.show(_noting(steps, shown))
        except KeyboardInterrupt:
            print(flush=True)
            if len(self._chat) == turns:  # otherwise the answer was already whole
                self._keep_unfinished(text, shown)
            raise

    def _keep_unfinished(self, text: str, steps: list[Step]) -> None:
        if answer := "".join(step.text for step in steps).strip():
            chat_edits.add_turn(self._chat, text, answer)
            say("stopped; the answer so far is kept, and /undo forgets it")
        else:
            say("stopped before any answer; Up brings your message back")

    def _offer_to_drop(self, chat: Chat, text: str, then: str) -> bool:
        """Whether the conversation is now `chat` without its oldest turns."""
        count, total = chat_edits.turns_to_drop(chat, text), chat_edits.count_turns(chat)
        if not count:
            return False
        say(f"the context of {self._engine.effective.context} tokens is full")
        if not self._editor.confirm(f"Drop the oldest {count} of {total} turns, and {then}?"):
            say("nothing was dropped; /save keeps the conversation, for a run with a larger --context")
            return False
        self._chat = chat_edits.without_oldest(chat, count)
        return True

    def _save(self, folder: str) -> None:
        self._chat.save(folder)
        self._report(f"saved to {folder}")

    def _load(self, folder: str) -> None:
        self._chat = chat_edits.with_options(self._engine.load_chat(folder), self._options)
        self._editor.remember(said["content"] for said in self._chat.messages if said["role"] == "user")
        self._report(f"loaded {folder}")

    def _undo(self) -> None:
        if not len(self._chat):
            raise StrataError("there is nothing to undo")
        self._chat.rewind()
        self._report("undone")

    def _clear(self) -> None:
        self._chat = chat_edits.without_oldest(self._chat, chat_edits.count_turns(self._chat))
        self._report("cleared")

    def _set(self, setting: str) -> None:
        name, _, value = setting.partition(" ")
        flag, translate = llama_flags.meaning(name)
        option, value = key_name(flag.lstrip("-")), value.strip()
        change = {option: translate(value) if value else vars(Options()).get(option)}
        self._chat = chat_edits.with_options(self._chat, change)
        self._options |= change
        say(f"{name} is now {value or 'at its default'}")

    def _help(self) -> None:
        commands = {f"{name} {command.argument}": command.purpose for name, command in self._commands.items()}
        for title, rows in {"commands": commands, "keys": _KEYS}.items():
            print(section(title, [f"{name:<22}{purpose}" for name, purpose in rows.items()]), file=sys.stderr)

    def _report(self, done: str) -> None:
        say(f"{done}; the conversation has {chat_edits.count_turns(self._chat)} turn(s)")


def _noting(steps: Iterable[Step], seen: list[Step]) -> Iterator[Step]:
    for step in steps:
        seen.append(step)
        yield step


def _leave() -> None:
    raise EOFError
