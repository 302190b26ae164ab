"""What users stored must open in every later release. The files in `data/version*` are never written again."""

import numpy as np
import pytest

from strata_jax import ExpertProfile
from strata_jax.api.turn import Snapshot
from strata_jax.models.state import DRAFTING, GROWING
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


@pytest.mark.parametrize("version", [1, 2])
def test_a_conversation(load, version):
    engine = load("qwen4exp", kv="f32")
    fresh = engine.chat("a", max_tokens=3, logits_processor=letters_only)
    fresh.send("b")
    stored = engine.load_chat(DATA / f"version{version}/conversation")
    assert stored.messages == fresh.messages
    assert any(key.startswith(DRAFTING) for key in stored._turns[-1].origin.saved)
    got, want = stored.send("c", logits_processor=letters_only), fresh.send("c")
    assert (got.token_ids, got.reused_tokens) == (want.token_ids, want.reused_tokens) and got.reused_tokens
    assert got.logprobs == pytest.approx(want.logprobs, abs=5e-4)


def test_a_turn_that_went_on_from_before_its_parents_start():
    """The first release saved these when a template rewrote an early message."""
    snapshot, key = None, f"keys{GROWING}"
    for since, rows in [(0, "abcd"), (4, "efg"), (2, "XYZ")]:
        snapshot = Snapshot(snapshot, since, since + len(rows), {key: np.array(list(rows))})
    assert "".join(snapshot.whole[key]) == "abXYZ"
