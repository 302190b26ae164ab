"""What users stored must open in every later release. The files in `data/version*` are never written again."""

import jax
import numpy as np
import pytest

from strata_jax import ExpertProfile
from strata_jax.autodiff.kernels import Differentiable
from strata_jax.models.registry import read_model
from strata_jax.models.state import DRAFTING
from strata_jax.training import head
from strata_jax.training.workspace import Workspace
from strata_jax.weights.checkpoint import open_checkpoint
from strata_jax.weights.model_file import open_gguf
from tests.support.common import DATA
from tests.support.exactness import said
from tests.support.saves import as_if_saved_here
from tests.support.storm import letters_only
from tests.support.tiny import PROMPT

pytestmark = pytest.mark.newest

STORED = DATA / "version1"


def test_a_profile():
    assert ExpertProfile.read(STORED / "profile.json").counts.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_checkpoint():
    file = open_checkpoint(STORED / "checkpoint")
    assert file.metadata["key"] == "value"
    np.testing.assert_array_equal(file.tensors["ramp"].dequantize(), np.arange(64).reshape(2, 32))


def test_a_draft_head(model):
    """Its numbers are random."""
    host = read_model(open_gguf(model("granitemoe")), open_gguf(STORED / "head.gguf"))
    assert host.common_tokens.tolist() == [5, 3, 9]
    hidden = np.sin(np.arange(20 * 64, dtype=np.float32)).reshape(20, 64)
    mtp, predict = host.mtp.replace(main_connection=None), jax.jit(head.predict, static_argnums=3)
    rows = predict(mtp, host.tokens[PROMPT[:20]], hidden, Differentiable())
    np.testing.assert_allclose(rows[-1, :4], [-0.31481, 0.28117, -0.1337, -0.89554], atol=1e-4)


def test_an_unfinished_fit(model):
    workspace = Workspace(STORED / "head.gguf", read_model(open_gguf(model("granitemoe"))), "material")
    assert (workspace.manifest.items, workspace.manifest.seconds) == (3, 1.5)
    traces = workspace.held_out(), *workspace.training()
    assert [(trace.tokens.tolist(), trace.hidden.mean()) for trace in traces] == [([1, 2], 0), ([1, 3], 1)]


def conversation(engine, *texts):
    chat = engine.chat("a", max_tokens=3, logits_processor=letters_only)
    for text in texts:
        chat.send(text)
    return chat


@pytest.mark.parametrize("version", [1, 2])
def test_a_conversation_with_no_fingerprint_gives_its_messages_and_no_state(load, tmp_path, version):
    engine = load("qwen4exp", kv="f32", prefix_cache=0)
    stored = engine.load_chat(DATA / f"version{version}/conversation")
    stored.save(tmp_path / "saved")
    messages = conversation(engine, "b").messages
    want = engine.chat(messages=messages, max_tokens=3).send("c")
    for chat in (stored, engine.load_chat(tmp_path / "saved")):
        assert (chat.messages, len(chat)) == (messages, 1)
        got = chat.send("c")
        assert (said(got), got.reused_tokens) == (said(want), 0)
        chat.rewind(2)
        assert chat.messages == messages[:1]


def test_a_conversation(load, tmp_path):
    engine = load("qwen4exp", kv="f32")
    fresh = conversation(engine, "b", "c")
    assert engine.load_chat(DATA / "version3/conversation").messages == fresh.messages
    stored = engine.load_chat(as_if_saved_here(engine, tmp_path / "saved"))
    assert [turn[:3] for turn in stored._turns] == [turn[:3] for turn in fresh._turns]
    assert any(key.startswith(DRAFTING) for key in stored._turns[-1].origin.saved)
    got, want = stored.send("d", logits_processor=letters_only), fresh.send("d")
    assert (got.token_ids, got.reused_tokens) == (want.token_ids, want.reused_tokens) and got.reused_tokens
    assert got.logprobs == pytest.approx(want.logprobs, abs=5e-4)
