"""What a model's name means, and which file of a folder it chooses. `test_hub.py` has the downloads."""

from pathlib import Path

import pytest

from bench.study.inputs import files_of
from strata_jax import Config, StrataError
from strata_jax.planning.planner import read_weights
from strata_jax.weights.locate import find_model, open_model, open_mtp
from strata_jax.weights.names import DiskName, GgufKind, HubName, choose, mtp_beside, parse_name, short_name
from tests.support import tiny
from tests.support.gguf_folders import SIZES, WEIGHT, write_ggufs, write_with_mtp_apart


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "parts"),
    {
        "org/repo": {},
        "HF://org/repo/": {},
        "org/repo:UD-Q4_K_XL": {"tag": "UD-Q4_K_XL"},
        "org/repo@v1.0:Q8_0": {"revision": "v1.0", "tag": "Q8_0"},
        "hf://org/repo:Q8_0@my/branch": {"revision": "my/branch", "tag": "Q8_0"},
        "org/repo@refs/pr/3/a/m.gguf": {"revision": "refs/pr/3", "path": "a/m.gguf"},
        "hf://org/repo@my%2Fbranch/a:Q8_0": {"revision": "my/branch", "path": "a", "tag": "Q8_0"},
        "hf://org/repo/a/m.gguf@v1": {"revision": "v1", "path": "a/m.gguf"},
        "hf://org/repo/a@b:c%20#.gguf": {"path": "a@b:c%20#.gguf"},
        "hf.co/org/repo:Q8_0": {"tag": "Q8_0"},
        "https://huggingface.co/org/repo?library=x#usage": {},
        "https://www.huggingface.co/org/repo/tree/v1/Q8_0/": {"revision": "v1", "path": "Q8_0"},
        "https://hf.co/org/repo/blob/refs%2Fpr%2F3/m.gguf": {"revision": "refs/pr/3", "path": "m.gguf"},
        "huggingface.co/org/repo/resolve/main/a%20b/m%2B.gguf?download=true": {"path": "a b/m+.gguf"},
        "https://huggingface.co/org/repo?show_file_info=a%2Fm.gguf": {"path": "a/m.gguf"},
    }.items(),
)
def test_names_in_the_hub(text, parts):
    Path("model.yaml").write_text(f"model: {text}\nmtp: {text}\n")
    config = Config.read("model.yaml")
    name = parse_name(config.model)
    assert name == parse_name(config.mtp) == parse_name(str(name)) == HubName("org/repo", **parts)


@pytest.mark.parametrize(
    "text",
    ["m", "org/m.gguf", "org/m.GGUF:Q8_0", "org/use.json", "a/b/c", "./org/repo", "org/repo/", "/org/repo", "here/m"],
)  # fmt: skip
def test_what_may_be_a_mistyped_path_is_a_path(text):
    Path("here").mkdir()
    assert parse_name(text) == DiskName(Path(text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hf://org/repo:", "not of the form"),
        ("hf://org/repo@a:Q8_0@b", "not of the form"),
        ("hf://org/repo@..%2F..", "not of the form"),
        ("hf://org/repo/m.gguf:Q8_0", "not of the form"),
        ("https://hf.co/org/repo/blob/main/%2E%2E/m.gguf", "not of the form"),
        ("https://hf.co/org", "not of the form"),
        ("https://hf.co/datasets/org/repo", "not a link to a model"),
        ("https://hf.co.example/org/repo", "not a link to a model"),
    ],
)
def test_a_malformed_name_is_refused(text, cause):
    with pytest.raises(StrataError, match=cause):
        parse_name(text)


def test_short_names():
    names = ["a/m.gguf", "org/repo@v1:Q8_0", "https://hf.co/org/repo/resolve/main/a/m.gguf?download=true"]
    assert list(map(short_name, names)) == ["m", "repo:Q8_0", "m"]


def chosen(tag, sizes, wanted=GgufKind.MODEL):
    return choose(HubName("org/repo", tag=tag), sizes, wanted)


