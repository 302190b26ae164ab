import json
import logging
import shutil
import signal
import threading
import time
import types
from unittest import mock

import numpy as np
import orbax.checkpoint as ocp
import pytest

from strata_jax import StrataError
from strata_jax.weights import checkpoint
from strata_jax.weights.checkpoint import open_checkpoint, write_checkpoint
from strata_jax.weights.model_file import open_gguf
from tests.support import tiny
from tests.support.common import command
from tests.support.exactness import assert_same, run
from tests.support.pipelining import OPTIONS, PROMPT
from tests.support.pretrained import full_disk


@pytest.mark.newest
def test_a_checkpoint_gives_the_same_bits_on_another_mesh(model, load, tmp_path):
    code, _, err = command("strata_jax.convert", "--model", model("granitemoe"), "--output", tmp_path / "c")
    assert (code, err) == (0, f"strata-jax: wrote {tmp_path / 'c'}\n")
    original, restored = load("granitemoe"), load(tmp_path / "c", devices=2)
    options = OPTIONS | {"max_tokens": 8}
    assert_same(run(restored, PROMPT, **options), run(original, PROMPT, **options))
    assert restored.tokenizer.encode(tiny.TEXTS[1]) == original.tokenizer.encode(tiny.TEXTS[1])


@pytest.fixture
def source(tmp_path_factory):
    """A model of one tensor, since Orbax takes a while for each."""
    path = tmp_path_factory.mktemp("source") / "m.gguf"
    return open_gguf(tiny.write(path, {}, {"weight": tiny.as_f32(np.ones((500, 100)))}))


def test_logging_is_left_as_the_host_had_it(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    write_checkpoint(source, tmp_path / "c")
    assert not logging.root.handlers and not logging.getLogger("absl").disabled
    assert not capsys.readouterr().err


def test_pieces_are_mapped_side_by_side(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        "long": tiny.as_f32(rng.normal(size=(500, 100))),
        "zeros": tiny.as_f32(np.zeros((300, 64))),
        "odd": tiny.random_blocks("MXFP4", 3, 32),
    }
    source = open_gguf(tiny.write(tmp_path / "m.gguf", {"key": np.uint64([2**63 + 1])}, arrays))
    write_checkpoint(source, tmp_path / "c", piece_bytes=1 << 16)
    restored = open_checkpoint(tmp_path / "c")
    assert (restored.metadata, restored.fingerprint()) == (source.metadata, source.fingerprint())
    for name, array in arrays.items():
        np.testing.assert_array_equal(restored.tensors[name].data, array.data)

    raw = arrays["long"].data.view(np.uint8).ravel()
    np.testing.assert_array_equal(
        ocp.PyTreeCheckpointer().restore(tmp_path / "c/parts/1")["piece0"], raw[1 << 16 : 1 << 17]
    )
    with (tmp_path / "c/parts/1/piece0/0").open("r+b") as file:  # a mapping sees it; a copy would not
        file.write(b"\x12\x34")
    assert restored.tensors["long"].data.ravel()[1 << 15] == 0x3412


def test_a_failed_conversion_leaves_nothing(source, tmp_path, monkeypatch):
    with full_disk(20_000), pytest.raises(StrataError, match=r"cannot write .*: File too large"):
        write_checkpoint(source, tmp_path / "c")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=10**9, free=100_000))
    with pytest.raises(StrataError, match=r"the disk has 0\.1 MB free"):
        write_checkpoint(source, tmp_path / "c")
    assert not list(tmp_path.iterdir())


def test_ctrl_c_waits_for_orbax(source, tmp_path, monkeypatch):
    had_its_folder = []

    def interrupted(folder, _):
        time.sleep(0.05)  # until the main thread waits
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        had_its_folder.append(folder.parent.is_dir())

    monkeypatch.setattr(checkpoint, "_save_with_orbax", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            write_checkpoint(source, tmp_path / "c")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert had_its_folder == [True] and not list(tmp_path.iterdir())


def test_an_orbax_that_fails_or_writes_other_files_leaves_nothing(source, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_save_with_orbax", mock.Mock(side_effect=[ValueError("its own"), None]))
    with pytest.raises(ValueError, match="its own"):
        write_checkpoint(source, tmp_path / "c")
    with pytest.raises(StrataError, match="does not store arrays as plain bytes"):
        write_checkpoint(source, tmp_path / "c")
    assert not list(tmp_path.iterdir())


def test_a_disk_that_reports_no_sizes_is_not_taken_for_full(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=0, free=0))
    write_checkpoint(source, tmp_path / "c")
    assert (tmp_path / "c" / "parts").is_dir()


def test_damage_and_later_versions_are_named(source, load, tmp_path):
    write_checkpoint(source, path := tmp_path / "c")
    with pytest.raises(StrataError, match="exists already"):
        write_checkpoint(source, path)
    (path / "parts/0/piece0/0").write_bytes(b"short")
    with pytest.raises(StrataError, match=r"damaged.*has 5 bytes"):
        load(path)
    (path / "parts/0/piece0/0").unlink()
    with pytest.raises(StrataError, match=r"cannot read .*piece0/0: No such file"):
        load(path)
    (path / "model.json").write_text(json.dumps({"format": "strata-jax checkpoint", "version": 2}))
    with pytest.raises(StrataError, match="version 2"):
        load(path)
