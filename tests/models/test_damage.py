"""A file that contradicts itself, or changes while it is mapped, gives one line and never other tokens."""

import json
import os
import shutil
import struct

import numpy as np
import pytest

import strata_jax
from strata_jax import ExpertProfile, StrataError, convert
from tests.support import tiny
from tests.support.common import DATA, SMALL, stages_of
from tests.support.pretrained import edit


def refused(path, cause):
    return pytest.raises(StrataError, match=f"^{path}.*{cause}.*$")


def change_entry(source, path, tensor, field, by):
    """Add to a field of a tensor's entry in the header."""
    data = bytearray(source.read_bytes())
    at = data.index(struct.pack("<Q", len(tensor)) + tensor.encode()) + 8 + len(tensor)
    at += 4 + 8 * struct.unpack_from("<I", data, at)[0]
    at, code = {"type": (at, "<I"), "offset": (at + 4, "<Q")}[field]
    struct.pack_into(code, data, at, struct.unpack_from(code, data, at)[0] + by)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("field", "by", "cause"),
    [
        ("offset", -256, "attn_k.weight overlaps"),
        ("offset", 2, "attn_k.weight leaves a gap"),
        ("offset", 32, "attn_k.weight leaves a gap"),
        ("type", 1, "leaves a gap after blk.1.attn_k"),  # F32 becomes F16
    ],
)
def test_a_tensor_that_is_not_where_it_should_be(model, load, tmp_path, field, by, cause):
    path = change_entry(model("llama"), tmp_path / "m.gguf", "blk.1.attn_k.weight", field, by)
    with refused(path, cause):
        load(path)


def test_the_last_tensor_may_be_followed_by_anything_but_the_rest_of_itself(model, load, tmp_path, capsys):
    last = list(tiny.tensors(tiny.SHAPES["llama"]))[-1]
    with refused(tmp_path, f"{last} is marked F16, but has the size of F32"):
        load(change_entry(model("llama"), tmp_path / "m.gguf", last, "type", 1))
    (signed := tmp_path / "signed.gguf").write_bytes(model("llama").read_bytes() + b"a signature" * 9)
    assert load(signed).effective.context == SMALL["context"]
    assert "signed.gguf has 99 bytes more than its header" in capsys.readouterr().err


def test_a_key_that_is_given_twice(load, tmp_path):
    path = tiny.build(tmp_path / "m.gguf", "llama", {"llama.rope.freq_basf": 5.0})
    path.write_bytes(path.read_bytes().replace(b"freq_basf", b"freq_base"))
    with refused(path, "two keys named 'llama.rope.freq_base'"):
        load(path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("ple.layer_multipliers", ["a", "b", "c"]),
        ("ple.layer_multipliers", [1.5, 2.5, 3.5]),
        ("ple.layer_multipliers", [-1, 2, 3]),
        ("ple.head_offsets", "0"),
        ("ple.eos_token_id", 1.5),
        ("ple.eos_token_id", 10**6),
        ("ple.layers", "1"),
        ("ple.layers", [1, 99]),
        ("attention.compress_ratios", 4.5),
        ("attention.compress_ratios", 2**31),
        ("attention.layer_norm_rms_epsilon", True),
        ("expert_used_count", True),
        ("block_count", 2**31),
    ],
)
def test_a_setting_of_the_wrong_kind(load, tmp_path, key, value):
    path = tiny.build(tmp_path / "m.gguf", "qwen4exp", {f"qwen4exp.{key}": value})
    with refused(path, key):
        load(path)


def test_offsets_that_wrap_round(load, tmp_path):
    heads = len(tiny.SHAPES["qwen4exp"].ple_sizes)
    path = tiny.build(
        tmp_path / "m.gguf", "qwen4exp", {"qwen4exp.ple.head_offsets": np.uint64([2**64 - 1] * heads)}
    )
    with refused(path, "ple.* do not fit"):
        load(path)


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("converted") / "checkpoint"
    convert._main(convert._parser().parse_args(["--model", str(model("llama")), "--output", str(path)]))
    return path


def test_a_checkpoint_with_a_wrong_field(checkpoint, load, tmp_path):
    path = shutil.copytree(checkpoint, tmp_path / "c")
    tensors = json.loads((checkpoint / "model.json").read_text())["tensors"]
    key, value = (tensors[f"blk.0.attn_{name}.weight"] for name in "kv")
    for where, wrong, cause in [
        ("tensors/blk.0.attn_k.weight", value, "shares a piece"),
        ("tensors", tensors | {"blk.0.attn_k.weight": value, "blk.0.attn_v.weight": key}, "are not those"),
        ("tensors/blk.0.attn_k.weight/shape", [2**40, 64], "1 pieces for"),
        ("tensors/blk.0.attn_k.weight/pieces/0/1", "../piece0", "should match pattern"),
        ("piece_bytes", 2**28 + 1, "multiple of"),
        ("metadata/tokenizer.ggml.merges", [["a"]], "not a value that GGUF can hold"),
        ("metadata", [], "valid dictionary"),
    ]:
        edit(shutil.copy(checkpoint / "model.json", path / "model.json"), {where: wrong})
        with refused(path, cause):
            load(path)


@pytest.mark.parametrize("counts", [[[1, True]], [[1], [2, 3]], [[2**63]], []])
def test_a_profile_with_a_wrong_field(tmp_path, counts):
    path = shutil.copy(DATA / "version1/profile.json", tmp_path / "p.json")
    edit(path, {"counts": counts})
    with refused(path, "damaged"):
        ExpertProfile.read(path)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-16, os.SEEK_END)
        file.write(np.full(4, 9, np.float32).tobytes())


