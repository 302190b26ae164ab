import codecs
import dataclasses

import pytest

from strata_jax import Config, StrataError

CLEAN = "devices: 3\nsplit: 19,37\nkv: f16\npipeline: false\nadapt: off\ndevice_memory: 8GiB\n"
WANT = Config(devices=3, split=(19, 37), kv="f16", pipeline=False, adapt="off", device_memory=8 << 30)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.upper().encode(),
        CLEAN.replace("19,37", "[19, 37]").encode(),
        CLEAN.replace("19,37", "\n  - 19\n  - 37").encode(),
        CLEAN.replace("19,37", '"19, 37"').encode(),
        CLEAN.replace("8GiB", "8 GiB").replace("device_", "device-").encode(),
        CLEAN.replace("false", "off").replace("adapt: off", "adapt: false").encode(),
        b"---\n# a comment\n" + CLEAN.encode() + b"mtp:\n",
    ],
)
def test_ordinary_variants_give_the_clean_result(tmp_path, content):
    (path := tmp_path / "c.yaml").write_bytes(content)
    assert Config.read(path) == WANT


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prefil_chunk: 4", "'prefil_chunk'; did you mean 'prefill_chunk'"),
        ("split: 37,19", "split must be .* rises"),
        ("split: 0,4", "from 1 to"),
        ("split: 50\nsplit_of: 48", "within 1 to 47"),
        ("split: 4\ndevices: 3", "makes 2 stages, but devices makes 3"),
        ("spec: 9", "spec must be an integer from 1 to 8"),
        ("kv: int4", "int8, f16 or f32"),
        ("context: 8,192", "context must be an integer"),
        ("device_memory: 8", "with a unit"),
        ("device_memory: 7,5GiB", "with a unit"),
        ("devices: 1,1\nexpert_shards: 2", "different ids"),
        ("devices: 3\nexpert_shards: 2", "must divide"),
        ("kv: f16\nKV: f32", "line 2: kv is given twice"),
        ("kv: {a: b}", "one value or a flat list"),
        ("model: [a, b]", "model must be a path"),
        ("kv = f16", "key: value"),
        ("kv: [", "not valid YAML"),
        (r'model: "\UFFFFFFFF"', "not valid YAML"),
        (r'model: "\U00110000"', "not valid YAML"),
        pytest.param(f"spec_min_p: {'9' * 10**5}x", "spec_min_p must be", id="a long number"),
        pytest.param(f"repack: {'9' * 10**5}x", "repack must be", id="a long size"),
        pytest.param("kv: " + "a " * 10**6, "larger than the limit of 1 MiB", id="a long file"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(tmp_path, line, message):
    (path := tmp_path / "c.yaml").write_text(line)
    with pytest.raises(StrataError, match=f"^{path}.*{message}.*$"):
        Config.read(path)


def test_values():
    assert Config(device_memory="8GB,7.5GiB").device_memory == (8 * 10**9, 15 << 29)
    assert [Config(devices=text).devices for text in ("1,0", "[1]", "1")] == [(1, 0), (1,), 1]
    assert Config().replace(**WANT.to_dict()) == WANT
    with pytest.raises(StrataError, match="spec_min_p must be"):
        Config(spec_min_p=10**400)
    with pytest.raises(dataclasses.FrozenInstanceError):
        WANT.kv = "f32"


def test_shipped_files():
    p4, two = Config.read("p4x3.yaml"), Config.read("4080Sx2")
    assert (p4.devices, p4.split, p4.split_of) == (3, (19, 37), 48)
    assert (p4.kv, p4.spec, p4.device_memory) == ("int8", 2, "auto")
    assert (two.devices, two.split, two.spec, two.spec_min_p, two.prefill_chunk) == (2, (24,), 4, 0.5, 8192)
    assert Config.read("single-gpu.yaml").platform == "gpu"
    assert Config.read("configs/cpu.yaml").platform == "cpu"
    with pytest.raises(StrataError, match=r"did you mean 'p4x3\.yaml'"):
        Config.read("p4x2.yaml")


def test_an_override_wins_over_the_files_layout():
    p4 = Config.read("p4x3.yaml")
    assert p4.replace(devices=1).split == "auto"
    assert p4.replace(devices="2,1,0").split == (19, 37)
    own = p4.replace(split="12")
    assert (own.devices, own.split, own.split_of) == ("auto", (12,), None)
