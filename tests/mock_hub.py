"""As much of the Hugging Face Hub as its client needs, for the one repository org/repo."""

import hashlib
import http.server
import json
import re
from urllib.parse import unquote, urlsplit

_ROUTES = [
    r"/api/models/org/repo(?P<what>/tree)/(?P<revision>[^/]+)/?",
    r"/api/models/org/repo(?P<what>)(?:/revision/(?P<revision>[^/]+))?",
    r"/org/repo(?P<what>/resolve)/(?P<revision>[^/]+)/(?P<file>.+)",
]


class MockHub(http.server.HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.branches = {}, {}
        self.asked, self.sent = [], []  # every request's path; the files that were sent
        self.after_request = lambda path: None

    def commit(self, folder, branch="main"):
        """Moves the branch to the folder's present files. Returns the commit's hash."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        sha = hashlib.sha1(repr([(name, _hash(data)) for name, data in files.items()]).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha


def _hash(data):
    return hashlib.sha256(data).hexdigest()


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": _hash(data)}
    if name.endswith(".gguf"):  # large files go by another hash than Git's
        entry |= {"oid": "0", "lfs": {"oid": _hash(data), "size": len(data), "pointerSize": 130}}
    return entry


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = urlsplit(self.path).path
        self.server.asked.append(path)
        status, headers, body = self._answer(path)
        self.server.after_request(path)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body), "ETag": _hash(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def _answer(self, path):
        route = next(filter(None, (re.fullmatch(pattern, path) for pattern in _ROUTES)), None)
        if not route:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        revision = unquote(route["revision"] or "main")
        sha = self.server.branches.get(revision, revision)
        if (files := self.server.commits.get(sha)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if route["what"] == "/tree":
            folders = [{"type": "directory", "path": n.split("/")[0], "oid": "0"} for n in files if "/" in n]
            return 200, {}, json.dumps(folders + [_entry(*file) for file in files.items()]).encode()
        if route["what"] == "/resolve":
            name = unquote(route["file"])
            if self.command == "GET":
                self.server.sent.append(name)
            return 200, {"X-Repo-Commit": sha}, files[name]
        return 200, {}, json.dumps({"id": "org/repo", "sha": sha}).encode()

    def log_message(self, *_):
        pass
