"""The command `chat`. Only the person ends it: no mistake, interrupt or limit loses what was said."""

import contextlib
import functools
import itertools
import re
import signal
import sys
import termios
import tty
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import Output, create_output
from prompt_toolkit.output.plain_text import PlainTextOutput
from prompt_toolkit.utils import is_dumb_terminal

from strata_jax.api.chat import Chat
from strata_jax.api.options import Options
from strata_jax.api.result import Result, Step
from strata_jax.base.display import section
from strata_jax.base.errors import PromptTooLong, StrataError, for_stream, unknown
from strata_jax.base.notices import say, show_traceback
from strata_jax.cli import flags, input
from strata_jax.cli.output import Screen
from strata_jax.engine import Engine


class _Interrupts:
    """Handles Ctrl-C. People press it many times, and only the first may raise, or the rest would break the tidying."""

    def __init__(self) -> None:
        self._is_allowed = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Ignore Ctrl-C in this block, except where it is `allowed`."""
        usual = signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Let Ctrl-C raise KeyboardInterrupt in this block, once."""
        self._is_allowed = True
        try:
            yield
        finally:
            self._is_allowed = False

    def _handle(self, *_: object) -> None:
        if self._is_allowed:
            self._is_allowed = False
            raise KeyboardInterrupt


class _Editor:
    """The line editor. Its history is kept in memory only: messages reach the disk when the user saves them."""

    def __init__(self, output: Output) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(_break_line)  # Alt-Enter
        self._output, self._history = output, InMemoryHistory()
        self._messages: PromptSession[str] = PromptSession(
            "> ", history=self._history, key_bindings=keys, enable_suspend=True
        )

    def read(self) -> str:
        """Return the next message. Ctrl-C raises KeyboardInterrupt, and Ctrl-D raises EOFError."""
        return self._ask(self._messages)

    def confirm(self, question: str) -> bool:
        try:
            reply = self._ask(PromptSession(f"{question} [y/N] "))
        except EOFError:  # it ends the question, and not the conversation
            return False
        return reply.strip().lower() in ("y", "yes")

    def remember(self, messages: Iterable[str]) -> None:
        for message in messages:
            self._history.append_string(message)

    def _ask(self, session: PromptSession[str]) -> str:
        try:
            return session.prompt()
        finally:
            _mark_pastes(self._output)  # each prompt turns that off as it ends


class _DumbOutput(PlainTextOutput):
    """Spells out terminal codes, which an editor with no screen would echo as they are, even from a loaded message."""

    def write(self, data: str) -> None:
        super().write(for_stream(data.replace("\r\n", "\n"), self.stdout))


@contextlib.contextmanager
def open_editor() -> Iterator[_Editor]:
    """Yield an editor, with the terminal set to keep what is typed or pasted between prompts as it is.

    In its usual mode it would cut a line at 4,095 bytes, and make a pasted line end look like Enter.
    """
    output = _DumbOutput(sys.stderr) if is_dumb_terminal() else create_output(always_prefer_tty=True)
    usual = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        _mark_pastes(output)
        with create_app_session(output=output):
            yield _Editor(output)
    finally:
        output.disable_bracketed_paste()
        output.flush()
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


def _mark_pastes(output: Output) -> None:
    output.enable_bracketed_paste()
    output.flush()


def _break_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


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
    """A conversation with a person at a terminal, and its slash commands."""

    def __init__(
        self, engine: Engine, editor: _Editor, screen: Screen, system: str | None, options: Mapping[str, Any]
    ) -> None:
        self._engine, self._editor, self._screen = engine, editor, screen
        self._chat = engine.chat(system, **options)
        self._options = dict(options)  # from flags and /set; they override those of a loaded conversation
        self._commands = {
            "/save": _Command(self._save, "write the conversation", "FILE"),
            "/load": _Command(self._load, "go on with a saved one, in place of this one", "FILE"),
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
        interrupts = _Interrupts()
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
            self._chat.add_turn(text, answer)
            say("stopped; the answer so far is kept, and /undo forgets it")
        else:
            say("stopped before any answer; Up brings your message back")

    def _offer_to_drop(self, chat: Chat, text: str, then: str) -> bool:
        """Ask to go on with `chat` less its oldest turns, and return whether that was done."""
        count, total = chat.turns_to_drop(text), chat.count_turns()
        if not count:
            return False
        say(f"the context of {self._engine.effective.context} tokens is full")
        if not self._editor.confirm(f"Drop the oldest {count} of {total} turns, and {then}?"):
            say("nothing was dropped; /save keeps the conversation, for a run with a larger --context")
            return False
        self._chat = chat.without_oldest(count)
        return True

    def _save(self, path: str) -> None:
        self._chat.save(path)
        self._report(f"saved to {path}")

    def _load(self, path: str) -> None:
        self._chat = self._engine.load_chat(path).with_options(self._options)
        self._editor.remember(said["content"] for said in self._chat.messages if said["role"] == "user")
        self._report(f"loaded {path}")

    def _undo(self) -> None:
        if not len(self._chat):
            raise StrataError("there is nothing to undo")
        self._chat.rewind()
        self._report("undone")

    def _clear(self) -> None:
        self._chat = self._chat.without_oldest(self._chat.count_turns())
        self._report("cleared")

    def _set(self, setting: str) -> None:
        name, _, value = setting.partition(" ")
        option, value = flags.setting_name(name), value.strip()
        change = {option: flags.setting_value(option, value) if value else vars(Options()).get(option)}
        self._chat = self._chat.with_options(change)
        self._options |= change
        say(f"{name} is now {value or 'at its default'}")

    def _help(self) -> None:
        commands = {f"{name} {command.argument}": command.purpose for name, command in self._commands.items()}
        for title, rows in {"commands": commands, "keys": _KEYS}.items():
            print(section(title, [f"{name:<22}{purpose}" for name, purpose in rows.items()]), file=sys.stderr)

    def _report(self, done: str) -> None:
        say(f"{done}; the conversation has {self._chat.count_turns()} turn(s)")


def _noting(steps: Iterable[Step], seen: list[Step]) -> Iterator[Step]:
    for step in steps:
        seen.append(step)
        yield step


def _leave() -> None:
    raise EOFError


def converse(args: Any) -> None:
    """Hold a conversation with the person at the terminal, or with piped lines."""
    config, options = input.checked_settings(args)
    first = input.given_text(args)
    if input.is_typed():
        with open_editor() as editor, Engine(config) as engine:
            Session(engine, editor, Screen.of(args, can_set=True), args.system, options).run(first)
        return
    with Engine(config) as engine:
        chat, screen = engine.chat(args.system, **options), Screen.of(args)
        for line in itertools.chain([first] if first else [], input.piped_lines()):
            screen.show(chat.stream(line))
