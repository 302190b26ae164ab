"""What users stored must open in every later release. The files in `data/version1` are never written again."""

import numpy as np
import pytest

from strata_jax import ExpertProfile
from strata_jax.weights.checkpoint import open_checkpoint
from tests.conftest import DATA
from tests.storm import letters_only

pytestmark = pytest.mark.newest

STORED = DATA / "version1"


def test_a_profile():
    assert ExpertProfile.read(STORED / "profile.json").counts.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_checkpoint():
    file = open_checkpoint(STORED / "checkpoint")
    assert file.metadata["key"] == "value"
    np.testing.assert_array_equal(file.tensors["ramp"].dequantize(), np.arange(64).reshape(2, 32))


def test_a_conversation(load):
    engine = load("qwen4exp", kv="f32")
    fresh = engine.chat("a", max_tokens=3, logits_processor=letters_only)
    fresh.send("b")
    stored = engine.load_chat(STORED / "conversation")
    assert stored.messages == fresh.messages
    got, want = stored.send("c", logits_processor=letters_only), fresh.send("c")
    assert (got.token_ids, got.reused_tokens) == (want.token_ids, want.reused_tokens) and got.reused_tokens
    assert got.logprobs == pytest.approx(want.logprobs, abs=5e-4)
