"""Saved state serves only an engine that would have computed the same. Any other keeps the messages."""

import json

import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.models.registry import read_model
from strata_jax.models.state import DRAFTING
from strata_jax.training.workspace import Recording, Workspace
from strata_jax.weights.model_file import open_gguf
from tests.support import tiny
from tests.support.common import DATA
from tests.support.exactness import said
from tests.support.storm import letters_only
from tests.support.variants import values

OPTIONS = {"max_tokens": 3, "logits_processor": letters_only}
YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}


def saved_by(engine, path):
    (chat := engine.chat(**OPTIONS)).send("one")
    chat.save(path)
    return chat


def has_state(chat):
    return chat._turns.last.origin is not None


def test_under_another_rope_scaling_a_chat_goes_on_as_its_messages_would(load, tmp_path, capsys):
    chat = saved_by(load("llama"), tmp_path / "saved")
    engine = load(tiny.build(tmp_path / "yarn.gguf", "llama", YARN), prefix_cache=0)
    restored = engine.load_chat(tmp_path / "saved")
    assert (restored.messages, len(restored)) == (chat.messages, 1)
    got = restored.send("two", **OPTIONS)
    assert (said(got), got.reused_tokens) == (
        said(engine.chat(messages=chat.messages).send("two", **OPTIONS)),
        0,
    )
    assert "differs from this engine in model settings" in capsys.readouterr().err


def test_only_what_changes_arithmetic_costs_the_state(model, load, tmp_path):
    def file(name, keys=None, arrays=None):
        return tiny.build(tmp_path / f"{name}.gguf", "llama", keys, arrays)

    def with_last_number_changed(name):
        changed = values(tiny.tensors(tiny.SHAPES["llama"])[name]).copy()
        changed.flat[-1] += 1
        return file(name, arrays={name: tiny.as_f32(changed)})

    chat = saved_by(load("llama"), path := tmp_path / "saved")
    for other, keys, is_kept in [
        (file("renamed", {"general.name": "other"}), {}, True),
        ("llama", {"yarn_truncate": "always", "context": 64, "draft": "none"}, True),
        (file("epsilon", {"llama.attention.layer_norm_rms_epsilon": 0.1}), {}, False),
        (with_last_number_changed("blk.1.attn_k.weight"), {}, False),
        ("llama", {"kv": "f16"}, False),
        ("llama", {"prefill_chunk": 8}, False),
        ("llama", {"kernels": "xla"}, False),
        ("granitemoe", {}, False),
    ]:
        restored = load(other, **keys).load_chat(path)
        assert (restored.messages, has_state(restored)) == (chat.messages, is_kept), (other, keys)


def test_yarn_truncate_counts_where_the_file_sets_it(load, tmp_path):
    path = tiny.build(tmp_path / "m.gguf", "llama", YARN | {"llama.rope.scaling.yarn_truncate": False})
    prints = [load(path, yarn_truncate=value)._runtime.fingerprint() for value in ("file", "always")]
    assert prints[0] != prints[1]


def test_another_draft_block_costs_only_its_own_state(load, tmp_path):
    saved_by(load("qwen4exp"), tmp_path / "saved")
    for norm in ("stream", "joint"):
        saved = load("qwen4exp", mtp_norm=norm).load_chat(tmp_path / "saved")._turns.last.origin.saved
        assert any(key.startswith(DRAFTING) for key in saved) == (norm == "stream")


def test_a_head_in_a_file_of_its_own_is_in_the_fingerprint(load):
    plain, drafting = (load("granitemoe", mtp=mtp)._runtime for mtp in (None, DATA / "version1/head.gguf"))
    assert plain.fingerprint().main == drafting.fingerprint().main
    assert plain.fingerprint().drafts != drafting.fingerprint().drafts


def test_a_fit_does_not_go_on_from_rows_of_other_settings(model, tmp_path):
    def workspace(path):
        return Workspace(tmp_path / "head.gguf", read_model(open_gguf(path)), "material")

    rows = Recording(np.ones(1, np.int32), np.ones((1, 64), np.float16), np.zeros(1, np.int8))
    workspace(model("llama")).add(rows, 1, 1.0)
    with pytest.raises(StrataError, match="holds a fit for this model with other settings"):
        workspace(tiny.build(tmp_path / "yarn.gguf", "llama", YARN))
    assert json.loads((tmp_path / "head.gguf.fit/fit.json").read_text())["parts"] == 1
    assert workspace(model("llama")).manifest.parts == 1
