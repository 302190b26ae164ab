"""Names in the hub, with the real client against a hub on loopback, and with no hub at all."""

import pwd
import re
import shutil
import socket
import time
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from strata_jax import StrataError
from strata_jax.base.files import cache_folder
from strata_jax.weights.locate import find_model, open_model, open_mtp
from tests.support import pretrained, tiny
from tests.support.gguf_folders import SIZES, write_ggufs
from tests.support.mock_hub import REPO, go_offline

pytestmark = pytest.mark.usefixtures("hub_at")

COMMIT = "c" * 40


@pytest.fixture
def sizes(tmp_path):
    """A repository as quantizers lay them out."""
    return write_ggufs(tmp_path / "sizes", SIZES)


@pytest.fixture
def granite(tmp_path):
    return pretrained.save(tmp_path / "granite")


@pytest.fixture
def snapshot(tmp_path):
    """The empty folder of org/repo in the hub's cache."""
    repo = tmp_path / "hub" / "models--org--repo"
    (repo / "refs").mkdir(parents=True)
    (repo / "refs" / "main").write_text(COMMIT)
    (folder := repo / "snapshots" / COMMIT).mkdir(parents=True)
    return folder


def assert_refused(name, cause):
    with pytest.raises(StrataError, match=cause):
        open_model(name)


def label(name):
    return open_model(name).metadata["general.name"]


def test_only_what_is_needed_is_downloaded_and_the_import_is_kept(granite, publish, capsys):
    weights = [path.name for path in pretrained.shard(granite)]
    needed = {path.name for path in granite.iterdir()}
    for name in ("pytorch_model.bin", "model-old.safetensors"):
        (granite / name).touch()
    sent = publish(granite)
    first = open_model(REPO).path
    assert set(sent) == needed and sent[-2:] == weights
    assert re.match(r"strata-jax: downloading \d\.\d MB", capsys.readouterr().err)
    assert open_model(REPO).path == first and len(sent) == len(needed)


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [("tokenizer.json", {"normalizer": {"type": "NFKC"}}, "NFKC"), ("adapter_config.json", {}, "adapter")],
)
def test_a_refusal_comes_before_the_weights(granite, publish, name, keys, cause):
    pretrained.edit(granite / name, keys)
    sent = publish(granite)
    assert_refused(REPO, cause)
    assert "model.safetensors" not in sent


def test_all_the_shards_are_downloaded(tmp_path, publish):
    (folder := tmp_path / "shards").mkdir()
    names, sent = [path.name for path in tiny.build_shards(folder, "llama")], publish(folder)
    assert open_model(f"{REPO}/{names[1]}").path.name == open_model(REPO).path.name == names[0]
    assert sent == names
    assert_refused(f"{REPO}/other.gguf", "has no file other.gguf")


@pytest.mark.parametrize(
    "name",
    ["org", "org/" + "r" * 300, "org/re\0po", "a--b/c", "org/repo/a\0.gguf", "org/repo/model.safetensors"],
    ids=lambda name: ascii(name[:26]),
)
def test_an_odd_name_gives_one_line(tmp_path, name):
    (tmp_path / "imports").mkdir()
    assert_refused(f"hf://{name}", "not of the form")


@pytest.mark.parametrize("hub", ["offline", "refuses connections", "never answers"])
def test_with_no_hub_the_cache_is_used(snapshot, hub, hub_at, monkeypatch, capsys):
    paths = tiny.build_shards(snapshot, "llama")
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if hub != "offline":
            hub_at(port.getsockname()[1])
        if hub == "never answers":
            port.listen()
            monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
        assert open_model(REPO).path == open_model(f"{REPO}/{paths[1].name}").path == paths[0]
        assert capsys.readouterr().err.count("\n") == (0 if hub == "offline" else 1)
        paths[2].unlink()
        for name in (REPO, f"{REPO}/{paths[0].name}"):
            assert_refused(name, f"the hub's cache lacks {paths[2].name}")


