"""The package as users get it: installed outside the checkout, with a real model from the hub."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow

SMALL_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


def install(folder, **env):
    """Install a wheel built from a copy of the source, and return a way to run the command from it."""
    ignored = shutil.ignore_patterns(".*", "*.so", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=ignored)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", source], env=os.environ | env, check=True)

    def generate(*args, cwd=folder):
        # Without site, the checkout's editable install cannot stand in for what the wheel lacks.
        path = os.pathsep.join(
            [str(folder / "site"), *(entry for entry in sys.path if "site-packages" in entry)]
        )
        command = [sys.executable, "-S", "-m", "strata_jax.generate", "--json", *map(str, args)]
        done = subprocess.run(
            command, cwd=cwd, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    return generate


def test_a_wheel_answers_with_a_real_model(tmp_path):
    args = "--config", "p4x3.yaml", "--model", SMALL_MODEL, "--prompt", "What is the capital of France?"
    generate = install(tmp_path, STRATA_JAX_ISA="avx2")
    for folder in (tmp_path, tmp_path / "source"):  # in the second, Python imports the unbuilt source
        result, _ = generate(*args, "--max_tokens", 24, cwd=folder)
        assert "Paris" in result["text"]
        assert (result["effective"]["kernels"], len(result["effective"]["split"])) == ("native", 2)


def test_with_no_compiler_it_runs_on_xla_and_says_so(tmp_path, model):
    generate = install(tmp_path, CC="/no/compiler", CXX="/no/compiler")
    result, notices = generate(
        "--model", model("llama"), "--prompt", "hi", "--max_tokens", 2, "--context", 64
    )
    assert result["effective"]["kernels"] == "xla" and "install a C++20 compiler" in notices
