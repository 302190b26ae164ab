"""The instructions that are spelled out for old cards, run on a model of one warp."""

import re

import numpy as np
import pytest

from pallas_kernels.retarget import retarget
from strata_jax import StrataError
from tests.conftest import stages_of

LANE = np.arange(32)
SHARED = np.random.default_rng(0).integers(0, 1 << 30, 1024)  # words
OPERATIONS = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "and": np.bitwise_and,
    "shr": np.right_shift,
    "add": np.add,
    "max": np.maximum,
    "mad": lambda a, b, c: a * b + c,
    "shfl.sync.idx": lambda value, lane, *_: value[lane],
    "shfl.sync.bfly": lambda value, distance, *_: value[LANE ^ distance],
    "ld": lambda address, offset=0: SHARED[(address + offset) // 4],
}


def retargeted(body, writes_inputs=True):
    return retarget(f".version 8.7\n.target sm_80\n.address_size 64\n{body}", writes_inputs=writes_inputs)


def run(body, **registers):
    registers = {f"%{name}": value for name, value in registers.items()} | {"%laneid": LANE}
    for opcode, operands in re.findall(r"^\t([a-z]\S+)\s+(.*);", retargeted(body), re.MULTILINE):
        result, *sources = re.findall(r"[%\w-]+", operands)
        operation = next(OPERATIONS[name] for name in OPERATIONS if opcode.startswith(name))
        registers[result] = operation(*(registers[s] if s in registers else int(s) for s in sources))
    return registers


def test_each_lane_gets_its_word_of_each_matrix():
    rows = 16 * np.random.default_rng(0).permutation(200)[:32]
    got = run("\tldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r1, %r2, %r3, %r4}, [%rd9+512];", rd9=rows)
    for i in range(4):
        matrix = [SHARED[(row + 512) // 4 :][:4] for row in rows[8 * i : 8 * i + 8]]
        np.testing.assert_array_equal(got[f"%r{i + 1}"], np.ravel(matrix))


@pytest.mark.parametrize(("name", "reduce"), [("add", np.sum), ("max", np.max)])
def test_every_lane_gets_the_warps_reduction(name, reduce):
    got = run(f"\tmov.b32 %r3, -1;\n\tredux.sync.{name}.s32 %r1, %r2, %r3;", r2=SHARED[:32])
    assert set(got["%r1"]) == {reduce(SHARED[:32])}


@pytest.mark.parametrize(
    "line",
    [
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%r1}, {%r2}, {%r3}, {%r4};",
        "ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r1}, [%rd1];",
        "@%p1 ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%rd1];",
        "redux.sync.add.s32 %r1, %r2, 255;",
        "cvt.f32.bf16 %r1, %rs1;",
    ],
)
def test_what_has_no_plain_spelling_is_refused(line):
    with pytest.raises(ValueError, match="sm_61 lacks the instruction"):
        retargeted(f"\t{line}")


def test_loads_are_declared_constant_only_where_no_input_is_written():
    load = "\tld.global.b32 %r1, [%rd1];"
    assert retargeted(load) == f".version 8.0\n.target sm_61\n.address_size 64\n{load}"
    assert "ld.global.nc.b32" in retargeted(load, writes_inputs=False)


def test_a_refusal_in_a_stage_says_what_to_set(load):
    stage = stages_of(load("llama"))[0]
    with (
        pytest.raises(StrataError, match=r"lacks the instruction mma.sync\); set kernels: xla"),
        stage.running(),
    ):
        retargeted("\tmma.sync {%r1};")