TAGGED = {
    "q4_k": "m.Q4_K.gguf",
    "Q4_K_M": "m-q4_k_m.gguf",
    "Q4_K_XL": "m-Q4_K_XL.gguf",
    "ud-q4_k_xl": "m-UD-Q4_K_XL.gguf",
    "Q2_K_XL": "UD-Q2_K_XL/m-UD-Q2_K_XL-00001-of-00002.gguf",
    "F16": "m_f16.gguf",
    "BF16": "BF16/m.gguf",
    "Q1_0": "m-Q1_0.gguf",
    "TQ1_0": "m-TQ1_0.gguf",
    "compact": "m-Compact.gguf",
}


@pytest.mark.parametrize("tag", TAGGED)
def test_a_tag_chooses_its_file(tag):
    others = ["mmproj-F16.gguf", "mtp-m-Q4_K_M.gguf", "UD-Q2_K_XL/m-UD-Q2_K_XL-00002-of-00002.gguf"]
    assert chosen(tag, dict.fromkeys([*others, *TAGGED.values()], 1)) == TAGGED[tag]


def test_the_listing_gives_what_to_write_and_the_size_of_all_the_shards():
    sizes = {"m-Q4_K_M-00001-of-00002.gguf": 4e9, "m-Q4_K_M-00002-of-00002.gguf": 1e9, "m-UD-IQ1_S.gguf": 2e9}
    sizes |= {"a-BF16.gguf": 8e9, "b-BF16.gguf": 9e9, "mmproj-Q8_0.gguf": 1e9}
    menu = "UD-IQ1_S (2.00 GB), Q4_K_M (5.00 GB), a-BF16.gguf (8.00 GB), b-BF16.gguf (9.00 GB)"
    for tag, message in {
        "": f"hf://org/repo has 4 GGUF models; name one of {menu}, as in hf://org/repo:UD-IQ1_S",
        "Q4_K": f"no GGUF models with the tag Q4_K; name one of {menu}",
        "F16": "no GGUF models with the tag F16",
        "BF16": "2 GGUF models; name one of a-BF16.gguf (8.00 GB), b-BF16.gguf (9.00 GB), as in hf://org/repo/a-BF16",
    }.items():
        with pytest.raises(StrataError) as refusal:
            chosen(tag, sizes)
        assert message in str(refusal.value)


@pytest.mark.parametrize(
    "model", ["m-Q8_0.gguf", "m-MTP-Q8_0.gguf", "m-lora-merged.gguf", "m-Q4_0-imatrix.gguf", "Eagle-7B.gguf"]
)
def test_companions_are_not_taken_for_the_model(model):
    certain = [
        "mmproj-m-f16.gguf", "m.mmproj-Q8_0.gguf", "mtp-m-Q8_0.gguf", "dflash-m.gguf", "eagle3-m.gguf",
        "imatrix_m.gguf", "m-imatrix.gguf", "ggml-vocab-m.gguf", "._m-Q8_0.gguf",
    ]  # fmt: skip
    assert chosen("", dict.fromkeys(certain, 20) | {model: 10}) == model
    with pytest.raises(StrataError, match=r"has no GGUF model: dflash-m\.gguf is a draft model"):
        chosen("", dict.fromkeys(certain, 20))


@pytest.mark.parametrize("other", ["m-LoRA-F16.gguf", "m-draft-Q8_0.gguf", "m-mtp.gguf", "MTP/m-Q8_0.gguf"])
def test_a_doubtful_name_is_a_companions_only_if_the_file_is_the_smaller(other):
    assert chosen("", {"m-Q8_0.gguf": 10, other: 1}) == "m-Q8_0.gguf"
    with pytest.raises(StrataError, match="has 2 GGUF models"):
        chosen("", {"m-Q8_0.gguf": 10, other: 11})


@pytest.mark.parametrize("whole", ["m-MTP-Q4_K_M.gguf", "m-Q4_K_M-imatrix.gguf"])
def test_a_whole_model_in_fewer_bits_is_no_companion(whole):
    sizes = {"m-F16.gguf": 60, whole: 18}
    assert chosen("Q4_K_M", sizes) == whole and mtp_beside("m-F16.gguf", sizes) is None