def test_offline_safetensors_are_imported_once_they_are_all_there(granite, snapshot, capsys):
    pretrained.shard(granite)
    assert_refused("hf://org/other", "HF_HUB_OFFLINE is set; it is not in the hub's cache")
    assert_refused(f"{REPO}/{'x' * 300}.gguf", "the hub's cache lacks xxx")
    for name in ["config.json", "tokenizer.json"]:
        assert_refused(REPO, name)
        shutil.copy(granite / name, snapshot)
    assert_refused(REPO, "model.safetensors is missing")
    shutil.copy(granite / "model-00001-of-00002.safetensors", snapshot)
    assert_refused(REPO, "model-00002-of-00002.safetensors is missing")
    shutil.copy(granite / "model-00002-of-00002.safetensors", snapshot)
    assert "tokenizer.chat_template" not in open_model(REPO).metadata
    assert "has no generation_config.json or tokenizer_config.json" in capsys.readouterr().err
    shutil.copytree(granite, snapshot, dirs_exist_ok=True)
    metadata = open_model(REPO).metadata
    assert "tokenizer.chat_template" in metadata
    assert open_model(REPO).metadata == open_model(str(snapshot)).metadata == metadata
    assert capsys.readouterr().err.count("importing") == 1


@pytest.mark.skipif(not hasattr(errors, "IncompleteSnapshotError"), reason="this client keeps no listings")
def test_offline_a_file_that_the_cache_knows_it_lacks_is_named(granite, publish, monkeypatch):
    publish(granite)
    huggingface_hub.snapshot_download("org/repo", ignore_patterns="generation_config.json")
    go_offline(monkeypatch)
    assert_refused(REPO, "missing .generation_config.json")


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_importers_file_is_never_used(tmp_path, granite, snapshot, model, version):
    (tmp_path / "imports").mkdir()
    earlier = shutil.copy(model("granitemoe"), tmp_path / "imports" / f"org--repo.v{version}.Q8_0.gguf")
    assert_refused(REPO, "HF_HUB_OFFLINE is set; the hub's cache has neither")
    shutil.copytree(granite, snapshot, dirs_exist_ok=True)
    assert open_model(REPO).path != earlier
    pretrained.edit(snapshot / "config.json", {"sliding_window": 8})
    assert_refused(REPO, "sliding_window")


def test_named_templates_are_downloaded(granite, publish):
    (granite / "additional_chat_templates").mkdir()
    (granite / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    publish(granite)
    assert open_model(REPO).metadata["tokenizer.chat_template.tool_use"] == "tools"


@pytest.mark.parametrize(("first", "second"), [("org/repo", "Org/REPO"), ("ORG/Repo", "org/repo")])
def test_another_letter_case_finds_the_cached_files(sizes, publish, monkeypatch, first, second):
    sent = publish(sizes)
    path = open_model(f"{first}:Q4_K_M").path
    assert not find_model(f"{second}:Q4_K_M").outline().disk
    assert open_model(f"{second}:Q4_K_M").path == path and sent == [path.name]
    other = open_model(f"{second}:BF16").path
    go_offline(monkeypatch)
    for name in (first, second, "oRg/rEpO"):
        assert open_model(f"{name}:Q4_K_M").path == open_model(f"hf://{name}/{path.name}").path == path
        assert open_model(f"{name}:BF16").path == other


def test_another_letter_case_finds_the_import_and_its_sources(granite, publish, hub_server, monkeypatch):
    sent = publish(granite)
    path, asked = open_model("Org/Repo").path, len(hub_server.asked)
    assert open_model("org/REPO").path == path and len(hub_server.asked) == asked
    path.unlink()
    assert open_model("org/REPO").path == path and len(sent) == len(set(sent))
    path.unlink()
    go_offline(monkeypatch)
    assert open_model("ORG/repo").tensors


@pytest.fixture
def waits(monkeypatch):
    """The client's sleeps, which take no time."""
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock := mock.Mock(wraps=time, sleep=mock.Mock()))
    return clock.sleep


@pytest.mark.parametrize("kind", ["sizes", "granite"])
@pytest.mark.parametrize("step", ["outline", "open"])
def test_requests_are_made_again_after_a_429(request, publish, hub_server, waits, kind, step):
    publish(request.getfixturevalue(kind))
    seen = []

    def is_first(method, target):
        if re.search(r"/revision/[0-9a-f]{40}", target):  # HfFileSystem makes this one only once
            return False
        seen.append((method, target))
        return seen.count(seen[-1]) == 1

    hub_server.is_busy = is_first
    assert getattr(find_model(f"{REPO}:Q4_K_M" if kind == "sizes" else REPO), step)()
    assert all(seen.count(asked) > 1 for asked in seen) and waits.called


