"""What the text of `model` or `mtp` stands for: something on the disk, or in a repository of the hub."""

import dataclasses
import os
import re
from pathlib import Path, PurePosixPath
from typing import Self
from urllib.parse import parse_qs, quote, unquote

from strata_jax.base.errors import StrataError
from strata_jax.base.paths import user_path

HUB = "hf://"
MAIN = "main"

_FORMS = f"{HUB}org/repo, {HUB}org/repo:Q4_K_M or {HUB}org/repo@revision/file.gguf"
_WORD = r"(?![\w.-]*(?:--|\.\.))\w(?:[\w.-]{0,94}\w)?"  # the hub's rule for an org or a repo
_IN_HUB = re.compile(
    rf"(?P<repo>{_WORD}/{_WORD})"
    r"(?:@(?P<revision>refs/\w+/[^/:@]+|[^/:@]+))?"
    r"(?:/(?P<path>.*\.gguf|[^:@]*))?"
    r"(?::(?P<tag>[^/:@]+))?"
    r"(?:@(?P<last_revision>[^:@]+))?",
    re.ASCII | re.IGNORECASE,
)
_LINK = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<page>[^?#]*)(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.IGNORECASE,
)
_VIEW = re.compile(r"^([^/]+/[^/]+)/(?:blob|commit|raw|resolve|tree)/")  # a revision follows
_OTHER_PAGES = ("collections/", "datasets/", "spaces/")
_FILE_ENDINGS = (".bin", ".gguf", ".json", ".pt", ".pth", ".safetensors", ".yaml", ".yml")


@dataclasses.dataclass(frozen=True)
class DiskName:
    path: Path
    tag: str = ""  # chooses among a folder's files

    def __str__(self) -> str:
        return f"{self.path}:{self.tag}" if self.tag else str(self.path)

    def inner(self, file: str) -> Self:
        return dataclasses.replace(self, path=self.path / file, tag="")


@dataclasses.dataclass(frozen=True)
class HubName:
    repo: str
    revision: str = MAIN
    path: str = ""  # of a file or a folder
    tag: str = ""

    def __str__(self) -> str:
        revision = "" if self.revision == MAIN else f"@{quote(self.revision, safe='')}"
        path = f"/{self.path}" if self.path else ""
        tag = f":{self.tag}" if self.tag else ""
        return f"{HUB}{self.repo}{revision}{path}{tag}"

    def inner(self, file: str) -> Self:
        return dataclasses.replace(self, path=f"{self.path}/{file}" if self.path else file, tag="")

    @property
    def root(self) -> Self:
        return dataclasses.replace(self, path="", tag="")


Name = DiskName | HubName


def parse_name(text: str) -> Name:
    """A name with no scheme is of the hub only if nothing about it suggests a path, even a mistyped one."""
    if text.lower().startswith(HUB):
        return _in_hub(text[len(HUB) :], text)
    if re.match(r"https?://", text, re.IGNORECASE):
        return _from_link(text)
    path = user_path(text)
    if os.path.lexists(path):
        return DiskName(path)
    folder, _, tag = str(path).rpartition(":")
    if os.path.isdir(folder) and "/" not in tag:
        return DiskName(Path(folder), tag)
    if path.is_absolute() or os.path.isdir(path.parts[0]):
        return DiskName(path)
    if _LINK.fullmatch(text):
        return _from_link(text)
    return _in_hub(text, text) if _is_bare_repository(text) else DiskName(path)


def short_name(text: str) -> str:
    """What to call a model: its file, folder or repository, with any tag."""
    name = parse_name(text)
    if isinstance(name, DiskName):
        return PurePosixPath(text).name.removesuffix(".gguf")
    last = PurePosixPath(name.path or name.repo).name.removesuffix(".gguf")
    return f"{last}:{name.tag}" if name.tag else last


def _is_bare_repository(text: str) -> bool:
    match = _IN_HUB.fullmatch(text)
    if not match or match["repo"].lower().endswith(_FILE_ENDINGS):
        return False
    return match["path"] is None or match["revision"] is not None


def _from_link(text: str) -> HubName:
    link = _LINK.fullmatch(text)
    if not link or link["page"].startswith(_OTHER_PAGES):
        raise StrataError(f"{text!r:.200} is not a link to a model on huggingface.co; give a file's path")
    name = _in_hub(_VIEW.sub(r"\1@", link["page"]), text)
    # The hub's pages show a GGUF's header under this parameter.
    (path, *_) = parse_qs(link["query"] or "").get("show_file_info", [unquote(name.path)])
    return _checked(dataclasses.replace(name, path=path), text)


def _in_hub(rest: str, text: str) -> HubName:
    match = _IN_HUB.fullmatch(rest.strip("/"))
    if not match or (match["revision"] and match["last_revision"]):
        raise _malformed(text)
    revision = unquote(match["revision"] or match["last_revision"] or MAIN)
    path = (match["path"] or "").removesuffix("/")
    return _checked(HubName(match["repo"], revision, path, match["tag"] or ""), text)


def _checked(name: HubName, text: str) -> HubName:
    """The revision and the path become paths in the hub's cache, and must stay inside it."""
    for part in filter(None, [name.revision, name.path]):
        if not part.isprintable() or {"", ".", ".."} & set(part.split("/")):
            raise _malformed(text)
    if name.path.endswith(".safetensors") or (name.tag and name.path.lower().endswith(".gguf")):
        raise _malformed(text)
    return name


def _malformed(text: str) -> StrataError:
    return StrataError(f"{text!r:.200} is not of the form {_FORMS}")