def truncate(path):
    os.truncate(path, 16)


def aged(path):
    """File times are coarse, and a test is quick."""
    os.utime(path, (0, 0))
    return path


@pytest.mark.parametrize(("change", "cause"), [(overwrite, "overwritten"), (truncate, "cut short")])
def test_a_model_that_changes_under_us(model, load, tmp_path, change, cause):
    engine = load(path := aged(shutil.copy(model("llama"), tmp_path / "m.gguf")))
    (chat := engine.chat(max_tokens=2)).send("one")
    change(path.rename(tmp_path / "moved.gguf"))
    for request in [
        lambda: engine.generate("hi"),
        lambda: next(engine.stream("hi")),
        lambda: engine.logits([1, 2]),
        lambda: chat.send("two"),
        lambda: chat.save(tmp_path / "saved"),
    ]:
        with refused(path, f"{cause} since it was loaded"):
            request()


def test_a_change_during_a_request_is_not_an_answer(model, load, tmp_path):
    engine = load(path := aged(shutil.copy(model("llama"), tmp_path / "m.gguf")))
    with refused(path, "overwritten"):
        engine.generate("hi", max_tokens=2, logits_processor=lambda _, logits: overwrite(path) or logits)


def test_a_paused_stream_does_not_go_on_with_other_weights(model, load, tmp_path):
    engine = load(path := aged(shutil.copy(model("llama"), tmp_path / "m.gguf")))
    stream = engine.stream([1, 2], max_tokens=100, ignore_eos=True)
    steps = [next(stream)]
    overwrite(path)
    with refused(path, "overwritten"):
        steps.extend(stream)
    assert len(steps) <= 32  # what a stream makes ahead of its reader


def test_every_mapped_file_is_watched(checkpoint, load, tmp_path):
    shard = tiny.build_shards(tmp_path, "llama")[1]
    piece = shutil.copytree(checkpoint, tmp_path / "c") / "parts/3/piece0/0"
    head = {name: None for name in tiny.tensors(tiny.SHAPES["qwen35"]) if not name.startswith("blk.2.")}
    sidecar = tiny.build(tmp_path / "mtp.gguf", "qwen35", arrays=head)
    for path, name, keys in [
        (shard, shard, {}),
        (piece, tmp_path / "c", {}),
        (sidecar, "qwen35", {"mtp": sidecar}),
    ]:
        aged(path)
        engine = load(name, **keys)
        overwrite(path)
        with refused(path, "overwritten"):
            engine.generate("hi")


def test_a_rename_over_a_model_is_harmless(model, checkpoint, load, tmp_path):
    file = shutil.copy(model("llama"), tmp_path / "m.gguf")
    folder = shutil.copytree(checkpoint, tmp_path / "c")
    engines, want = [load(file), load(folder)], load("llama").generate("hi", max_tokens=4).token_ids
    for path in (file, folder / "parts/0/piece0/0"):
        (other := tmp_path / "other").write_text("something else")
        other.replace(path)
    (folder / "parts/1/piece0/0").unlink()
    assert [engine.generate("hi", max_tokens=4).token_ids for engine in engines] == [want, want]


def test_nothing_is_repacked_from_a_model_that_has_changed(model, load, tmp_path):
    engine = load(path := aged(shutil.copy(model("quantized"), tmp_path / "m.gguf")), repack=0)
    repacker = engine._runtime._pipeline.memory.repacker
    repacker._asked = 1 << 30
    truncate(path)
    with refused(path, "cut short"):
        repacker.repack_now()


@pytest.mark.parametrize("has_changed", [False, True])
def test_nothing_is_swapped_in_from_a_model_that_has_changed(model, load, tmp_path, has_changed):
    path = aged(shutil.copy(model("granitemoe"), tmp_path / "m.gguf"))
    cache = stages_of(load(path, expert_cache=8, adapt="sync"))[0].cache
    if has_changed:
        overwrite(path)
    absent = cache.slots.places.argmin(axis=1)
    cache.observe(np.tile(absent[:, None, None], (1, 100, 1)))
    assert (cache.take_swaps() == 0) == has_changed


@pytest.mark.parametrize("name", ["x" * 300 + ".json", "~models/x.json", "a\0b.json", "two\nlines/x.json/"])
def test_an_odd_name_is_one_line(load, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two\nlines").touch()
    engine = load("llama")
    for use in [
        strata_jax.load,
        strata_jax.Config.read,
        ExpertProfile.read,
        ExpertProfile(np.ones((1, 1), int)).save,
        engine.load_chat,
        engine.chat().save,
        engine.generate("hi", max_tokens=1).timeline.save_trace,
        lambda name: load("llama", mtp=name),
        lambda name: load("granitemoe", expert_profile=name),
    ]:
        with pytest.raises(StrataError, match=r"\A[^\n]+\Z"):
            use(name)
    assert os.listdir() == ["two\nlines"]


def test_the_longest_name_can_be_written(tmp_path):
    ExpertProfile(np.ones((1, 1), int)).save(path := tmp_path / ("x" * 255))
    assert ExpertProfile.read(path).counts.tolist() == [[1]]


def test_a_pipe_is_no_model(load, tmp_path):
    os.mkfifo(path := tmp_path / "m.gguf")
    with refused(path, "not a plain file"):
        load(path)
