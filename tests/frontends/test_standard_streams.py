"""The commands' standard streams: what a terminal is shown, and what is taken from a pipe."""

import contextlib
import io
import logging
import os
import re
import socket
import subprocess
import sys
import tty
from pathlib import Path
from unittest import mock

import pytest
from absl import logging as absl_logging
from hypothesis import given
from hypothesis import strategies as st
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from strata_jax import StrataError, chat, generate, plan
from strata_jax.cli import flags, input, session
from strata_jax.cli.output import Screen
from strata_jax.cli.session import Session

CODES = "\x1b[2J\x1b]52;c;aGk=\x07\x9b2J\r\x08\x7f\té\n"
SPELLED = "\\x1b[2J\\x1b]52;c;aGk=\\x07\\x9b2J\\r\\x08\\x7f\té\n"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@contextlib.contextmanager
def streams(out=Terminal, err=Terminal, term="dumb"):
    with (
        contextlib.redirect_stdout(out()) as stdout,
        contextlib.redirect_stderr(err()) as stderr,
        mock.patch.dict(os.environ, TERM=term),
    ):
        yield stdout, stderr


def show(thinking, answer):
    """A step for each piece."""
    steps = [mock.Mock(thinking=piece, text="") for piece in thinking]
    steps += [mock.Mock(thinking="", text=piece) for piece in answer]
    with mock.patch.object(Screen, "_conclude"):
        Screen(as_json=False, is_chat=True, trace=None).show(steps)


@pytest.mark.parametrize("out", [Terminal, io.StringIO])
@pytest.mark.parametrize("err", [Terminal, io.StringIO])
def test_each_stream_gets_codes_as_text_only_if_it_is_a_terminal(out, err):
    with streams(out, err) as (stdout, stderr):
        show(CODES, CODES)
    assert stdout.getvalue() == (SPELLED if out is Terminal else CODES)
    assert stderr.getvalue() == (SPELLED + "\n" if err is Terminal else CODES)


@given(st.lists(st.text(st.characters(max_codepoint=0xFF), min_size=1), min_size=1))
def test_the_only_codes_on_a_terminal_are_our_own(pieces):
    with streams(term="xterm") as (stdout, stderr):
        show(pieces, pieces)
    assert not CONTROL.search(stdout.getvalue())
    assert re.sub("\x1b\\[22?m", "", stderr.getvalue()) == stdout.getvalue() + "\n"


def test_a_traceback_in_a_chat_shows_codes_as_text():
    engine, keys = mock.Mock(), mock.Mock()
    engine.load_chat.side_effect, keys.read.side_effect = RuntimeError(CODES), ["/load x", EOFError]
    with streams() as (_, stderr):
        Session(engine, keys, mock.Mock(), None, {}).run(None)
    assert f"RuntimeError: {SPELLED}" in stderr.getvalue()


def test_a_commands_log_and_last_traceback_show_codes_as_text(monkeypatch):
    handler = absl_logging.get_absl_handler()
    monkeypatch.setattr(handler.python_handler, "formatter", handler.python_handler.formatter)
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    monkeypatch.setattr(flags.app, "run", mock.Mock())  # it would take over this process's logging
    with streams() as (_, stderr):
        flags.run(print, generate._parser())
        sys.excepthook(RuntimeError, RuntimeError(CODES), None)
        logged = handler.format(logging.LogRecord("library", logging.WARNING, "", 0, CODES, (), None))
    assert f"RuntimeError: {SPELLED}" in stderr.getvalue() and logged.endswith(SPELLED)


def test_a_plan_shows_codes_as_text(monkeypatch):
    monkeypatch.setattr(plan, "forecast", mock.Mock())
    monkeypatch.setattr(plan.report, "as_text", lambda _: CODES)
    with streams() as (stdout, _):
        plan._main(plan._parser().parse_args([]))
    assert stdout.getvalue() == SPELLED + "\n"


@pytest.mark.parametrize("term", ["dumb", "xterm"])
def test_a_loaded_message_that_is_brought_back_shows_codes_as_text(term, monkeypatch):
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    with open(theirs, "w", encoding="utf-8") as device, create_pipe_input() as keys:
        for name in ("stdin", "stdout", "stderr"):
            monkeypatch.setattr(sys, name, device)
        monkeypatch.setenv("TERM", term)
        monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
        with create_app_session(input=keys), session.open_editor() as opened:
            opened.remember(["\x1b[2J\x9b!"])
            load = opened._history.load

            async def load_and_then_type():
                async for item in load():
                    yield item
                keys.send_text("\x1b[A\x7f\r")  # Up, Backspace, Enter

            opened._history.load = load_and_then_type
            assert opened.read() == "\x1b[2J\x9b"
        shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert "\x1b[2J" not in shown and "\x9b" not in shown


