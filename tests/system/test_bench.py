"""The CPU benchmarks at their smallest, since they reach into the engine and break as it changes."""

import json

import pytest

from tests.support import tiny
from tests.support.common import DATA, command


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A tiny model that takes the benchmarks' long prompts."""
    path = tmp_path_factory.mktemp("bench") / "model.gguf"
    return tiny.build(path, "granitemoe", {"granitemoe.context_length": 8192})


@pytest.mark.parametrize(
    ("line", "rows"),
    [
        ("kernels Q4_K F16 --megabytes 1 --repeats 1", [2]),
        ("quality --model {model} --reference {model} --tokens 32", [2]),
        ("hosts --repeats 1", [3]),
        ("drafts --model {model} --repeats 1", [10, 6, 6, 2]),
        ("steps rows serial --model {model} --repeats 1", [4, 5]),
        ("steps --model {model} --mtp {head} --repeats 1", [2]),
        ("drafts --model {model} --mtp {head} --repeats 1", [3, 9]),
        ("requests --model {model} --repeats 1", [7, 2, 3, 3]),
        ("expert_cache --model {model}", [20, 8]),
        ("conditions start --model {model} --repeats 1", [2]),
        ("disk cold {model} --repeats 1", [1, 2]),
        ("gradient --model {model} --repeats 1", [3]),
        ("serving --model {model} --repeats 1", [2, 2]),
    ],
)
def test_a_benchmark_fills_its_tables(roomy, tmp_path, line, rows):
    name, *words = (word.format(model=roomy, head=DATA / "version1/head.gguf") for word in line.split())
    status, out, err = command(f"bench.{name}", *words, "--output", tmp_path / "record.json")
    assert status == 0, err
    tables = json.loads((tmp_path / "record.json").read_text())["tables"]
    assert [len(table["rows"]) for table in tables] == rows
    assert "| False |" not in out  # in a column that says whether tokens are equal


def test_a_rank_needs_its_coordinator():
    status, _, err = command("bench.hosts", "--rank", 1)
    assert status == 1 and "--rank needs --coordinator" in err


def test_the_whole_page_resumes_and_names_what_it_lacks(tmp_path):
    def run(*parts):
        return command("bench.performance", *parts, "--models", tmp_path, "--output", tmp_path / "records")

    status, out, err = run("hosts")
    assert status == 0 and "## hosts" in out, err
    assert [path.name for path in (tmp_path / "records").iterdir()] == ["hosts.json"]
    assert run("hosts")[:2] == (0, "")
    assert "lacks granite-Q4_K_M.gguf" in run("gradient")[2]
    assert "need --llama-python" in run("narrow")[2]
    assert "hosts" in run("host")[2]
