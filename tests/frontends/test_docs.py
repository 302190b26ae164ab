import argparse
import dataclasses
import re
import runpy
import shlex
import subprocess
import sys

import pytest

import strata_jax
from pallas_kernels.quant.formats import FORMATS
from strata_jax import generate
from strata_jax.api.options import Options
from strata_jax.cli import flags as cli
from strata_jax.cli.flags import ALIASES
from strata_jax.models.registry import ARCHITECTURES
from strata_jax.server.app import ROUTES
from strata_jax.server.settings import DEFAULTS, ServerSettings
from tests.support.common import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = "strata_jax", "pallas_kernels", "tests"


def python_of(page):
    """A page's blocks build on each other."""
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def commands_of(page):
    """Ours, as lists of words from the module on: all those in blocks, and those with flags in the text."""
    text = page.read_text()
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()
    lines += [span for span in re.findall(r"`([^`\n]+)`", text) if " --" in span]
    found = (
        re.search(r"(?:^|[&|] )(?:python -m (?=bench|strata_jax)|(?=strata-jax ))(.*)", line)
        for line in lines
    )
    return [shlex.split(match[1], comments=True) for match in found if match]


def missing(page, names):
    spans = re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text())
    words = set(re.findall(r"[\w-]+", " ".join(spans)))
    return [name for name in names if name not in words]


def test_every_key_and_flag_is_documented():
    settings = [field.name for kind in (strata_jax.Config, Options) for field in dataclasses.fields(kind)]
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert rows[: len(settings)] == settings
    shown = [action for action in generate._parser()._actions if action.help != argparse.SUPPRESS]
    flags = [flag for action in shown if action.dest not in settings for flag in action.option_strings]
    assert not missing("terminal.md", flags)


def test_every_flag_of_llama_cpp_that_we_take_is_documented():
    assert not missing("flags.md", ALIASES)


def test_every_route_and_flag_of_the_server_is_documented():
    page = (ROOT / "docs/server.md").read_text()
    assert not [path for path in ROUTES if f"`{path.replace(':path', '')}`" not in page]
    assert not missing(
        "server.md", [f"--{name.replace('_', '-')}" for name in [*vars(ServerSettings()), *DEFAULTS]]
    )


def test_every_public_name_is_documented():
    methods = [name for kind in (strata_jax.Engine, strata_jax.Chat) for name in vars(kind) if name[0] != "_"]
    assert not missing("python.md", [*strata_jax.__all__, *methods])


def test_every_architecture_and_type_is_documented():
    assert not missing("models.md", [*ARCHITECTURES, *FORMATS])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        target, _, anchor = link.partition("#")
        path = page.parent / (target or page.name)
        assert path.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower(), anchor


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("page", list(filter(commands_of, PAGES)), ids=lambda page: page.name)
def test_the_commands_have_flags_that_exist_and_all_that_are_required(page, monkeypatch):
    parsed = []
    monkeypatch.setattr(cli, "run", lambda main, parser: parsed.append(parser.parse_args(sys.argv[1:])))
    for words in commands_of(page):
        monkeypatch.setattr(sys, "argv", words)
        runpy.run_module(words[0].replace("-", "_"), run_name="__main__")
    assert len(parsed) == len(commands_of(page))


def test_the_source_files_in_the_architecture_exist():
    paths = [path for folder in SOURCES for path in (ROOT / folder).rglob("*")]
    names = re.findall(r"`([a-z_/]+\.(?:py|h|cc|txt))`", (ROOT / "docs/architecture.md").read_text())
    assert names and not [name for name in names if not any(path.match(name) for path in paths)]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/python.md",
        "docs/tools.md",
        pytest.param("docs/gradients.md", marks=pytest.mark.slow),
    ],
)
def test_the_python_blocks_run(page, model, talker, monkeypatch, tmp_path, capsys):
    load = strata_jax.load
    path = talker("granite") if "tools" in page else model("granitemoe")
    monkeypatch.setattr(strata_jax, "load", lambda **keys: load(path, **keys))
    monkeypatch.chdir(tmp_path)
    exec(python_of(ROOT / page), {})
    assert capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("page", list(filter(python_of, PAGES)), ids=lambda page: page.name)
def test_the_python_blocks_run_as_written(page, tmp_path):
    """On the default model, which is downloaded."""
    (script := tmp_path / "page.py").write_text(python_of(page))
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path)
