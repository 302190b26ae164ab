"""The kernels' own tests again, on other builds: under sanitizers, and with emulated instruction sets."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from strata_jax.kernels.native import library
from strata_jax.kernels.native.sources import sources as sources_of
from tests.support.common import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("avx2" not in library.available(), reason="needs an x86 processor with AVX2"),
]

SOURCE = ROOT / "strata_jax/kernels/native" / "src"
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
EMULATED = {
    name: [*AVX2, "-include", ROOT / "tests/support/emulated.h", f"-DEMULATE_{name.upper()}"]
    for name in ("avxvnni", "avx512")
}
FILES = [
    "tests/kernels/test_products.py",
    "tests/kernels/test_native.py",
    "tests/kernels/test_sampler.py",
    "tests/engine/test_repack.py",
]
# Between them these reach every kernel, on ragged shapes too.
EVERY_KERNEL = (
    "repacked_matrix or nan_weight or test_experts[ or attention or lone_row or delta or rowwise "
    "or native_sampler or variants"
)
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
    common = ["-std=c++20", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-w", "-Wno-psabi"]
    common += [
        "-fno-strict-aliasing",
        "-ffp-contract=off",
        "-DSTRATA_QUICK_BUILD",
        "-isystem",
        jax.ffi.include_dir(),
    ]
    subprocess.run(["g++", *common, *flags, *sources, "-o", folder / f"_{name}.so", "-ldl"], check=True)


def run_tests(folder, sets, chosen, **env):
    command = [sys.executable, "-c", RUNNER, folder, " ".join(sets), *FILES, "-k", chosen]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


@pytest.mark.parametrize("name", ["avx2", pytest.param("avx512", marks=pytest.mark.exhaustive)])
def test_under_sanitizers(tmp_path, name):
    def runtime(file):
        return subprocess.check_output(["g++", f"-print-file-name={file}"], text=True).strip()

    if not Path(runtime("libasan.so")).is_absolute():
        pytest.skip("needs GCC's AddressSanitizer")
    flags = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    build(tmp_path, "core", sources_of("core"), flags)
    build(tmp_path, name, [SOURCE / f"{name}.cc"], flags + EMULATED.get(name, AVX2))
    run_tests(
        tmp_path,
        [name],
        f"{EVERY_KERNEL} or change_form",
        LD_PRELOAD=f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        # Python leaves most of its memory to the end of the process, and XLA's compiler allocates very often.
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",
    )


def test_the_instruction_sets_that_this_processor_lacks(tmp_path):
    if not (lacking := [name for name in EMULATED if name not in library.available()]):
        pytest.skip("the other tests run them all for real")
    for name in lacking:
        build(tmp_path, name, [SOURCE / f"{name}.cc"], ["-O1", *EMULATED[name]])
    run_tests(tmp_path, ["avx2", *lacking], f"{EVERY_KERNEL} or neighbours or overflow")