def test_a_hub_that_stays_busy_is_one_line_and_delays_no_cached_model(sizes, publish, hub_server, waits):
    publish(sizes)
    path = open_model(f"{REPO}:Q4_K_M").path
    hub_server.is_busy = lambda *_: True
    assert open_model(f"{REPO}:Q4_K_M").path == path and not waits.called
    assert_refused(f"{REPO}:BF16", "429")
    assert waits.call_count == 5


@pytest.mark.usefixtures("capsys")  # or notices would go to a file
def test_a_full_disk_during_a_download_gives_one_line_and_the_next_run_is_whole(
    granite, publish, monkeypatch
):
    publish(granite)
    with pretrained.full_disk(50_000):
        assert_refused(REPO, "File too large .*HF_HOME")
    go_offline(monkeypatch)
    assert_refused(REPO, "model.safetensors is missing")
    publish(granite)
    assert open_model(REPO).path.read_bytes() == open_model(str(granite)).path.read_bytes()


@pytest.mark.parametrize("variable", ["HF_HOME", "STRATA_JAX_CACHE"])
def test_an_unwritable_cache_is_named_before_any_download(tmp_path, granite, publish, variable):
    sent = publish(granite)
    (tmp_path / ("hub" if variable == "HF_HOME" else "imports")).touch()
    assert_refused(REPO, f"set {variable}")
    assert not sent


def test_with_no_home_a_gguf_needs_only_the_hubs_cache(tmp_path, model, publish, monkeypatch):
    (folder := tmp_path / "repo").mkdir()
    shutil.copy(model("llama"), folder)
    publish(folder)
    monkeypatch.setattr("strata_jax.weights.importer.cache.cache_folder", cache_folder)
    for variable in ("HOME", "XDG_CACHE_HOME", "STRATA_JAX_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert open_model(REPO).path.name == "llama.gguf"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "~/.cache/huggingface/hub")
    assert_refused(REPO, "home .*HF_HOME")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("org/repo:q4_k_m", "m-Q4_K_M.gguf"),
        (f"{REPO}:Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (f"{REPO}/BF16", "BF16/m-BF16.gguf"),
        ("https://huggingface.co/org/repo/resolve/main/BF16/m-BF16.gguf?download=true", "BF16/m-BF16.gguf"),
        ("hf.co/org/repo@main:BF16", "BF16/m-BF16.gguf"),
    ],
)
def test_each_form_downloads_its_file_alone_and_then_works_offline(sizes, publish, monkeypatch, name, file):
    sent = publish(sizes)
    assert label(name) == file and sent == [file]
    go_offline(monkeypatch)
    assert label(name) == file
    assert_refused(f"{REPO}:Q4_K", "in the hub's cache, .* no GGUF models with the tag Q4_K;")


def test_several_sizes_are_listed_and_none_is_downloaded(sizes, publish):
    sent = publish(sizes)
    assert_refused("org/repo", rf"has 3 GGUF models; name one of .*UD-Q4_K_XL \(\d\.\d MB\).* as in {REPO}:")
    assert_refused(f"{REPO}/mmproj-F16.gguf", "is a projector")
    assert_refused(f"{REPO}@v9:BF16", "has no such revision")
    assert_refused("org/other:BF16", "no such repository")
    assert not sent


def test_a_path_never_goes_to_the_hub(sizes, publish, hub_server, tmp_path, monkeypatch):
    publish(sizes)
    monkeypatch.chdir(tmp_path)
    assert_refused("org/repo.gguf", "there is no file")
    write_ggufs(tmp_path / "org/repo", ["own-Q4_K_M.gguf"])
    assert label("org/repo") == label("org/repo:Q4_K_M") == "own-Q4_K_M.gguf"
    assert not hub_server.asked


def test_each_revision_has_its_own_files_offline_too(sizes, publish, hub_server, tmp_path, monkeypatch):
    publish(sizes)
    sha = hub_server.commit(write_ggufs(tmp_path / "proposed", ["new-Q4_K_M.gguf"]), "refs/pr/1")
    names = {
        f"{REPO}:Q4_K_M": "m-Q4_K_M.gguf",
        f"{REPO}@refs/pr/1:Q4_K_M": "new-Q4_K_M.gguf",
        f"org/repo@{sha}": "new-Q4_K_M.gguf",
        "https://huggingface.co/org/repo/tree/refs%2Fpr%2F1": "new-Q4_K_M.gguf",
    }
    assert {name: label(name) for name in names} == names
    go_offline(monkeypatch)
    assert {name: label(name) for name in names} == names


