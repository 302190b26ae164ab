import faulthandler
import io
import json
import logging
import sys

import pytest

from strata_jax import Config, ExpertProfile, StrataError, chat, generate
from strata_jax.cli import flags, session
from tests.support.common import command

FLAGS = ["--context", "128", "--prefill_chunk", "16", "--max_tokens", "12", "--ignore_eos"]


@pytest.fixture
def cli(model, capsys):
    """The command's own parser and main, without a process of its own."""

    def run(*args):
        generate._main(
            generate._parser().parse_args(["--model", str(model("granitemoe")), *FLAGS, *map(str, args)])
        )
        return capsys.readouterr()

    return run


@pytest.fixture
def run(model, monkeypatch):
    """Runs a command as its module does, in an ASCII locale. Returns the exit status and the output."""

    def run(main, parser, *args, stdin=b""):
        out = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(logging.root, "handlers", [])  # absl takes over the process's logging
            patch.setattr(logging.root, "level", logging.root.level)
            patch.setattr(faulthandler, "enable", lambda: None)  # it would turn pytest's to a closed stream
            patch.setattr(sys, "excepthook", sys.excepthook)
            patch.setattr(sys, "argv", ["command", "-m", str(model("granitemoe")), *FLAGS, *args])
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
            patch.setattr(sys, "stdout", out)
            flags.run(main, parser)
        return ended.value.code or 0, out.buffer.getvalue().decode()

    return run


def test_p4x3_runs_on_three_virtual_devices(model, load):
    code, out, err = command(
        "strata_jax.generate",
        "--config",
        "p4x3.yaml",
        "--model",
        model("granitemoe"),
        *FLAGS,
        "--json",
        stdin=b"hi\r\n",
    )
    assert code == 0, err
    result = json.loads(out)
    assert list(result) == [
        "text",
        "token_ids",
        "prompt_tokens",
        "reused_tokens",
        "finish_reason",
        "timings",
        "requested",
        "effective",
        "counters",
        "answer",
        "tool_calls",
        "seed",
        "top_logprobs",
        "warnings",
    ]
    assert result["token_ids"] == load("granitemoe").generate("hi", max_tokens=12, ignore_eos=True).token_ids
    assert result["timings"].keys() == {
        "load_s",
        "compile_s",
        "queue_s",
        "prefill_s",
        "decode_s",
        "total_s",
        "disk_wait_s",
        "prefill_tok_s",
        "decode_tok_s",
    }
    effective = result["effective"]
    assert effective.keys() >= Config().to_dict().keys() == result["requested"].keys()
    assert "auto" not in effective.values()
    assert (effective["split"], effective["devices"], effective["kernels"]) == ([2, 3], [0, 1, 2], "native")
    notice, summary = err.splitlines()
    assert "no GPU" in notice and effective["notes"][0] in notice and "12 generated" in summary


def test_a_mistake_is_one_line_and_no_traceback(run, capsys):
    assert run(generate._main, generate._parser(), "--temprature", "1") == (1, "")
    assert capsys.readouterr().err == (
        "strata-jax: error: unknown flag '--temprature'; did you mean '--temperature'?\n"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_files(cli, tmp_path, encoding):
    (path := tmp_path / "p.txt").write_bytes("é one\r\ntwo\r\n".encode(encoding))
    assert cli("--prompt_file", path).out == cli("--prompt", "é one\ntwo").out != cli("--prompt", "other").out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--prompt", " "], "the prompt is empty"),
        (["--prompt_ids", "1,320"], "id 320 is outside the vocabulary, 0 to 319"),
        (["--prompt_ids", "1,x"], "integers with commas"),
        (["--prompt", "a", "--prompt_ids", "1"], "not allowed with"),
        (["--prompt", "two", "words"], "put quotes"),
        (["--prompt_file", "/no/such/file"], "cannot read"),
        (["--prompt", "a", "--split", "2,9"], "within 1 to 3"),
        (["--prompt", "a", "--config", "p4x3.yaml", "--strict"], "no GPU was found"),
        (["--prompt", "a", "--trace", "t.txt"], "trace must end in"),
        (["--system", "s", "--raw"], "need the chat template"),
        (["other.GGUF"], "looks like a model; put -m before it"),
        (["hi", "hf://org/repo"], "looks like a model"),
        (["--json=maybe"], "ignored explicit argument"),
        (["one", "--prompt_file", "f"], "a second prompt"),
    ],
)
def test_mistakes(cli, args, message):
    with pytest.raises(StrataError, match=message):
        cli(*args)


def test_traces_and_profiles(cli, tmp_path):
    for trace in ("t.json", "t.png"):
        cli(
            "--prompt_ids",
            "1,2,3",
            "--devices",
            2,
            "--trace",
            tmp_path / trace,
            "--record_profile",
            tmp_path / "p.json",
        )
    assert ExpertProfile.read(tmp_path / "p.json").counts.sum(axis=1).tolist() == [2 * 15 * 3] * 4
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {(e["tid"], e["name"]) for e in events if e["ph"] == "X"} >= {(0, "prefill"), (1, "window")}
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")


def test_chat_reads_a_turn_from_each_line(run):
    code, out = run(session.converse, chat._parser(), "--json", stdin=b"one\n\ntwo\n")
    first, second = map(json.loads, out.splitlines())
    assert code == 0 and first["reused_tokens"] == 0 < second["reused_tokens"]


def test_text_that_the_locale_lacks_is_escaped(run):
    code, out = run(generate._main, generate._parser(), "hi", "--temperature", "100", "-n", "40")
    assert code == 0 and "\\ufffd" in out


def test_a_plain_argument_is_the_prompt(cli):
    assert cli("hi", "-n", 5).out == cli("--prompt", "hi", "--max_tokens", 5).out != cli("ho", "-n", 5).out


def test_a_context_of_0_is_the_models_own(cli):
    asked, cut = (json.loads(cli("hi", "--json", "-c", size).out)["effective"] for size in (0, 99_999))
    assert asked["context"] == cut["context"] and not asked["notes"] and cut["notes"]


def test_thinking_that_a_limit_cuts_says_what_to_raise(cli):
    advice = cli("why?", "--thinking").err.splitlines()[-1]
    assert "max_tokens (12) cut the answer short while the model was still thinking" in advice
    assert "--max-tokens 4096" in advice and "--thinking-budget 6" in advice
    assert "max_tokens (12) cut the answer short;" in cli("why?", "--thinking", "--thinking-budget", 4).err
    assert "raise --context" in cli("why?" * 25, "--thinking").err
    assert "raise" not in cli("why?", "--no-thinking").err
