"""Only a native library that was built with this package, from its present sources, is loaded."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from strata_jax.kernels.native import library
from tests.support.common import ROOT

# For each line of its input, it looks for the libraries afresh and lists those that it has mapped.
PROBE = """
import importlib, pathlib, sys

for _ in sys.stdin:
    for name in ("sources", "library"):
        sys.modules.pop(f"strata_jax.kernels.native.{name}", None)
    importlib.import_module("strata_jax.kernels.native.library").available()
    maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
    print(*{line.split(maxsplit=5)[-1] for line in maps if "native/_core" in line}, flush=True)
"""


@pytest.mark.skipif(not library.available(), reason="needs the native libraries")
def test_another_checkouts_library_and_a_stale_one_are_not_loaded(tmp_path):
    clone, site = tmp_path / "a clone", tmp_path / "site"
    shutil.copytree(ROOT / "strata_jax", clone / "strata_jax", ignore=shutil.ignore_patterns("*.so"))
    (built := site / "strata_jax/kernels/native").mkdir(parents=True)
    core = shutil.copy(library._path("core"), built)
    (record := site / "strata_jax-0.1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: strata-jax\n")
    env = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PROBE], cwd=clone, env=env, **pipes) as probe:

        def loaded(installed_from):
            (record / "direct_url.json").write_text(
                json.dumps({"url": installed_from.as_uri(), "dir_info": {}})
            )
            print(file=probe.stdin, flush=True)
            return probe.stdout.readline()

        assert loaded(tmp_path / "another clone") == "\n"
        stale = shutil.copy(core, clone / "strata_jax/kernels/native")
        header = clone / "strata_jax/kernels/native/src/kernels.h"
        before = header.read_text()
        header.write_text(f"{before}// pulled\n")
        assert loaded(clone) == "\n"
        header.write_text(before)
        os.remove(stale)
        assert loaded(clone) == f"{core}\n"
