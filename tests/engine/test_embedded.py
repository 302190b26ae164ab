"""A prompt's segments that are given as rows, and the rotary positions after them."""

import numpy as np
import pytest

from strata_jax.scheduling.batch import Readout
from strata_jax.scheduling.request import Embedded, Request
from tests.support import tiny
from tests.support.common import loop_of

PROMPT = np.int32(tiny.PROMPT[:40])
START, STOP = 5, 25  # more than a chunk


@pytest.mark.parametrize("name", ["granitemoe", "qwen4exp"])
def test_rows_stand_for_their_tokens_and_rope_closes_up_after_them(load, name):
    engine = load(name)
    model = loop_of(engine).pipeline.model
    rows = np.asarray(model.embedding(model.tokens[PROMPT[START:STOP]]))

    def logits(*segments):
        summary = engine._runtime.run(Request(prompt=PROMPT, task=Readout("logits"), embedded=segments))
        return np.concatenate(summary.arrays)

    whole = Embedded(START, rows, "rows", rotary_length=len(rows))
    plain = logits(whole)
    np.testing.assert_allclose(plain, logits(), atol=1e-5)  # rows enter by a program of their own
    for changed, first in [(whole._replace(rows=-rows), START), (whole._replace(rotary_length=3), STOP)]:
        differs = (logits(changed) != plain).any(axis=1)
        assert differs.tolist() == [False] * first + [True] * (len(PROMPT) - first)
