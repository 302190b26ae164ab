import re

import pytest

from tests.conftest import ROOT

LAYERS = ["decoding", "placement", "models", "weights", "text", "ops", "cpu"]


def imported(folder):
    source = "\n".join(file.read_text() for file in folder.glob("*.py"))
    return set(re.findall(r"^\s*(?:from|import) (strata_jax[\w.]*|bench|tests)", source, re.MULTILINE))


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    above = [*LAYERS[: LAYERS.index(layer)], "engine", "api"]
    used = {
        name.removeprefix("strata_jax.").partition(".")[0] for name in imported(ROOT / "strata_jax" / layer)
    }
    assert used and not used & {*above, "bench", "tests"}


def test_the_benchmarks_need_no_tests():
    assert not any("tests" in imported(folder) for folder in (ROOT / "bench").glob("**/"))


def test_the_pallas_kernels_stand_alone():
    assert not imported(ROOT / "pallas_kernels")
