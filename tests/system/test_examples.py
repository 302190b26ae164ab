import json
import os
import re
import runpy
import subprocess
import sys

import nbclient
import nbformat
import numpy as np
import pytest

from tests.support import manual
from tests.support.common import ROOT
from tests.support.loopback import free_address, without_proxies

EXAMPLES = ROOT / "examples"
RELEASE = "06a1e1d"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("quick_start", r"\(\d tokens reused\).*\([1-9]\d+ tokens reused\)"),
        ("custom_drafter", r"\n[1-9]\d* drafts accepted.*same tokens: True"),
        ("profile_then_place", r"no profile: \d+% hits\nprofile: \d+% hits"),
    ],
)
def test_scripts(model, monkeypatch, capsys, name, expected):
    monkeypatch.setattr(sys, "argv", [name, str(model("granitemoe"))])
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("logit_lens", r"ablated: logprob -\d"), ("steering_vector", r"step 20: loss \d.*steered: ")],
)
def test_notebooks_run_in_a_kernel(model, name, expected):
    """What is kept has outputs of the same kinds, and neither has a warning."""

    def outputs(notebook):
        return [output for cell in notebook.cells for output in cell.get("outputs", [])]

    def kinds(notebook):
        """A progress bar that has been erased leaves only spaces."""
        return [set(each.get("data", ())) for each in outputs(notebook) if not each.get("text", "").isspace()]

    kept, run = (nbformat.read(EXAMPLES / f"{name}.ipynb", 4) for _ in range(2))
    env = os.environ | {"MODEL": str(model("granitemoe"))}
    nbclient.NotebookClient(run, timeout=600, coalesce_streams=True).execute(cwd=ROOT, env=env)
    for notebook in kept, run:
        assert re.search(expected, "".join(output.get("text", "") for output in outputs(notebook)), re.DOTALL)
        assert not [output.text for output in outputs(notebook) if output.get("name") == "stderr"]
    assert kinds(kept) == kinds(run)


def test_the_routing_notebook(model, monkeypatch, capsys):
    monkeypatch.setenv("MODEL", str(model("granitemoe")))
    cells = json.loads((EXAMPLES / "routing_study.ipynb").read_text())["cells"]
    names = {}
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), names)
    rows = re.findall(r"expert +(\d+) weight (\S+) logprob (\S+)", capsys.readouterr().out)
    experts, weights, logprobs = np.array(rows, float).T
    code = names["code"]
    assert experts.tolist() == code.experts[-1, 1:12, 0].tolist()
    assert weights == pytest.approx(code.weights[-1, 1:12].max(axis=-1).tolist(), abs=0.006)
    assert logprobs == pytest.approx(names["logprobs"][:11].tolist(), abs=0.006) and max(logprobs) < 0
    assert max(names["prose"].profile().compare(code.profile()).divergence) > 0


def test_several_hosts(model):
    command = [sys.executable, EXAMPLES / "several_hosts.py", free_address(), "2"]
    ranks = [
        subprocess.Popen([*command, rank, model("llama")], stdout=subprocess.PIPE, env=without_proxies())
        for rank in "01"
    ]
    try:
        first, second = (rank.communicate(timeout=300)[0].decode().splitlines()[-1] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert first.startswith("rank 0, split [1]: ") and first[len("rank 0") :] == second[len("rank 1") :]
    assert [rank.returncode for rank in ranks] == [0, 0]


def test_the_manuals_gradient(talker, tmp_path):
    """tests/frontends/test_docs.py runs the other blocks."""
    page = (ROOT / "docs/python.md").read_text().partition(manual.CHANGED_WEIGHTS)[0]
    with manual.running(page, talker("granite"), tmp_path) as (names, printed):
        manual.check_gradients(names, printed)


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("README.md", manual.check_readme),
        ("docs/python.md", manual.check_python),
        ("docs/tools.md", manual.check_tools),
        ("docs/gradients.md", manual.check_gradients),
    ],
)
def test_the_last_releases_manual_runs_unchanged(talker, tmp_path, name, check):
    """These are all of its pages that have Python."""
    git = ["git", "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", f"{RELEASE}^{{commit}}"], capture_output=True).returncode:
        pytest.skip(f"needs the release's commit {RELEASE}, which this clone lacks")
    page = subprocess.check_output([*git, "show", f"{RELEASE}:{name}"], encoding="utf-8")
    with manual.running(page, talker("granite"), tmp_path) as (names, printed):
        check(names, printed)
