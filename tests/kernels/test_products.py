"""The native products of every storage type, in place and repacked, on every instruction set here."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest

from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels import checks
from strata_jax.kernels.cases import expert_cases
from strata_jax.kernels.checks import _SCALES, first_rows, random_weights
from strata_jax.kernels.native import library, repacked
from strata_jax.kernels.native.repacked import Copies
from strata_jax.kernels.quantized import QuantizedArray
from tests.support import tiny
from tests.support.common import DATA
from tests.support.native_sets import SETS, dense, every_weight

pytestmark = pytest.mark.usefixtures("unoptimized")  # what rounds here is the C++

BLOCK_TYPES = [name for name, format in FORMATS.items() if not format.is_float]


def exact_inputs(rng, rows, width):
    """Values that int8 holds exactly, whether 16, 32 or 64 of them share a scale."""
    groups = rng.integers(-127, 128, (rows, -(-width // 64), 4, 16))
    groups[..., 3] = 127
    scaled = groups * 2.0 ** rng.integers(-3, 3, (*groups.shape[:2], 1, 1))
    return scaled.reshape(rows, -1)[:, :width].astype(np.float32)


@jax.jit
def products_by_threads(x, weights, rows):
    """Multiply with each instruction set: on two threads, on one, and on one that reads four places at once."""
    alone = {"pool_threads": 1, "stage_threads": 1}
    return [
        [dataclasses.replace(kernels, **way).dense(x, [weights], rows)[0] for kernels in SETS]
        for way in ({}, alone, alone | {"streams": 4})
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_matches_ggml_and_the_reference(name):
    many = tiny.random_blocks(name, 1024, 512)  # 65,536 draws from at most 2,048 codebook entries
    cases = [
        (tiny.random_blocks(name), np.load(DATA / "blocks.npz")[name]),
        (many, jax.jit(QuantizedArray.dequantize)(many)),
    ]
    for kernels in SETS:
        before = library.calls()["dense"]
        for weights, want in cases:
            assert checks.relative_error(every_weight(kernels, weights), np.asarray(want)) < 1e-6, kernels
        assert library.calls()["dense"] == before + 2


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.each_set
def test_rows_do_not_depend_on_their_neighbours_or_on_threads(name):
    format, rng = FORMATS[name], np.random.default_rng(0)
    for width in [w for w in (20, 160, 320, 1280) if w % format.block_size == 0]:
        weights, x = random_weights(rng, format, 150, width), exact_inputs(rng, 8, width)
        want = x.astype(np.float64) @ every_weight(SETS[-1], weights).T
        together, *_ = products_by_threads(x, weights, first_rows(8, 8))
        assert max(checks.relative_error(np.asarray(each), want) for each in together) < 5e-6
        for count in range(1, 8):
            parts = products_by_threads(np.roll(x, count, axis=0), weights, first_rows(count, 8))
            for part in parts:
                np.testing.assert_array_equal(np.array(part)[:, :count], np.array(together)[:, -count:])


class GuardedRoom:
    """A sanitizer guards the ends of what NumPy allocates."""

    def __init__(self, size):
        self.memory = np.empty(size, np.uint8)
        self.address = self.memory.ctypes.data

    def give_back(self):
        del self.memory


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.sanitized
def test_a_repacked_matrix_gives_the_same_bits(name, monkeypatch):
    monkeypatch.setattr(repacked, "_allocate", lambda sizes: list(map(GuardedRoom, sizes)))
    rng = np.random.default_rng(0)
    weights = random_weights(rng, FORMATS[name], 150, 1280)
    x = rng.standard_normal((24, 1280), np.float32)

    def products(kernels):
        placed = jax.device_put(kernels.in_place(weights))
        return [np.asarray(dense(kernels, x, placed, first_rows(count, 24)))[:count] for count in (1, 2, 23)]

    of_each_set = []
    for kernels in SETS:
        with contextlib.closing(Copies(kernels.instruction_set, [[weights]])) as copies:
            want = products(kernels)
            copies.make([0])
            np.testing.assert_equal(products(kernels), want)
            np.testing.assert_equal(products(dataclasses.replace(kernels, streams=4)), want)
            copies.drop(0)
            np.testing.assert_equal(products(kernels), want)
            assert copies.products() == (6, 6)
        of_each_set.append(want)
    for other in of_each_set[1:]:
        np.testing.assert_equal(other, of_each_set[0])


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.each_set
def test_the_largest_sums_do_not_overflow(name):
    """Every code in turn fills a row, against inputs of 127 with the weights' signs, or all of one sign."""
    format = FORMATS[name]
    some = tiny.random_blocks(name, 256, 256).data.view(np.uint8).reshape(256, -1, format.block_bytes)
    filled = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None, None], some.shape).copy()
    scales = {"IQ1_M": [55], "MXFP4": [0], "NVFP4": [0, 1, 2, 3]}.get(name)
    scales = scales or [at + i for at in _SCALES.get(name, (0,)) for i in (0, 1)]
    filled[..., scales] = some[..., scales]
    weights = QuantizedArray(filled.reshape(256, -1).view(format.word), format)
    floats = every_weight(SETS[-1], weights).astype(np.float64)
    x = np.float32([*np.where(floats < 0, -127, 127), [127] * 256, [-127] * 256])
    for kernels in SETS:
        error = np.abs(np.asarray(dense(kernels, x, weights, first_rows(258, 258))) - x @ floats.T)
        assert error.max() < 5e-6 * 127 * np.abs(floats).sum(axis=1).max()


@pytest.mark.parametrize("name", ["F16", "IQ3_XXS", "Q5_1"])
@pytest.mark.sanitized
def test_experts(name):
    before = library.calls()["experts"]
    for kernels in SETS:
        assert checks.worst_error(kernels, expert_cases(FORMATS[name])) == 0
    assert library.calls()["experts"] == before + 2 * len(SETS)


def test_a_nan_input_reaches_the_output():
    x = np.ones((8, 512), np.float32)
    x[0, 77] = np.nan
    for kernels in SETS:
        out = np.asarray(dense(kernels, x, tiny.random_blocks("Q4_0"), first_rows(2, 8)))
        assert np.isnan(out[0]).all() and np.isfinite(out[1]).all()


@pytest.mark.parametrize("name", ["F32", "F8_E4M3"])
@pytest.mark.sanitized
def test_a_nan_weight_stays_in_its_row(name):
    weights = tiny.random_blocks(name, 4, 20)
    weights.data.view(np.uint8)[2, :4] = 255
    for kernels in SETS:
        out = np.asarray(dense(kernels, np.ones((8, 20), np.float32), weights, first_rows(1, 8)))[0]
        assert np.isnan(out).tolist() == [False, False, True, False]
