"""As much of the Hugging Face Hub as its client needs, for the one repository org/repo."""

import contextlib
import hashlib
import http.server
import json
import mmap
import re
import threading
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants

REPO = "hf://org/repo"

_ROUTES = [
    r"/api/models/org/repo(?P<what>/tree)/(?P<revision>[^/]+)/?(?P<folder>.*)",
    r"/api/models/org/repo(?P<what>)(?:/revision/(?P<revision>[^/]+))?",
    r"/org/repo(?P<what>/resolve)/(?P<revision>[^/]+)/(?P<file>.+)",
]
_COPIED_BYTES = 1 << 26  # a larger file is mapped, and hashed by its start
_PIECE = 1 << 16
_PAGE = 4  # entries of a listing


class MockHub(http.server.HTTPServer):
    """It serves while it is open as a context."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.branches = {}, {}
        self.asked, self.sent = [], []  # every request's path; the files of which anything was sent
        self.tokens = []  # every request's Authorization
        self.bytes_sent = 0  # of all the bodies, as far as the socket took them
        self.cdn = None  # another MockHub, to which files are redirected
        self.after_request = lambda path: None
        self.is_busy = lambda method, target: False  # whether a request gets 429

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def commit(self, folder, branch="main"):
        """Moves the branch to the folder's present files. Returns the commit's hash."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): _read(path) for path in paths}
        sha = hashlib.sha1(repr([(name, file.hash) for name, file in files.items()]).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha


class _File(NamedTuple):
    data: memoryview
    hash: str


def _read(path):
    with path.open("rb") as file:
        is_large = path.stat().st_size > _COPIED_BYTES
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_large else file.read())
    return _File(data, hashlib.sha256(data[:_COPIED_BYTES]).hexdigest())


def _entry(name, file):
    entry = {"type": "file", "path": name, "size": len(file.data), "oid": file.hash}
    if name.endswith(".gguf"):  # large files go by another hash than Git's
        entry |= {"oid": "0", "lfs": {"oid": file.hash, "size": len(file.data), "pointerSize": 130}}
    return entry


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = urlsplit(self.path).path
        self.server.asked.append(path)
        self.server.tokens.append(self.headers["Authorization"])
        status, headers, body = self._answer(path)
        self.server.after_request(path)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        with contextlib.suppress(ConnectionError):  # the client has had enough
            for at in range(0, len(body), _PIECE):
                self.server.bytes_sent += len(piece := body[at : at + _PIECE])
                self.wfile.write(piece)

    def _answer(self, path):
        if self.server.is_busy(self.command, self.path):
            return 429, {}, b""
        if (proper := re.sub("(?i)org/repo", "org/repo", self.path, count=1)) != self.path:
            return 307, {"Location": proper}, b""
        route = next(filter(None, (re.fullmatch(pattern, path) for pattern in _ROUTES)), None)
        if not route:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        revision = unquote(route["revision"] or "main")
        sha = self.server.branches.get(revision, revision)
        if (files := self.server.commits.get(sha)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if route["what"] == "/tree":
            return self._page(path, self._tree(files, unquote(route["folder"])))
        if route["what"] == "/resolve":
            return self._file(path, sha, unquote(route["file"]))
        return 200, {}, json.dumps({"id": "org/repo", "sha": sha}).encode()

    def _query(self, key, default):
        return parse_qs(urlsplit(self.path).query).get(key, [default])[0]

    def _tree(self, files, folder):
        subfolders = sorted({name.split("/")[0] for name in files if "/" in name})
        entries = [{"type": "directory", "path": name, "oid": "0"} for name in subfolders]
        entries += [_entry(*file) for file in files.items()]
        if self._query("recursive", "").lower() == "true":
            return entries
        return [entry for entry in entries if entry["path"].rpartition("/")[0] == folder]

    def _page(self, path, entries):
        start = int(self._query("cursor", 0))
        stop = start + _PAGE
        following = f"{self.server.url}{path}?recursive={self._query('recursive', False)}&cursor={stop}"
        more = {"Link": f'<{following}>; rel="next"'} if entries[stop:] else {}
        return 200, more, json.dumps(entries[start:stop]).encode()

    def _file(self, path, sha, name):
        data, etag = self.server.commits[sha][name]
        headers = {"X-Repo-Commit": sha, "ETag": etag}
        if self.server.cdn:
            return 302, headers | {"Location": self.server.cdn.url + path, "X-Linked-Size": len(data)}, b""
        if self.command == "GET":
            self.server.sent.append(name)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if not asked:
            return 200, headers, data
        first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
        return 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]

    def log_message(self, *_):
        pass


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
