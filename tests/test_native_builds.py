"""The kernels' own tests again, on other builds: under sanitizers, and with emulated instruction sets."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from strata_jax.cpu import library
from tests.conftest import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("avx2" not in library.available(), reason="needs an x86 processor with AVX2"),
]

SOURCE = ROOT / "strata_jax" / "cpu" / "src"
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
KERNEL_TESTS = ["tests/test_products.py", "tests/test_native.py", "tests/test_sampler.py"]
# Runs pytest on the given instruction sets, with the libraries of a folder in place of the installed ones.
RUNNER = """
import pathlib, sys, pytest
from strata_jax.cpu import library

folder, sets, installed = pathlib.Path(sys.argv[1]), sys.argv[2].split(), library._path
library._path = lambda name: next(folder.glob(f"_{name}.so"), None) or installed(name)
library.available = lambda: sets
status = pytest.main(["-q", "-x", "-s", "-p", "no:cacheprovider", *sys.argv[3:]])
assert str(folder / f"_{sets[-1]}.so") in pathlib.Path("/proc/self/maps").read_text()
sys.exit(status)
"""


def build(folder, name, sources, flags):
    common = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-w", "-Wno-psabi"]
    common += ["-fno-strict-aliasing", "-ffp-contract=off", "-isystem", jax.ffi.include_dir()]
    subprocess.run(["g++", *common, *flags, *sources, "-o", folder / f"_{name}.so", "-ldl"], check=True)


def run_tests(folder, sets, *tests, **env):
    command = [
        sys.executable,
        "-c",
        RUNNER,
        folder,
        sets,
        *tests,
        "-k",
        "not capped and not without_the_kernels",
    ]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


def test_under_sanitizers(tmp_path):
    def runtime(name):
        return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()

    if not Path(runtime("libasan.so")).is_absolute():
        pytest.skip("needs GCC's AddressSanitizer")
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    core = [path for path in SOURCE.glob("*.cc") if path.stem not in library.INSTRUCTION_SETS]
    build(tmp_path, "core", core, flags)
    build(tmp_path, "avx2", [SOURCE / "avx2.cc"], flags + AVX2)
    run_tests(
        tmp_path,
        "avx2",
        *KERNEL_TESTS,
        "tests/test_repack.py::test_none_some_and_all_give_the_same_bits",
        "tests/test_repack.py::test_matrices_may_change_form_during_an_answer",
        LD_PRELOAD=f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0",  # Python leaves most of its memory to the end of the process
    )


@pytest.mark.parametrize("name", ["avxvnni", "avx512"])
def test_an_instruction_set_that_this_processor_lacks(tmp_path, name):
    if name in library.available():
        pytest.skip("the other tests run it for real")
    flags = [*AVX2, "-include", ROOT / "tests" / "emulated.h", f"-DEMULATE_{name.upper()}"]
    build(tmp_path, name, [SOURCE / f"{name}.cc"], flags)
    run_tests(tmp_path, f"avx2 {name}", *KERNEL_TESTS)
