import json
import os
import re
import runpy
import subprocess
import sys

import nbclient
import nbformat
import pytest

from tests.support.common import ROOT
from tests.support.loopback import free_address, without_proxies

EXAMPLES = ROOT / "examples"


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [("logit_lens", r"ablated: logprob -\d"), ("steering_vector", r"step 20: loss \d.*steered: ")],
)
def test_notebooks_run_in_a_kernel(model, name, expected):
    """What is kept has outputs of the same kinds, and neither has a warning."""

    def outputs(notebook):
        return [output for cell in notebook.cells for output in cell.get("outputs", [])]

    def kinds(notebook):
        return [set(output.get("data", ())) for output in outputs(notebook)]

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
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), {})
    assert capsys.readouterr().out.count(" logprob -") == 11


@pytest.mark.slow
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
