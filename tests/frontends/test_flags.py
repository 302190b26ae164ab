"""The `strata-jax` command, and the ways to spell a flag."""

import dataclasses
import functools
import importlib
import re
import shlex
import sys

import pytest
from absl.testing import flagsaver

import strata_jax
from strata_jax import Config, StrataError, generate
from strata_jax.__main__ import _COMMANDS, main
from strata_jax.api.options import Options
from strata_jax.base.settings import Boolean, MaybeBoolean, key_name
from strata_jax.cli import flags
from strata_jax.config import shipped_files


@functools.cache
def parser_of(command):
    return importlib.import_module(f"strata_jax.{key_name(command)}")._parser()


def parsed(*words, command="generate"):
    values = vars(parser_of(command).parse_args(words))
    given = {key: value for key, value in values.items() if value is not None and key != "chat"}
    return {key: flags.setting_value(key, value) for key, value in given.items()}


@pytest.fixture
def strata(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["strata-jax", *words])
        main()
        return capsys.readouterr().out

    return run


def test_the_version_and_the_commands(strata, capsys):
    assert strata("--version") == f"strata-jax {strata_jax.__version__}\n"
    assert strata() == strata("--help") and all(f"\n  {name} " in strata() for name in _COMMANDS)
    with pytest.raises(SystemExit, match="1"):
        strata("genrate")
    assert (
        capsys.readouterr().err == "strata-jax: error: unknown command 'genrate'; did you mean 'generate'?\n"
    )


@pytest.mark.parametrize("command", _COMMANDS)
def test_each_help_has_examples_that_parse(command):
    parser = parser_of(command)
    assert parser.prog == f"strata-jax {command}"
    examples = re.findall(rf"^  strata-jax {command} (.*)", parser.format_help(), re.MULTILINE)
    assert examples
    for example in examples:
        flags.config_from(parser.parse_args(shlex.split(example)))


def test_the_help_is_grouped_and_lists_the_shipped_configs():
    help = generate._parser().format_help()
    ungrouped = re.search(r"\noptions:\n(.*?)\n\n", help, re.DOTALL)[1]
    assert re.findall(r"--\w+", ungrouped) == ["--help", "--helpfull", "--version"]
    assert re.search(r"\nlength:\n  -n( X)?, --max-tokens X ", help) and "--max_tokens" not in help
    assert all(re.search(rf"\n  {name} +\w", help) for name in shipped_files())


def test_every_setting_has_both_spellings():
    fields = [field for kind in (Config, Options) for field in dataclasses.fields(kind) if field.metadata]
    for field in fields:
        under, hyphen = f"--{field.name}", f"--{field.name.replace('_', '-')}"
        if field.type in (Boolean, MaybeBoolean):
            assert parsed(under) == parsed(hyphen) == {field.name: True}
            assert parsed(f"--no_{under[2:]}") == parsed(f"--no-{hyphen[2:]}") == {field.name: False}
        else:
            assert parsed(under, "1") == parsed(hyphen, "1") == parsed(f"{hyphen}=1") == parsed(f"{under}=1")
            assert list(parsed(under, "1")) == [field.name]


@pytest.mark.parametrize(
    ("words", "meaning"),
    [
        (["-m", "a_b-c.gguf", "-p", "x_y"], {"model": "a_b-c.gguf", "prompt": "x_y"}),
        (["-n", "9", "-c", "64", "-t", "2"], {"max_tokens": "9", "context": "64", "cpu_workers": "2"}),
        (["-n9", "--ctx_size=64", "--temp", ".5"], {"max_tokens": "9", "context": "64", "temperature": ".5"}),
        (
            ["-n", "-1", "-t", "-1", "-s", "-1"],
            {"max_tokens": str(2**31), "cpu_workers": "auto", "seed": "-1"},
        ),
        (["-hf", "org/repo:Q4_K_M"], {"model": "hf://org/repo:Q4_K_M"}),
        (["-hf", "hf://org/repo"], {"model": "hf://org/repo"}),
        (["--json", "a prompt", "--no-raw"], {"json": True, "plain_prompt": "a prompt", "raw": False}),
        (["--prompt=-more text", "-sys", ""], {"prompt": "-more text", "system": ""}),
        (["--prompt", "- a list", "--stop=---"], {"prompt": "- a list", "stop": ["---"]}),
        (["--undefok=other", "--other=1"], {}),
        (["--prompt=--max-tokens"], {"prompt": "--max-tokens"}),
        (["-n", "1", "--", "-ngl"], {"max_tokens": "1", "plain_prompt": "-ngl"}),
    ],
)
def test_spellings(words, meaning):
    assert parsed(*words) == meaning