def test_mtp_takes_the_smallest_size_of_one_block_and_never_guesses_among_models(capsys):
    sizes = {"a-Q8_0.gguf": 9, "b-Q8_0.gguf": 9, "mtp-a-Q8_0.gguf": 3, "mtp-a-shared-Q4_K_M.gguf": 2}
    assert chosen("", sizes, GgufKind.MTP) == mtp_beside("a-Q8_0.gguf", sizes) == "mtp-a-shared-Q4_K_M.gguf"
    assert "using the smallest" in capsys.readouterr().err
    assert mtp_beside("b-Q8_0.gguf", sizes) is None
    assert mtp_beside("b-Q8_0.gguf", {"b-Q8_0.gguf": 9, "mtp-head.gguf": 1}) == "mtp-head.gguf"
    assert chosen("Q8_0", {"a-MTP-Q8_0.gguf": 2, "a-MTP-Q4_0.gguf": 1}, GgufKind.MTP) == "a-MTP-Q8_0.gguf"
    assert chosen("", {"head.gguf": 1}, GgufKind.MTP) == "head.gguf"
    with pytest.raises(StrataError, match="has 3 MTP files; name one"):
        chosen("", sizes | {"mtp-b-Q8_0.gguf": 1}, GgufKind.MTP)
    with pytest.raises(StrataError, match="has no MTP file"):
        chosen("Q8_0", {"a-Q8_0.gguf": 9, "a-Q4_0.gguf": 5}, GgufKind.MTP)


def test_a_folder_is_chosen_from_as_a_repository_is():
    folder, mtp = write_ggufs(Path("all"), SIZES), Path("all/MTP/mtp-m-Q8_0.gguf")
    found = find_model("all:bf16")
    assert (found.open().path, found.mtp_beside()) == (folder / "BF16/m-BF16.gguf", DiskName(mtp))
    assert files_of("mtp", "all") == [open_mtp("all/MTP:Q8_0").path] == [mtp]
    with pytest.raises(StrataError, match=r"all has 3 GGUF models; .* as in all:"):
        open_model("all")
    (folder / "m-UD-Q4_K_XL.gguf").unlink()
    assert open_model("all").path.name == "m-Q4_K_M.gguf"
    assert open_model(str(write_ggufs(Path("one"), ["vocab-tuned.gguf"]))).path.name == "vocab-tuned.gguf"


@pytest.mark.parametrize(
    ("keys", "arrays", "cause"),
    [
        ({"general.architecture": "clip"}, WEIGHT, "a projector"),
        ({"general.type": "mmproj"}, WEIGHT, "a projector"),
        ({"general.type": "adapter"}, WEIGHT, "a LoRA adapter"),
        ({"general.type": "imatrix"}, WEIGHT, "an importance matrix"),
        ({"tokenizer.ggml.tokens": ["a"]}, {}, "a vocabulary"),
    ],
)
def test_a_companion_that_is_named_outright_is_refused(keys, arrays, cause):
    tiny.write(Path("m.gguf"), {"general.architecture": "llama"} | keys, arrays)
    with pytest.raises(StrataError, match=f"m.gguf is {cause}.*name the model"):
        open_model("m.gguf")


def test_an_mtp_file_is_mentioned_where_it_could_be_used(tmp_path, capsys):
    def said(**keys):
        has_mtp = read_weights(Config(**keys))[1].mtp is not None
        return has_mtp, capsys.readouterr().err

    sidecar = write_with_mtp_apart(tmp_path)
    has_mtp, notice = said(model=tmp_path)
    assert not has_mtp and notice.endswith(f"set mtp to {sidecar}\n")
    assert said(model=tmp_path, mtp=tmp_path) == (True, "")
    assert said(model=tmp_path, draft="suffix") == (False, "")
    assert said(model=tiny.build(tmp_path / "m-F32.gguf", "qwen35")) == (True, "")
    assert said(model=tiny.build(tmp_path / "m-F32.gguf", "llama")) == (False, "")