@pytest.fixture
def prompt(monkeypatch):
    """The prompt that `generate` takes, with a file descriptor as its standard input."""

    def prompt(descriptor, *words):
        with open(descriptor, closefd=False) as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            return input.only_prompt(generate._parser().parse_args(list(map(str, words))))

    return prompt


@pytest.fixture
def pipe():
    """Makes one that holds some bytes. Returns the end that is read."""
    with contextlib.ExitStack() as stack:

        def pipe(data, *, stays_open=False):
            source, sink = os.pipe()
            stack.callback(os.close, source)
            os.write(sink, data)
            stack.callback(os.close, sink) if stays_open else os.close(sink)
            return source

        yield pipe


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("strata_jax.cli.input._PATIENCE_S", 0.01)


def test_piped_text_goes_before_the_prompt(prompt, pipe, tmp_path, capsys):
    (question := tmp_path / "question").write_text("Sum up.\n")
    for words in (["Sum up."], ["--prompt", "Sum up."], ["--prompt-file", question]):
        assert prompt(pipe(b"one\r\ntwo\r\n"), *words) == "one\ntwo\n\nSum up."
        assert "read 8 characters from standard input" in capsys.readouterr().err
    assert prompt(pipe(b"one\n"), "--raw", "two") == "one\ntwo"
    with question.open() as file:
        assert prompt(file.fileno(), "Why?") == "Sum up.\n\nWhy?"
    ours, theirs = socket.socketpair()  # as Node's and ssh's pipes are
    with ours, theirs:
        ours.sendall(b"one")
        ours.shutdown(socket.SHUT_WR)
        assert prompt(theirs.fileno(), "two") == "one\n\ntwo"


def test_piped_text_is_refused_beside_ids_or_if_it_is_not_text(prompt, pipe):
    with pytest.raises(StrataError, match="piped text cannot go with them"):
        prompt(pipe(b"one"), "--prompt-ids", "1,2")
    with pytest.raises(StrataError, match="NUL"):
        prompt(pipe(b"\0"), "two")


def test_an_input_with_no_text_adds_nothing(prompt, pipe, capsys):
    assert prompt(pipe(b""), "hi") == prompt(pipe(b"\n"), "hi") == "hi"
    assert prompt(pipe(b""), "--prompt-ids", "1,2") == [1, 2]
    with open(os.devnull, "w") as of_nohup:
        assert prompt(of_nohup.fileno(), "hi") == "hi"
    assert not capsys.readouterr().err


def test_a_prompt_file_that_is_standard_input_is_read_once(prompt, tmp_path):
    (path := tmp_path / "question").write_text("hi")
    with path.open() as file:
        assert prompt(file.fileno(), "--prompt-file", f"/dev/fd/{file.fileno()}") == "hi"


def test_a_loop_keeps_the_rest_of_its_file(prompt, tmp_path, capsys):
    (path := tmp_path / "questions").write_text("one\ntwo\n")
    with path.open("rb", buffering=0) as file:
        assert [prompt(file.fileno(), line.decode().strip()) for line in file] == ["one", "two"]
    assert capsys.readouterr().err.count("left alone") == 1


@pytest.mark.usefixtures("impatient")
def test_a_pipe_that_our_starter_holds_open_is_not_waited_for(prompt, pipe, capsys):
    assert prompt(pipe(b"", stays_open=True), "hi") == "hi"
    assert "left alone" in capsys.readouterr().err


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="only Linux tells who writes to a pipe")
@pytest.mark.usefixtures("impatient")
def test_a_slow_command_in_a_pipeline_is_waited_for(prompt, monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as slow:

        def write_at_last(notice):
            if "waiting" in notice:
                slow.stdin.write(b"one")
                slow.stdin.close()

        monkeypatch.setattr("strata_jax.cli.input.say", write_at_last)
        assert prompt(slow.stdout.fileno(), "two") == "one\n\ntwo"


def test_a_chat_has_its_first_message_and_then_the_piped_turns(pipe, monkeypatch):
    monkeypatch.setattr(session, "Engine", engine := mock.MagicMock())
    monkeypatch.setattr(Screen, "show", mock.Mock())
    with open(pipe(b"two\nthree\n"), closefd=False) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        session.converse(chat._parser().parse_args(["one"]))
    turns = engine().__enter__().chat().stream.call_args_list
    assert turns == [mock.call("one"), mock.call("two"), mock.call("three")]
