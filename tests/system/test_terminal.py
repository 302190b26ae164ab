"""The commands as a person meets them, in a real pseudo-terminal."""

import contextlib
import os
import re
import subprocess
import sys
import termios
from unittest import mock

import pexpect
import pytest
from pexpect.fdpexpect import fdspawn

import strata_jax
from strata_jax.api.options import MAX_COUNT
from strata_jax.cli.output import Screen
from strata_jax.cli.session import Session
from tests.support import tiny
from tests.support.common import ROOT
from tests.support.saves import manifest_of

CONTEXT = 8192
UP, LEFT, BACKSPACE, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x7f", "\x1b\r", "\x03", "\x04"
MARKS_PASTES, PROMPTS = "\x1b[?2004h", "\x1b[?25l"  # the second hides the cursor, to draw
ANSWERED = r"generated at [^\n]*\n"


def pasted(text):
    """As a terminal sends it, once a program has asked it to mark pastes."""
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


@contextlib.contextmanager
def spawn(*args, term="xterm"):
    """pexpect's own would fork this process, with JAX's threads in it."""
    env = os.environ | {"TERM": term, "PROMPT_TOOLKIT_NO_CPR": "1"}  # nothing here reports the cursor
    env.pop("PYTHONPATH", None)  # CI has CUDA's plugin there, which logs that it finds no driver
    log_in = "import os, runpy; os.login_tty(0); runpy.run_module('strata_jax', run_name='__main__')"
    ours, theirs = os.openpty()
    command = [sys.executable, "-c", log_in, *map(str, args)]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=ROOT, env=env)
    os.close(theirs)
    with process, fdspawn(ours, encoding="utf-8", timeout=120, use_poll=True) as child:
        child.wait = process.wait
        try:
            yield child
        finally:
            process.kill()


class Person:
    def __init__(self, child, path):
        self.child, self.path = child, path

    def type(self, keys, until=ANSWERED):
        """At the next prompt. It returns all that was shown up to `until`."""
        self.child.expect_exact(PROMPTS)
        return self.send(keys, until)

    def send(self, keys, until=ANSWERED):
        # In pieces, with the echo read in between, since the terminal's buffers are small.
        for start in range(0, len(keys), 1000):
            self.child.send(keys[start : start + 1000])
            self.child.expect(["(?!)", pexpect.TIMEOUT], timeout=0)
        self.child.expect(until)
        return self.child.before + ("" if until is pexpect.EOF else self.child.after)

    def set(self, **options):
        for name, value in options.items():
            self.type(f"/set {name} {value}\r", "is now")

    def messages(self):
        self.type(f"/save {self.path}\r", "saved to")
        messages = []
        for turn in manifest_of(self.path)["turns"]:
            messages[turn["messages"]["kept"] :] = turn["messages"]["added"]
        return messages

    def said(self, role="user"):
        return [message["content"] for message in self.messages() if message["role"] == role]


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    path = tmp_path_factory.mktemp("terminal") / "model.gguf"
    return tiny.build(path, "llama", {"llama.context_length": CONTEXT})


@pytest.fixture(scope="module")
def running(roomy):
    with spawn("chat", "-m", roomy, "-c", CONTEXT, "-t", 1, "--system", "Be brief.") as child:
        yield child


@pytest.fixture
def person(running, tmp_path):
    """All share a process, and each begins with no turns, and with answers of five letters."""
    person = Person(running, tmp_path / "a chat")
    person.type("/clear\r", "cleared")
    person.set(max_tokens=100_000, thinking="false", regex="[P-Z]{5}")
    return person


def test_keys_edit_the_line_and_bring_back_earlier_ones(person):
    person.type(f"helo{LEFT}l\x05 wx{BACKSPACE}é\r")
    person.type(f"{UP}!\r")
    person.type(f"one{ALT_ENTER}two\r")
    assert person.said() == ["hello wé", "hello wé!", "one\ntwo"]


def test_pasted_lines_are_one_turn_and_a_long_line_is_whole(person):
    long = "".join(f"{number:05}." for number in range(1000))
    person.type(pasted("/undo\ntwo\n  three") + "\r")
    person.type(long + "\r")
    assert person.said() == ["/undo\ntwo\n  three", long]


def test_what_is_pasted_during_an_answer_waits_whole(person):
    person.set(regex="[P-Z]{1500}")
    shown = person.type("go\r", "[P-Z]{20}")
    assert shown.rfind(MARKS_PASTES) > shown.rfind("\x1b[?2004l")
    assert not termios.tcgetattr(person.child.child_fd)[3] & termios.ICANON
    person.send(pasted("x" * 4200 + "\ny") + "\r")
    person.child.expect(ANSWERED)
    assert person.said() == ["go", "x" * 4200 + "\ny"]


def test_ctrl_c_stops_only_the_answer(person):
    person.type("one\r")
    person.set(regex="[P-Z]{7000}")
    begun = re.search("[P-Z]{20}", person.type("two\r", "[P-Z]{20}"))[0]
    person.send(CTRL_C, "the answer so far is kept")
    person.set(regex="[P-Z]{5}")
    person.type(f"never sent{CTRL_C}", "press Ctrl-D")
    person.type("three\r")
    assert person.said() == ["one", "two", "three"]
    _, stopped, last = person.said("assistant")
    assert stopped.startswith(begun) and len(stopped) < 7000 and len(last) == 5


