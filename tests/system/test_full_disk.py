"""A command that cannot write says so in one line."""

import os
import subprocess
import sys

import pytest

from tests.support.common import ROOT

WITH_SMALL_FILES = """
import resource, runpy
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
runpy.run_module("strata_jax.convert", run_name="__main__")
"""


def test_converting_on_a_full_disk_is_one_line(model, tmp_path):
    flags = ["--model", model("llama"), "--output", tmp_path / "c"]
    done = subprocess.run(
        [sys.executable, "-Bc", WITH_SMALL_FILES, *flags], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr == f"strata-jax: error: cannot write {tmp_path / 'c'}: File too large\n"
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_line(model):
    flags = ["--model", model("llama"), "--context", "128", "--prefill_chunk", "16", "--prompt", "hi"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "strata_jax.generate", *flags],
            cwd=ROOT,
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "No space left" in done.stderr
