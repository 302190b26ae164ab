import tracemalloc

import numpy as np
import pytest

from bench.synthetic import files, flash_next, matrices
from bench.synthetic.tensors import tensors
from pallas_kernels.quant.formats import FORMATS
from strata_jax.planning.footprint import nbytes
from strata_jax.weights.model_file import open_gguf


def test_flash_next_has_the_published_sizes_and_takes_no_memory():
    tracemalloc.start()
    model = flash_next.hollow_model(mtp=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20
    assert sum(nbytes(block.ffn.experts) for block in model.blocks) == pytest.approx(42.91e9, abs=0.005e9)
    assert nbytes((model.tokens, model.blocks, model.head)) == pytest.approx(47.04e9, rel=0.005)
    assert nbytes(model.mtp) == pytest.approx(1.9e9, abs=0.05e9)
    assert model.ngrams.table.shape == (320001536, 160) and len(tensors(flash_next.shape())) == 1224


def test_a_hollow_tensor_is_written_with_experts_that_differ(tmp_path):
    hollow = {"experts": matrices.hollow(FORMATS["Q2_0"], (8, 640, 64))}
    weights = np.asarray(
        open_gguf(files.write(tmp_path / "m.gguf", {}, hollow)).tensors["experts"].dequantize()
    )
    assert len(np.unique(weights, axis=0)) == 8 and 0.5 < np.linalg.norm(weights, axis=-1).mean() < 2
