import subprocess

from tests.support.common import ROOT


def test_helpers_leave_a_core_to_each_stage(tmp_path):
    program = tmp_path / "crowded_pool"
    subprocess.run(
        ["c++", "-std=c++20", "-pthread", "-o", program, ROOT / "tests/support/crowded_pool.cc"], check=True
    )
    assert subprocess.check_output(program, timeout=60) == b"1"
