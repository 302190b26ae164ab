"""The storage types' decoders and the reference's products, against ggml and NumPy."""

import gguf
import jax
import numpy as np
import pytest

from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels import cases, checks
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import QuantizedArray
from tests.support import tiny
from tests.support.common import DATA

dequantize = jax.jit(QuantizedArray.dequantize)


@pytest.mark.parametrize("name", FORMATS)
def test_decoder_matches_ggml(name):
    want = np.load(DATA / "blocks.npz")[name]
    np.testing.assert_allclose(
        dequantize(tiny.random_blocks(name)), want, rtol=0, atol=2e-7 * np.abs(want).max()
    )


@pytest.mark.newest
@pytest.mark.parametrize("name", FORMATS)
def test_blocks_that_are_constants_of_a_program_decode_the_same(name):
    blocks = tiny.random_blocks(name)
    np.testing.assert_array_equal(jax.jit(lambda: blocks.dequantize())(), dequantize(blocks))


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith("IQ")])
def test_decoder_reads_every_codebook_entry(unoptimized, name):
    blocks = tiny.random_blocks(name, 64, 4096)  # 32,768 draws from at most 2,048 entries
    want = gguf.dequantize(blocks.data.view(np.uint8), gguf.GGMLQuantizationType[name])
    np.testing.assert_allclose(dequantize(blocks), want, rtol=0, atol=2e-7 * np.abs(want).max())


@pytest.mark.parametrize("name", ["F32", "Q2_0", "IQ1_M"])
def test_reference_products_match_numpy(unoptimized, name):
    assert checks.worst_error(Kernels(), cases.linear_cases(FORMATS[name])) < 5e-6


def test_a_tall_matrix_is_multiplied_in_slabs(unoptimized, monkeypatch):
    monkeypatch.setattr("strata_jax.kernels.reference.linear.SLAB", 13 * 256)
    assert checks.worst_error(Kernels(), cases.linear_cases(FORMATS["Q8_0"], width=256)) < 5e-6
