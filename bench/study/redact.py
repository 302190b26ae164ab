"""Taking folders, host names and GPU UUIDs out of what gets published."""

import os
import re
import socket
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from strata_jax.weights.names import DiskName, parse_name

FOLDER = "[folder]"
_UUID = re.compile(r"(?:GPU-|MIG-)?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# How a path starts (redacted already, ~, ., .., file:// or nothing), and its folders up to the last slash.
_FOLDERS = re.compile(
    rf"(?:{re.escape(FOLDER)}|(?<![\w/\]])(?:~\w*|\.\.?|file://)?)(?:/[^\s/\"':,()]+)*/(?=[^\s/])"
)
_HOMES = re.compile(r"(?<![\w/])/(?:home|Users)/[^\s/\"':,()]+")


class Redactor:
    """Of a path, only the file's name stays. The folders of `paths` are found even if they have spaces."""

    def __init__(self, paths: Iterable[str]) -> None:
        given = [path for path in paths if isinstance(parse_name(path), DiskName)]
        folders = {os.path.expanduser("~"), os.getcwd(), sys.prefix}
        for path in map(Path, given):
            whole = Path(os.path.expanduser(path)).absolute()
            folders |= {str(spelling.parent) for spelling in (path, whole, whole.resolve())}
        known = "|".join(map(re.escape, sorted(folders - {"/", "."}, key=len, reverse=True)))
        self._known = re.compile(rf"(?<![\w/.-])(?:{known})(?![\w.-])")
        host = socket.gethostname()
        self._host = re.compile(rf"\b{re.escape(host.partition('.')[0])}\b(?:\.[\w-]+)*", re.IGNORECASE)

    def paths(self, text: str) -> str:
        return _FOLDERS.sub(f"{FOLDER}/", _HOMES.sub(FOLDER, self._known.sub(FOLDER, text)))

    def text(self, text: str) -> str:
        """For logs and errors, where anything can turn up."""
        return self._host.sub("[host]", _UUID.sub("[uuid]", self.paths(text)))

    def data(self, value: Any, key: str = "") -> Any:
        """A host called `cpu` must not change a config's values, so only paths and prose are touched."""
        if isinstance(value, dict):
            return {name: self.data(item, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item, key) for item in value]
        if key in ("error", "notes", "title", "gpus"):
            return self.text(value)
        return self.paths(value) if isinstance(value, str) and "/" in value else value
