import contextlib
import struct

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.base.writing import staged
from strata_jax.models.registry import read_model
from strata_jax.weights.locate import open_model
from tests.support import tiny


def header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def name(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b"PK\x03\x04", "not a GGUF file"),
        (b"GGUF\0\0\0\3", "version"),
        (header(2**60, 0), "claims .* tensors"),
        (header(0, 2**60), "claims .* keys"),
        (header(0, 1, struct.pack("<Q", 2**50)), "claims a string"),
        (header(0, 1, name(b"k") + struct.pack("<IIQ", 9, 4, 2**40)), "items in a list"),
        (header(0, 1, name(b"k") + struct.pack("<IIQ", 9, 8, 2**21)), "cut short"),
        (header(1, 0, name(b"t") + struct.pack("<I", 2**31)), "axes"),
        (header(1, 0, name(b"t") + struct.pack("<IQQIQ", 2, 2**62, 2**62, 0, 0)), "cut short: t ends"),
        (header(1, 0, name(b"t") + struct.pack("<IQIQ", 1, 256, 34, 0)), "unsupported type TQ1_0"),
        (header(1, 0, name(b"t") + struct.pack("<IQIQ", 1, 33, 8, 0)), "cannot be a Q8_0 tensor"),
    ],
)
def test_a_bad_file_is_one_error_with_its_name_and_cause(tmp_path, content, cause):
    (path := tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(StrataError, match=f"^{path} .*{cause}.*$"):
        open_model(str(path))


def test_no_cut_or_changed_byte_gives_another_kind_of_error(model, tmp_path):
    whole, paths = model("qwen35").read_bytes(), (tmp_path / f"{i}.gguf" for i in range(10**6))
    end_of_header = whole.index(b"nextn.shared_head_norm")

    @hypothesis.given(st.integers(4, end_of_header), st.integers(0, 255))
    def check(at, byte):
        (path := next(paths)).write_bytes(whole[: at * len(whole) // (end_of_header + 99)])
        with pytest.raises(StrataError, match="cut short"):
            open_model(str(path))
        (path := next(paths)).write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
        with contextlib.suppress(StrataError):
            read_model(open_model(str(path)))

    check()


def test_any_shard_or_the_folder_names_the_model(load, tmp_path):
    paths, want = tiny.build_shards(tmp_path, "llama"), load("llama").logits(tiny.PROMPT)
    for path in [paths[0], paths[2], tmp_path]:
        np.testing.assert_array_equal(load(path).logits(tiny.PROMPT), want)
    paths[1].rename(tmp_path / "renamed.gguf")
    with pytest.raises(StrataError, match=f"{paths[1]} is missing"):
        load(paths[2])
    with pytest.raises(StrataError, match="which its name does not match"):
        load(tmp_path / "renamed.gguf")
    with pytest.raises(StrataError, match="has 2 GGUF models; name one"):
        load(tmp_path)
    with pytest.raises(StrataError, match="there is no file"):
        load(paths[1])


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "kept").write_text("old")
    with pytest.raises(KeyboardInterrupt), staged(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept", "old")]
