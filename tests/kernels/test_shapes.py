"""That this tier really checks the shapes in the kernels' annotations."""

import jaxtyping
import numpy as np
import pytest

from strata_jax.kernels.checks import first_rows
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.reference import rowwise

EACH, WEIGHTS = np.ones((8, 3, 4), np.float32), np.ones((8, 3), np.float32)


@pytest.mark.parametrize("weights", [WEIGHTS[:1], WEIGHTS.astype(np.int32)], ids=["broadcast", "integers"])
def test_an_operand_that_jax_would_take_is_refused(weights):
    with pytest.raises(jaxtyping.TypeCheckError, match="parameter 'weights'"):
        Kernels().weighted_sum(EACH, weights, first_rows(8, 8))


def test_a_result_of_another_shape_is_refused(monkeypatch):
    monkeypatch.setattr(rowwise, "weighted_sum", lambda each, weights: weights)
    with pytest.raises(jaxtyping.TypeCheckError, match="return value"):
        Kernels().weighted_sum(EACH, WEIGHTS, first_rows(8, 8))
