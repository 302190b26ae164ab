"""A GPU's narrow prefill programs, on CPU devices."""

import numpy as np
import pytest

from strata_jax.kernels.rows import WINDOW
from strata_jax.runtime import build
from strata_jax.runtime.runner import prefill_widths
from strata_jax.runtime.stage import Stage
from tests.support import tiny


@pytest.mark.parametrize(
    ("chunk", "on_a_gpu"),
    [(100, (100,)), (512, (64, 512)), (1000, (64, 1000)), (8192, (64, 512, 2048, 8192))],
)
def test_only_a_gpu_has_narrow_programs(chunk, on_a_gpu):
    assert (prefill_widths(chunk, "gpu"), prefill_widths(chunk, "cpu")) == (on_a_gpu, (chunk,))


def test_a_chunk_runs_in_the_narrowest_program_and_compiles_nothing(load, compiles, monkeypatch):
    # Each has one token more than its chunks read, since a window takes the last.
    prompts = [np.resize(tiny.PROMPT, rows + 1).tolist() for rows in (5, 6, 16 + 3)]
    options = {"max_tokens": 4, "ignore_eos": True}
    plain = load("qwen35")
    want = [plain.generate(prompt, **options) for prompt in prompts]

    monkeypatch.setattr(build, "prefill_widths", lambda chunk, _: (5, chunk))
    engine = load("qwen35", prefix_cache=0)
    engine.generate([1], max_tokens=1)
    widths, run = [], Stage.run

    def watched(stage, x, ngrams, rows, *rest):
        widths.append(rows.width)
        return run(stage, x, ngrams, rows, *rest)

    monkeypatch.setattr(Stage, "run", watched)
    compiles.clear()
    got = [engine.generate(prompt, **options) for prompt in prompts]
    assert [width for width in widths if width != WINDOW] == [5, 16, 16, 5] and not compiles
    for result, wide in zip(got, want, strict=True):
        assert result.token_ids == wide.token_ids
        np.testing.assert_allclose(result.logprobs, wide.logprobs, atol=1e-4)
