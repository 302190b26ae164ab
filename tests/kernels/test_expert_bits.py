"""One arithmetic for an expert: each instruction set and the generated GPU code give the reference's bits."""

import fractions
import itertools

import numpy as np
import pytest

from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels import checks
from strata_jax.kernels.cases import expert_cases
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.reference import expert
from tests.support import generated
from tests.support.expert_bits import ACTIVATIONS, assert_bits, case_of
from tests.support.generated import NEW, OLD, label
from tests.support.native_sets import SETS

pytestmark = pytest.mark.usefixtures("unoptimized")

MIXED = ["Q6_K Q4_K Q2_0", "BF16 Q8_0 Q2_K", "Q2_0 IQ2_S F16"]  # gate, up and down
# The types take turns with the activations, and `tests.support.on_cards` can run every pair.
EACH_TYPE = list(zip([*FORMATS, *MIXED], itertools.cycle(ACTIVATIONS)))


def test_the_references_fused_product_rounds_once():
    """The first two sums lie beside the middle of two floats, and the second so near that F64 rounds it there."""
    rng = np.random.default_rng(0)
    a, b, c = (rng.standard_normal((3, 300)) * 2.0 ** rng.integers(-70, 10, (3, 300))).astype(np.float32)
    a[0], b[0], c[0] = 2**-24 * (1 + 2**-23), 1 - 2**-24, 1
    a[1], b[1], c[1] = 2**-24 * (1 + 2**-23), 1 - 2**-23, 1 + 2**-23
    got = expert.fma(a, b, c)
    for *operands, result in np.transpose([a, b, c, got]):
        x, y, z = map(fractions.Fraction, map(float, operands))
        errors = [
            abs(fractions.Fraction(float(near)) - (x * y + z))
            for near in np.nextafter(result, [-np.inf, result, np.inf], dtype=np.float32)
        ]
        assert errors[1] == min(errors)
    assert got[1] != np.float32(np.float64(a[1]) * b[1] + c[1])


@pytest.mark.parametrize(
    ("name", "tolerance"), [("F32", 5e-6), ("Q2_0", 2e-2), ("IQ1_M", 2e-2), ("Q4_K", 2e-2)]
)
def test_the_arithmetic_is_that_of_exact_f32_but_for_its_rounding(name, tolerance):
    """Block types round their inputs to int8 twice, by up to 0.4% of a group's largest each time."""
    for case in expert_cases(FORMATS[name]):
        assert 0 < case._replace(is_exact=False).error(Kernels()) < tolerance
        assert case.error(Kernels()) == np.inf


def test_the_rows_reach_every_kind_of_result():
    sizes = np.abs(case_of("BF16", "SiLU", "chunk").want).max(axis=(1, 2))
    smallest = np.finfo(np.float32).smallest_normal
    assert (sizes == 0).any() and ((sizes > 0) & (sizes < 10 * smallest)).any()
    assert ((sizes > 1e30) & np.isfinite(sizes)).any() and np.isnan(sizes).any()


@pytest.mark.parametrize(("names", "activation"), EACH_TYPE)
@pytest.mark.each_set
def test_each_instruction_set(names, activation):
    """With one, two and many rows for an expert."""
    for program in [(8, 1, False), (8, 3, False), "chunk"]:
        case = case_of(names, activation, program)
        for kernels in SETS:
            assert_bits(case, kernels)


@pytest.mark.parametrize("width", [32, 96, 512, 2560, 4160])
def test_each_count_of_stretches(width):
    case = case_of("Q5_1", "SiLU", "window", sizes=(width, 32))
    for kernels in [*SETS, OLD]:
        assert_bits(case, kernels)


def test_a_sum_halfway_between_two_floats_is_fused_on_a_processor_that_cannot():
    """Columns 0 and 16 meet in one partial sum."""
    x, weight = np.zeros((2, 8, 32), np.float32)
    x[:, [0, 16]], weight[:, [0, 16]] = (1, 1 - 2**-23), (1 + 2**-23, 2**-24 * (1 + 2**-23))
    for kernels in SETS:
        (got,) = kernels.dense(x, [QuantizedArray.of_floats(weight)], checks.first_rows(1, 8))
        assert got[0, 0] == np.float32(1 + 2**-23)


@pytest.mark.parametrize(("names", "activation"), EACH_TYPE)
def test_generated_code_in_a_window_and_on_tensor_cores(names, activation):
    gate, up, down = (FORMATS[name] for name in (3 * names.split())[:3])
    generated.ran.clear()
    assert_bits(case_of(names, activation, "window"), NEW)
    assert generated.ran == [
        name.lower() for name in ("dispatch", f"glu_{gate.name}_{up.name}", f"matvec_{down.name}")
    ]
    if not (gate.is_float or up.is_float or down.is_float):
        assert_bits(case_of(names, activation, "chunk", fetched=gate.type_id % 2), NEW)
        assert generated.ran[-2:] == ["activate_rows", f"expert_matmul_{down.name.lower()}"]


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "program", "kernels"),
    [("Q4_1", "wide", OLD), ("Q6_K", "chunk", OLD), ("F16", "chunk", NEW), ("Q2_K", (104, 99, True), NEW)],
    ids=label,
)
def test_generated_code_in_other_programs(name, program, kernels):
    """The last has groups of 64 rows."""
    assert_bits(case_of(name, "clamped", program, fetched=program == "chunk"), kernels)
