"""Reading what a person types or pastes."""

import contextlib
import sys
import termios
import tty
from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import Output, create_output
from prompt_toolkit.output.plain_text import PlainTextOutput
from prompt_toolkit.utils import is_dumb_terminal

from strata_jax.base.errors import for_stream


class Editor:
    """Its history is kept in memory only: messages reach the disk when the user saves them."""

    def __init__(self, output: Output) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(_break_line)  # Alt-Enter
        self._output, self._history = output, InMemoryHistory()
        self._messages: PromptSession[str] = PromptSession(
            "> ", history=self._history, key_bindings=keys, enable_suspend=True
        )

    def read(self) -> str:
        """Ctrl-C raises KeyboardInterrupt, and Ctrl-D raises EOFError."""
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
    """With no screen to draw on, the editor echoes characters as they are, those of a loaded message too."""

    def write(self, data: str) -> None:
        super().write(for_stream(data.replace("\r\n", "\n"), self.stdout))


@contextlib.contextmanager
def open_editor() -> Iterator[Editor]:
    """Between prompts too, the terminal keeps what is typed or pasted as it is, for the next one.

    In its usual mode it would cut a line at 4,095 bytes, and make a pasted line end look like Enter.
    """
    output = _DumbOutput(sys.stderr) if is_dumb_terminal() else create_output(always_prefer_tty=True)
    usual = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        _mark_pastes(output)
        with create_app_session(output=output):
            yield Editor(output)
    finally:
        output.disable_bracketed_paste()
        output.flush()
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


def _mark_pastes(output: Output) -> None:
    output.enable_bracketed_paste()
    output.flush()


def _break_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")
