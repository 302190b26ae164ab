"""Downloads from the Hugging Face Hub, and reading only the start of a file there."""

import contextlib
import dataclasses
import io
import os
import re
import warnings
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_url, utils

from strata_jax.base.display import format_gb
from strata_jax.base.errors import StrataError, one_line
from strata_jax.base.notices import is_watched, say
from strata_jax.base.writing import check_room, write_text
from strata_jax.weights.names import HubName

with warnings.catch_warnings():  # in a notebook with no ipywidgets, tqdm warns and then draws in text
    warnings.filterwarnings("ignore", "IProgress not found")
    import huggingface_hub
    from huggingface_hub import constants, errors, hf_api, utils
    from huggingface_hub.utils.tqdm import tqdm

BUSY_STATUSES = (429, 500, 502, 503, 504)  # a request that gets one is worth making again

_CACHE_VARIABLE = "HF_HOME (or HF_HUB_CACHE)"


@dataclasses.dataclass(frozen=True)
class Commit:
    """A repository's files at one moment. Downloads name this, since a branch may move between two."""

    name: HubName  # the repository, and the revision that led here
    sha: str
    sizes: dict[str, int]
    blobs: dict[str, str]  # each file's hash, under which the cache keeps it for every commit


@contextlib.contextmanager
def explained(problem: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except errors.RevisionNotFoundError:
        raise StrataError(f"{problem}: the repository has no such revision") from None
    except errors.GatedRepoError:
        raise StrataError(f"{problem}: it is gated; accept its terms on the hub, and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise StrataError(f"{problem}: there is no such repository, or it needs HF_TOKEN") from None
    except Exception as error:  # the client's errors come from several HTTP libraries, by version
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StrataError(f"{problem}: {cause}{hint}") from None


def _local_snapshot(name: HubName, paths: Sequence[str]) -> Path:
    folder = huggingface_hub.snapshot_download(
        name.repo, revision=name.revision, local_files_only=True, allow_patterns=list(paths)
    )
    return Path(str(folder))


def spellings(name: HubName) -> list[HubName]:
    """The name, and then as the cache has it in other letter cases. The hub ignores case; its client does not."""
    own = _home(name).name
    try:
        folders = sorted(os.listdir(cache_folder()))
    except OSError:  # there is no cache yet
        folders = []
    others = [folder for folder in folders if folder != own and folder.lower() == own.lower()]
    return [name, *(dataclasses.replace(name, repo="/".join(folder.split("--")[1:])) for folder in others)]


def where_most_is_cached(commit: Commit, paths: Sequence[str]) -> Commit:
    """The same commit, under the spelling that leaves the least of these files to fetch."""
    alike = (dataclasses.replace(commit, name=name) for name in spellings(commit.name))
    return min(alike, key=lambda spelled: bytes_to_fetch(spelled, paths))


def snapshot(name: HubName) -> Path | None:
    """The revision's folder in the cache, whole or not."""
    try:
        return _local_snapshot(name, [])
    except (OSError, RuntimeError, ValueError):  # no such folder, no home, or no such name
        return None


def check_snapshot(name: HubName, paths: Sequence[str]) -> None:
    """Refuse if the cache lacks any of these files, and has a listing which says that the repository has it."""
    with explained("the hub's cache lacks a part of it"):
        _local_snapshot(name, paths)


def is_offline() -> bool:
    return bool(constants.HF_HUB_OFFLINE)


def list_commit(name: HubName, *, is_patient: bool) -> Commit:
    """Unless it `is_patient`, a hub that is busy at the first request counts as out of reach."""
    if is_offline():
        raise StrataError(f"cannot fetch {name.root}, since HF_HUB_OFFLINE is set")
    with explained(f"cannot fetch {name.root}", " (check the name, the network and HF_TOKEN)"):
        sha = _head(name, BUSY_STATUSES if is_patient else ())
        files = [hf_api.RepoFile(**entry) for entry in _tree(name, sha) if entry["type"] == "file"]
    sizes = {file.path: file.size for file in files}
    blobs = {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}
    return Commit(name.root, sha, sizes, blobs)


def _head(name: HubName, retried: tuple[int, ...]) -> str:
    """The hash of the revision's commit."""
    url = f"{constants.ENDPOINT}/api/models/{name.repo}/revision/{quote(name.revision, safe='')}"
    # A listing has no time limit, so this is what keeps a silent network from hiding the cache.
    sha = str(_ask(url, retried, timeout=constants.HF_HUB_ETAG_TIMEOUT).json().get("sha"))
    if not re.fullmatch(r"[0-9a-f]{40}", sha):
        raise ValueError("the hub named no commit")
    return sha


def _tree(name: HubName, sha: str) -> Iterator[dict[str, Any]]:
    """The commit's files and folders, from all the pages of its listing."""
    url = f"{constants.ENDPOINT}/api/models/{name.repo}/tree/{sha}?recursive=true"
    while url:
        page = _ask(url, BUSY_STATUSES)
        yield from page.json()
        url = page.links.get("next", {}).get("url")


def _ask(url: str, retried: tuple[int, ...], **options: Any) -> Any:
    """With the client's backoff, which its `model_info` lacks, as does `list_repo_tree` in older versions."""
    headers = utils.build_hf_headers()
    response = utils.http_backoff(
        "GET", url, headers=headers, retry_on_exceptions=(), retry_on_status_codes=retried, **options
    )
    utils.hf_raise_for_status(response)
    return response


class _Bar(tqdm):
    """The client's own draws text only on a terminal, which a notebook is not."""

    def __init__(
        self, *args: Any, desc: str | None = None, disable: bool | None = None, **options: Any
    ) -> None:
        label = desc and one_line(desc)  # a file's name may hold terminal codes
        super().__init__(*args, desc=label, disable=bool(disable), **options)


@contextlib.contextmanager
def _bars(shown: bool) -> Iterator[None]:
    if shown or utils.are_progress_bars_disabled():
        yield
        return
    utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.enable_progress_bars()


def cache_folder() -> Path:
    return Path(os.path.expanduser(constants.HF_HUB_CACHE))


def _home(name: HubName) -> Path:
    return cache_folder() / f"models--{name.repo.replace('/', '--')}"


def _folder(commit: Commit) -> Path:
    return _home(commit.name) / "snapshots" / commit.sha


def cached_file(commit: Commit, path: str) -> Path | None:
    """In the commit's folder, or where an earlier commit left it."""
    places = _folder(commit) / path, _home(commit.name) / "blobs" / commit.blobs[path]
    return next(filter(os.path.isfile, places), None)


def bytes_to_fetch(commit: Commit, paths: Sequence[str]) -> int:
    return sum(commit.sizes[path] for path in paths if not cached_file(commit, path))


def download(commit: Commit, paths: Sequence[str], *, quiet: bool = False) -> Path:
    """Fetch the files, having said how large they are. Returns the commit's folder."""
    name, folder = commit.name, _folder(commit)
    absent = [path for path in commit.sizes if not os.path.isfile(folder / path)]
    # What an earlier commit left unchanged is only linked. That keeps all of it in reach of the branch's name.
    unchanged = [path for path in absent if cached_file(commit, path)]
    new = [path for path in paths if path in absent and path not in unchanged]
    if total := bytes_to_fetch(commit, new):
        check_room(constants.HF_HUB_CACHE, total, _CACHE_VARIABLE)
        if not quiet:
            say(f"downloading {format_gb(total)} from {name}")
    hint = f" (check the network, HF_TOKEN, and the room in {_CACHE_VARIABLE})"
    with explained(f"cannot fetch {name}", hint), _bars(is_watched() and not quiet):
        for path in unchanged + new:
            huggingface_hub.hf_hub_download(name.repo, path, revision=commit.sha, tqdm_class=_Bar)
        if name.revision != commit.sha:
            _point(_home(name) / "refs" / name.revision, commit.sha)
    return folder


def _point(ref: Path, sha: str) -> None:
    """The client notes where a branch is only when it downloads by the branch, and offline use needs that."""
    if not ref.is_file() or ref.read_text() != sha:
        ref.parent.mkdir(parents=True, exist_ok=True)
        write_text(ref, sha)


# Ranges grow, since a later shard's header is a few kilobytes, and a first one's over ten megabytes.
_FIRST_RANGE = 256 << 10
_GROWTH = 4
_LARGEST_RANGE = 8 << 20
_PARTIAL_CONTENT = 206


@contextlib.contextmanager
def open_start(commit: Commit, path: str) -> Iterator[io.BufferedReader]:
    """From the hub's cache, if the file is there. An error's message lacks its subject, the file's name."""
    if cached := cached_file(commit, path):
        with cached.open("rb") as file:
            yield file
    else:
        with contextlib.closing(_chunks(commit, path)) as chunks:
            yield io.BufferedReader(_Stream(chunks))


def _chunks(commit: Commit, path: str) -> Generator[bytes, None, None]:
    """A server that ignores ranges sends the whole file; that is read, too, only until this is closed.

    The client's own `HfFileSystem` would take all of such an answer into memory.
    """
    url = hf_hub_url(commit.name.repo, path, revision=commit.sha)
    size, at, length = commit.sizes[path], 0, _FIRST_RANGE
    with explained("cannot be fetched", " (check the network and HF_TOKEN)"):
        while (start := at) < size:
            with _get(url, start, min(start + length, size)) as response:
                for chunk in response.iter_bytes():
                    at += len(chunk)
                    yield chunk
            if at == start:
                raise ValueError(f"the server sent nothing from byte {start:,}")
            length = min(_GROWTH * length, _LARGEST_RANGE)


@contextlib.contextmanager
def _get(url: str, start: int, stop: int) -> Iterator[Any]:
    headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with utils.http_stream_backoff(
        "GET", url, headers=headers, timeout=timeout, retry_on_status_codes=BUSY_STATUSES
    ) as response:
        utils.hf_raise_for_status(response)
        is_part = response.status_code == _PARTIAL_CONTENT
        sent = response.headers.get("Content-Range", "") if is_part else "bytes 0-"
        if not sent.startswith(f"bytes {start}-"):
            raise ValueError(f"the server did not send the range from byte {start:,}")
        yield response


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count
