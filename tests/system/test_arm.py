"""The Arm kernels, cross-compiled as an install would build them, against AVX2's under `qemu-user`."""

import re
import runpy
import shutil
import subprocess
from unittest import mock

import jax
import numpy as np
import pytest

from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels.checks import random_weights
from strata_jax.kernels.native import library
from strata_jax.kernels.native.sources import sources
from tests.support.common import ROOT

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = [
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
        reason="needs g++-aarch64-linux-gnu and qemu-user",
    ),
    pytest.mark.skipif(
        "avx2" not in library.available(), reason="needs AVX2: install with STRATA_JAX_BUILD=all"
    ),
]


@pytest.fixture(scope="module")
def setup():
    """The names of `setup.py`."""
    with mock.patch("setuptools.setup"), pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        return runpy.run_path("setup.py")


@pytest.fixture(scope="module")
def neon(setup, tmp_path_factory):
    path = tmp_path_factory.mktemp("arm") / "neon.so"
    flags = *setup["FLAGS"], *setup["ARM"]["neon"], "-shared", "-fPIC"
    subprocess.run([COMPILER, *flags, *sources("neon"), "-o", path], check=True)
    return path


@pytest.fixture(scope="module")
def on_both(neon):
    """Calls kernels on Arm and with AVX2, and returns both results."""
    for compiler in (COMPILER, "g++"):
        words = "-std=c++20", "-ffp-contract=off", ROOT / "tests/support/call_kernels.cc"
        subprocess.run([compiler, *words, "-o", neon.with_name(compiler), "-ldl"], check=True)
    # The oldest core with the dot products, so that a later instruction would trap.
    on_arm = EMULATOR, "-cpu", "cortex-a76", "-L", "/usr/aarch64-linux-gnu", neon.with_name(COMPILER), neon
    here = neon.with_name("g++"), library._path("avx2")

    def on_both(*words, given=b""):
        outputs = (
            subprocess.check_output([*start, *map(str, words)], input=given) for start in (on_arm, here)
        )
        return [np.frombuffer(output, np.float32) for output in outputs]

    return on_both


def test_the_products_use_the_dot_instructions(neon):
    assert "\tsdot\t" in subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", neon], text=True)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_products(on_both, format):
    """They give the same bits, also on a row of denormals, of zeros, and of huge values."""
    rng, height, width = np.random.default_rng(0), 45, 2304  # a ragged last panel, and several stretches
    weights, book = random_weights(rng, format, height, width), library.codebook_levels(format)
    x = rng.standard_normal((7, width), np.float32) * rng.lognormal(0, 1, width).astype(np.float32)
    x[2:6] *= np.float32([1e-39, 1e-29, 0, 1e30])[:, None]
    sizes = format.type_id, height, width, format.row_bytes(width), len(book)
    got, want = on_both("products", *sizes, given=book + weights.data.tobytes() + x.tobytes())
    exact = x[-1] @ np.asarray(weights.dequantize()).T
    assert np.abs(got[-height:] - exact).max() < 0.03 * np.abs(exact).max()
    assert got.tobytes() == want.tobytes()


@pytest.mark.parametrize("kernels", ["attention", "latent", "delta", "rest"])
def test_the_other_kernels(on_both, kernels):
    got, want = on_both(kernels)
    assert len(np.unique(want)) > 1000
    np.testing.assert_allclose(got, want, rtol=5e-6, atol=5e-6)
    assert kernels != "rest" or got[:1008].tobytes() == want[:1008].tobytes()  # an expert's activation


def test_the_core_compiles(setup):
    """Only these files have code for one kind of processor, or wait with its instruction."""
    special = [path for path in sources("core") if re.search(r"__aarch64__|relax\(", path.read_text())]
    assert special
    flags = *setup["FLAGS"], "-O0", "-isystem", jax.ffi.include_dir(), "-S", "-o", "-"
    for path in special:
        subprocess.run([COMPILER, *flags, path], check=True, stdout=subprocess.DEVNULL)