def test_a_file_of_flags_takes_every_spelling(tmp_path):
    (tmp_path / "flags").write_text("--max-tokens=3\n--top_k=2\n--temp=1\n")
    assert parsed(f"--flagfile={tmp_path}/flags") == {"max_tokens": "3", "top_k": "2", "temperature": "1"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-v"], "expected one argument"),
        (["-v", "Name a river."], "--verbosity=Name a river"),
        (["--stderrthreshold=loud"], "--stderrthreshold must be one of"),
        (["--logger_levels=jax"], "--logger_levels=jax"),
        (["--logger_levels=jax:LOUD"], "LOUD"),
        (["--profile_file=/no/such/file"], "cannot write the --profile_file"),
        (["--profile_file=."], "cannot write the --profile_file"),
        (["--flagfile"], "cannot use --flagfile"),
        (["--flagfile=/no/such/file"], "cannot use --flagfile"),
        ([f"--flagfile={sys.executable}"], "cannot use --flagfile"),
        (["--pdb=maybe"], "--pdb"),
    ],
)
def test_a_mistake_in_one_of_absls_flags_is_one_line(words, cause):
    with flagsaver.flagsaver(), pytest.raises(StrataError, match=cause):
        parsed(*words)


def test_the_other_commands_take_the_short_flags_that_they_have_a_use_for():
    assert parsed("-m", "x", "-n", "5", command="serve") == {"model": "x", "max_tokens": "5"}
    assert parsed("-hf", "a/b", "--output", "o", command="convert") == {"model": "hf://a/b", "output": "o"}
    with pytest.raises(StrataError, match="unknown flag '-p'; see strata-jax serve --help"):
        parsed("-p", "8000", command="serve")


@pytest.mark.parametrize("flag", ["-ngl", "-cb", "-fa", "-md", "-sm", "-ts", "-pp", "--mlock", "--jinja"])
def test_a_flag_of_llama_cpp_that_we_lack_is_never_misread(flag):
    with pytest.raises(StrataError, match=f"^unknown flag '{flag}'"):
        parsed(flag, "-c", "64", "-m", "x")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--temper", "1"], "unknown flag '--temper'; did you mean '--temperature'?"),
        (["--max_token=1"], "unknown flag '--max_token'; did you mean '--max-tokens'?"),
        (["-model", "x"], "unknown flag '-model'; did you mean '--model'?"),
        (["-sp"], "unknown flag '-sp'; see strata-jax generate --help"),
        (["-x"], "unknown flag '-x'; see strata-jax generate --help"),
        (["--mirostat", "1"], "unknown flag '--mirostat'; see strata-jax generate --help"),
        (["-m"], "argument -m/--model: expected one argument"),
        (["--mirostat=a b"], "unknown flag '--mirostat'; see strata-jax generate --help"),
        (
            ["-my text"],
            "'-my text' looks like a flag; put -- before it, or join it to its flag with =",
        ),
        (["--pipeline", "False"], "--pipeline takes no value; write --pipeline or --no-pipeline"),
        (["two", "words"], "unexpected argument 'words'; put quotes round a value that has spaces"),
    ],
)
def test_mistakes(words, message):
    with pytest.raises(StrataError) as caught:
        parsed(*words)
    assert str(caught.value) == message