def test_each_revision_has_its_own_import(granite, publish, hub_server, monkeypatch):
    publish(granite)
    pretrained.edit(granite / "config.json", {"rope_theta": 9.0})
    hub_server.commit(granite, "v2")
    names = [REPO, f"{REPO}@v2"]
    assert [open_model(name).metadata["granitemoe.rope.freq_base"] for name in names] == [500, 9]
    go_offline(monkeypatch)
    assert [open_model(name).metadata["granitemoe.rope.freq_base"] for name in names] == [500, 9]


@pytest.mark.parametrize("moment", ["/revision/", "/tree/", "00001-of"])
def test_a_branch_that_moves_meanwhile_gives_shards_of_one_commit(tmp_path, publish, hub_server, moment):
    for folder in (first := tmp_path / "first", second := tmp_path / "second"):
        (folder / "Q8_0").mkdir(parents=True)
    shards = tiny.build_shards(first / "Q8_0", "llama")
    tiny.build_shards(second / "Q8_0", "qwen3moe")
    publish(first)
    hub_server.after_request = lambda path: moment in path and hub_server.commit(second)
    path = open_model(f"{REPO}:Q8_0").path
    assert [path.with_name(shard.name).read_bytes() for shard in shards] == [s.read_bytes() for s in shards]
    assert len(hub_server.sent) == len(shards)
    assert open_model(f"{REPO}:Q8_0").metadata["general.architecture"] == "qwen3moe"


def test_an_update_that_fails_leaves_the_earlier_model_usable_offline(sizes, publish, monkeypatch, capsys):
    publish(sizes)
    path = open_model(f"{REPO}:Q4_K_M").path
    tiny.build(sizes / path.name, "llama")
    publish(sizes)
    with pretrained.full_disk(50_000):
        assert_refused(f"{REPO}:Q4_K_M", "File too large")
    go_offline(monkeypatch)
    assert open_model(f"{REPO}:Q4_K_M").path == path


def test_a_download_that_the_disk_has_no_room_for_is_not_begun(sizes, publish, monkeypatch):
    sent = publish(sizes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(total=100, free=10))
    assert_refused(f"{REPO}:Q4_K_M", "are needed, .* set HF_HOME")
    assert not sent


def test_a_new_commit_costs_no_download_of_what_it_left_alone(sizes, publish, monkeypatch, capsys):
    sent = publish(sizes)
    open_model(f"{REPO}:Q4_K_M")
    open_model(f"{REPO}:BF16")
    assert capsys.readouterr().err.count("downloading") == 2
    (sizes / "README.md").write_text("new")
    publish(sizes)
    open_model(f"{REPO}:BF16")
    assert len(sent) == 2 and not capsys.readouterr().err
    go_offline(monkeypatch)
    assert label(f"{REPO}:Q4_K_M") == "m-Q4_K_M.gguf"


def test_the_mtp_file_is_offered_and_is_fetched_only_when_asked_for(sizes, publish, hub_server, monkeypatch):
    sent = publish(sizes)
    hub_server.commit(sizes, "v1")
    found = find_model(f"{REPO}@v1:Q4_K_M")
    found.open()
    offered = str(found.mtp_beside())
    assert offered == f"{REPO}@v1/MTP/mtp-m-Q8_0.gguf" and sent == ["m-Q4_K_M.gguf"]
    assert open_mtp(offered).path == open_mtp("org/repo@v1").path
    assert open_mtp("org/repo@v1:shared-Q8_0").path.name == "mtp-m-shared-Q8_0.gguf"
    go_offline(monkeypatch)
    assert open_mtp("org/repo@v1:Q8_0").path.name == "mtp-m-Q8_0.gguf"


def test_a_branch_that_moves_during_an_update_leaves_a_whole_model_offline(
    tmp_path, publish, hub_server, monkeypatch
):
    (folder := tmp_path / "repo").mkdir()
    tiny.build_shards(folder, "llama")
    publish(folder)
    earlier = open_model(REPO).path
    shards = tiny.build_shards(folder, "qwen3moe")
    publish(folder)
    shards[-1].write_bytes(b"the next commit has only this shard anew")
    hub_server.after_request = lambda path: "/tree/" in path and hub_server.commit(folder)
    assert open_model(REPO).path != earlier
    go_offline(monkeypatch)
    assert open_model(REPO).path == earlier