def test_many_presses_of_ctrl_c_lose_nothing(person):
    person.set(regex="[P-Z]{7000}")
    person.type("one\r", "[P-Z]{20}")
    for _ in range(100):
        person.child.send(CTRL_C)
        person.child.expect(["(?!)", pexpect.TIMEOUT], timeout=0.002)
    person.send("/set top-k 0\r", "is now")
    assert person.said() == ["one"]


def test_undo_clear_save_and_load(person, tmp_path):
    for text in ("one", "two", " /three"):
        person.type(f"{text}\r")
    whole = person.messages()
    assert [message["content"] for message in whole[1::2]] == ["one", "two", "/three"]
    person.type(f"/save {tmp_path}/kept\r", "3 turn")
    person.type("/UNDO\r", "2 turn")
    assert person.messages() == whole[:5]
    person.type("/clear\r", "0 turn")
    assert person.messages() == [{"role": "system", "content": "Be brief."}]
    person.set(regex="[0-9]{3}")
    person.type(f"/load {tmp_path}/kept\r", "3 turn")
    person.type("/undo\r", "2 turn")
    person.type("four\r")
    *earlier, _, answer = person.messages()
    assert earlier == whole[:5] and answer["content"].isdigit()  # what was set overrides what was saved


def test_help_and_mistakes_leave_the_conversation_as_it_is(person, tmp_path):
    assert "there is nothing to undo" in person.type("/undo\r", "error: .*\n")
    person.type("/usr/bin is a path\r")
    shown = person.type("/help\r", "with a slash")
    assert all(name in shown for name in ("/save", "/load", "/undo", "/clear", "Ctrl-C"))
    for line, error in {
        "/svae x": "did you mean '/save'",
        "/save": "write it as /save FILE",
        "/clear all": "write it as /clear",
        f"/load {tmp_path}": "not a saved conversation",
        f"/save {tmp_path}": "exists already",
        "/set max-tokens many": "must be an integer",
        "/set top-j": "unknown option",
    }.items():
        assert error in person.type(f"{line}\r", "error: .*\n")
    assert person.said() == ["/usr/bin is a path"]


def test_set_takes_the_names_of_llama_cpp_and_restores_defaults(person):
    person.set(temp=0.5, n=-1, regex="")
    person.messages()
    options = manifest_of(person.path)["options"]
    assert (options["temperature"], options["max_tokens"], options["regex"]) == (0.5, MAX_COUNT, None)
    person.set(temperature=0)


def test_an_error_that_nobody_foresaw_leaves_the_conversation(roomy, capsys, monkeypatch):
    editor, screen = mock.Mock(), Screen(as_json=False, is_chat=True, trace=None)
    editor.read.side_effect = ["/load locked", "/undo", EOFError]
    monkeypatch.setattr(strata_jax.Engine, "load_chat", mock.Mock(side_effect=PermissionError))
    with strata_jax.load(roomy, context=CONTEXT, cpu_workers=1) as engine:
        Session(engine, editor, screen, None, {"max_tokens": 2}).run("one")
    shown = capsys.readouterr().err
    assert "PermissionError" in shown and "undone; the conversation has 0 turn" in shown


def test_a_full_context_offers_to_drop_the_oldest_turns(person):
    a, b, c, d = (letter * size for letter, size in zip("ABCD", (3000, 3000, 1500, 2000), strict=True))
    for text in (a, b, c):
        person.type(pasted(text) + "\r")
    question = r"Drop the oldest 2 of 3 turns.*\[y/N\]"
    person.type(pasted(d) + "\r", question)
    person.send("\r", "nothing was dropped")
    assert person.said() == [a, b, c]
    assert "Drop" not in person.type(pasted("E" * CONTEXT) + "\r", "error: the prompt has")
    person.type(pasted(d) + "\r", question)
    person.send("y\r")
    assert person.said() == [c, d] and person.said("system") == ["Be brief."]
    person.type("/undo\r", "undone")
    assert person.said() == [c]


def test_an_answer_that_fills_the_context_can_be_made_again(person):
    person.type(pasted("A" * 7900) + "\r")
    person.set(regex="[P-Z]{400}")
    assert "the context filled up" in person.type("more\r", r"oldest 1 of 1 turns, and answer again")
    person.send("y\r")
    assert person.said() == ["more"] and len(person.said("assistant")[0]) == 400


def test_thinking_that_max_tokens_cuts_says_what_to_raise(person):
    person.set(thinking="true", max_tokens=8)
    shown = person.type("why?\r", "thinking-budget 4")
    assert "\x1b[2m" in shown and "while the model was still thinking" in shown
    assert "/set max-tokens 4096" in shown


def test_leaving_restores_the_terminal(roomy):
    flags = "-m", roomy, "-c", CONTEXT, "-t", 1, "-n", 3, "--temp", 0
    with spawn("chat", *flags, "a first message") as child:
        child.expect("3 generated")
        Person(child, None).type(CTRL_D, pexpect.EOF)
        assert child.before.rfind("\x1b[?2004l") > child.before.rfind(MARKS_PASTES)
        assert termios.tcgetattr(child.child_fd)[3] & termios.ICANON
        assert child.wait() == 0


def test_a_dumb_terminal_gets_no_codes(roomy):
    with spawn("chat", "-m", roomy, "-c", CONTEXT, "-t", 1, "--regex", "[P-Z]{5}", term="dumb") as child:
        child.expect_exact("> ")
        shown = child.before + Person(child, None).send("hello\r")
        assert "5 generated" in shown and "\x1b" not in shown
