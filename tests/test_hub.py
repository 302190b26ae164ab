"""`hf://` names, with the real client against a hub on loopback, and with no hub at all."""

import hashlib
import http.server
import json
import pwd
import shutil
import socket
import threading
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from strata_jax import StrataError
from strata_jax.weights.locate import cache_folder, open_model
from tests import pretrained, tiny

COMMIT = "c" * 40
REPO = "hf://org/repo"


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.folder` as org/repo, and lists the files that it sends in `server.sent`."""

    def do_HEAD(self):
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        if "/tree/" in self.path:
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            body = json.dumps(listing).encode()
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "org/repo", "sha": COMMIT}).encode()
        else:
            body = files[name := Path(self.path).name]
            if self.command == "GET":
                self.server.sent.append(name)
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub_at(tmp_path, monkeypatch):
    """Gives the test empty caches, offline. Calling it puts the hub at a port of loopback."""
    monkeypatch.setattr("strata_jax.weights.locate.cache_folder", lambda name: tmp_path / name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def hub_at(port):
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )

    return hub_at


@pytest.fixture
def serve(hub_at):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()

        def serve(folder):
            server.folder, server.sent = folder, []
            hub_at(server.server_port)
            return server.sent

        yield serve
        server.shutdown()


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


def test_only_what_is_needed_is_downloaded_and_the_import_is_kept(granite, serve, capsys):
    weights = [path.name for path in pretrained.shard(granite)]
    needed = {path.name for path in granite.iterdir()}
    for name in ("pytorch_model.bin", "model-old.safetensors"):
        (granite / name).touch()
    sent = serve(granite)
    first = open_model(REPO).path
    assert set(sent) == needed and sent[-2:] == weights
    assert capsys.readouterr().err.startswith("strata-jax: downloading 0.00 GB")
    assert open_model(REPO).path == first and len(sent) == len(needed)


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [("tokenizer.json", {"normalizer": {"type": "NFC"}}, "NFC"), ("adapter_config.json", {}, "adapter")],
)
def test_a_refusal_comes_before_the_weights(granite, serve, name, keys, cause):
    pretrained.edit(granite / name, keys)
    sent = serve(granite)
    assert_refused(REPO, cause)
    assert "model.safetensors" not in sent


def test_all_the_shards_are_downloaded(tmp_path, serve):
    (folder := tmp_path / "shards").mkdir()
    names, sent = [path.name for path in tiny.build_shards(folder, "llama")], serve(folder)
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
    assert open_model(REPO).metadata == open_model(REPO).metadata == open_model(str(snapshot)).metadata
    assert "tokenizer.chat_template" in open_model(REPO).metadata
    assert capsys.readouterr().err.count("importing") == 1


@pytest.mark.skipif(not hasattr(errors, "IncompleteSnapshotError"), reason="this client keeps no listings")
def test_offline_a_file_that_the_cache_knows_it_lacks_is_named(granite, serve, monkeypatch):
    serve(granite)
    huggingface_hub.snapshot_download("org/repo", ignore_patterns="generation_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(REPO, "missing .generation_config.json")


def test_an_earlier_import_serves_only_when_no_new_one_can_be_made(
    tmp_path, granite, snapshot, model, capsys
):
    (tmp_path / "imports").mkdir()
    earlier = shutil.copy(model("granitemoe"), tmp_path / "imports" / "org--repo.v1.Q8_0.gguf")
    assert open_model(REPO).path == earlier and "an earlier release's import" in capsys.readouterr().err
    shutil.copytree(granite, snapshot, dirs_exist_ok=True)
    assert open_model(REPO).path != earlier
    pretrained.edit(snapshot / "config.json", {"sliding_window": 8})
    assert_refused(REPO, "sliding_window")


@pytest.mark.usefixtures("capsys")  # or notices would go to a file
def test_a_full_disk_during_a_download_gives_one_line_and_the_next_run_is_whole(granite, serve, monkeypatch):
    serve(granite)
    with pretrained.full_disk(50_000):
        assert_refused(REPO, "File too large .*HF_HOME")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(REPO, "model.safetensors is missing")
    serve(granite)
    assert open_model(REPO).path.read_bytes() == open_model(str(granite)).path.read_bytes()


@pytest.mark.parametrize("variable", ["HF_HOME", "STRATA_JAX_CACHE"])
def test_an_unwritable_cache_is_named_before_any_download(tmp_path, granite, serve, variable):
    sent = serve(granite)
    (tmp_path / ("hub" if variable == "HF_HOME" else "imports")).touch()
    assert_refused(REPO, f"set {variable}")
    assert not sent


def test_with_no_home_a_gguf_needs_only_the_hubs_cache(tmp_path, model, serve, monkeypatch):
    (folder := tmp_path / "repo").mkdir()
    shutil.copy(model("llama"), folder)
    serve(folder)
    monkeypatch.setattr("strata_jax.weights.locate.cache_folder", cache_folder)
    for variable in ("HOME", "XDG_CACHE_HOME", "STRATA_JAX_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert open_model(REPO).path.name == "llama.gguf"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "~/.cache/huggingface/hub")
    assert_refused(REPO, "no home folder .* set HF_HOME")
