"""The Hugging Face Hub, through its own client: looking in its cache, listing a commit, and fetching files."""

import contextlib
import dataclasses
import io
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

from strata_jax.base.display import format_gb
from strata_jax.base.errors import StrataError, one_line
from strata_jax.base.notices import is_watched, say
from strata_jax.base.writing import check_room
from strata_jax.weights.names import HubName
from strata_jax.weights.outline import DiskNeed

with warnings.catch_warnings():  # in a notebook with no ipywidgets, tqdm warns and then draws in text
    warnings.filterwarnings("ignore", "IProgress not found")
    import huggingface_hub
    from huggingface_hub import constants, errors, hf_hub_download, utils

_BUSY_STATUSES = (429, 500, 502, 503, 504)  # a request that gets one is worth making again
_RANGE_BYTES = 1 << 20  # a later shard's header is a few kilobytes, and a first one's over ten megabytes
_CACHE_VARIABLE = "HF_HOME (or HF_HUB_CACHE)"
_HINT = f" (check the network, HF_TOKEN, and the room in {_CACHE_VARIABLE})"


def is_offline() -> bool:
    return bool(constants.HF_HUB_OFFLINE)


def snapshot(name: HubName) -> Path | None:
    """The revision's folder in the cache, whole or not, or None if the cache has none."""
    try:
        return _local_snapshot(name, [])
    except (OSError, RuntimeError, ValueError):  # no such folder, no home, or no such name
        return None


def check_snapshot(name: HubName, patterns: Sequence[str]) -> None:
    """Refuse if the cache lacks any of these files, and has a listing which says that the repository has it."""
    with _explained("the hub's cache lacks a part of it"):
        _local_snapshot(name, patterns)


def _local_snapshot(name: HubName, patterns: Sequence[str]) -> Path:
    folder = huggingface_hub.snapshot_download(
        name.repo, revision=name.revision, local_files_only=True, allow_patterns=list(patterns)
    )
    return Path(folder)


def as_cached(name: HubName) -> HubName:
    """The name in the letter case under which the cache has it. The hub ignores case; its client does not."""
    if snapshot(name):
        return name
    try:
        repos = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
    except (errors.CacheNotFound, OSError, RuntimeError, ValueError):  # there is no cache to read
        return name
    alike = [r.repo_id for r in repos if r.repo_type == "model" and r.repo_id.lower() == name.repo.lower()]
    return dataclasses.replace(name, repo=min(alike, default=name.repo))


@dataclasses.dataclass(frozen=True)
class Commit:
    """A repository's files at one moment. Every download names it, since a branch may move between two."""

    name: HubName  # the repository, and the revision that led here
    sha: str
    sizes: dict[str, int]  # of every file, by its path

    def disk_needs(self, paths: Sequence[str]) -> tuple[DiskNeed, ...]:
        """The room that downloading these files would take, if the cache lacks any."""
        size = self._bytes_to_fetch(paths)
        folder = Path(os.path.expanduser(constants.HF_HUB_CACHE))
        return (DiskNeed("download", folder, size),) if size else ()

    def download(self, paths: Sequence[str], *, quiet: bool = False) -> Path:
        """Fetch the files, having said how large they are, and return the commit's folder in the cache."""
        if total := self._bytes_to_fetch(paths):
            check_room(constants.HF_HUB_CACHE, total, _CACHE_VARIABLE)
            if not quiet:
                say(f"downloading {format_gb(total)} from {self.name}")
        with _explained(f"cannot fetch {self.name}", _HINT):
            # One by one, since Ctrl-C would wait for the threads of `snapshot_download` to finish their files.
            for path in paths:
                hf_hub_download(self.name.repo, path, revision=self.sha, tqdm_class=_Bar)
            self._follow_branch(paths)
            return _local_snapshot(dataclasses.replace(self.name, revision=self.sha), [])

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[BinaryIO]:
        """Open the file in the cache, or else on the hub, where only the ranges that are read are fetched.

        An error's message lacks its subject, the file's name.
        """
        cached = huggingface_hub.try_to_load_from_cache(self.name.repo, path, revision=self.sha)
        if isinstance(cached, str):
            with open(cached, "rb") as file:
                yield file
            return
        files = huggingface_hub.HfFileSystem(skip_instance_cache=True)
        with _explained("cannot be fetched", " (check the network and HF_TOKEN)"):
            # Given the size, it does not list the file's folder, which it would do with no backoff.
            remote = files.open(
                f"{self.name.repo}@{self.sha}/{path}", cache_type="none", size=self.sizes[path]
            )
            with io.BufferedReader(remote, _RANGE_BYTES) as file:
                yield file

    def _bytes_to_fetch(self, paths: Sequence[str]) -> int:
        with _explained(f"cannot fetch {self.name}", _HINT):
            files = [hf_hub_download(self.name.repo, path, revision=self.sha, dry_run=True) for path in paths]
        return sum(self.sizes[file.filename] for file in files if file.will_download)

    def _follow_branch(self, paths: Sequence[str]) -> None:
        """Point the cache's branch at this commit, with these files and any earlier ones that have not changed.

        The client notes where a branch is only when a file is asked for by that name. This comes last and
        fetches nothing, so an update that is interrupted leaves the earlier model usable offline.
        """
        repo, branch, earlier = self.name.repo, self.name.revision, snapshot(self.name)
        if earlier and earlier.name == self.sha:
            return
        for path in self.sizes:
            if path in paths or (earlier and (earlier / path).is_file()):
                file = hf_hub_download(repo, path, revision=branch, dry_run=True)
                # The commit is another if the hub did not answer, or if the branch has moved on again.
                if file.is_cached and file.commit_hash == self.sha:
                    hf_hub_download(repo, path, revision=branch)


def list_commit(name: HubName, *, is_patient: bool) -> Commit:
    """List the commit that the revision stands for now. Only if it `is_patient` is a busy hub waited for."""
    if is_offline():
        raise StrataError(f"cannot fetch {name.root}, since HF_HUB_OFFLINE is set")
    with _explained(f"cannot fetch {name.root}", " (check the name, the network and HF_TOKEN)"):
        sha = _commit_hash(name, _BUSY_STATUSES if is_patient else ())
        sizes = {entry["path"]: entry["size"] for entry in _tree(name, sha) if entry["type"] == "file"}
    return Commit(name.root, sha, sizes)


def _commit_hash(name: HubName, retried: tuple[int, ...]) -> str:
    url = f"{constants.ENDPOINT}/api/models/{name.repo}/revision/{quote(name.revision, safe='')}"
    # The time limit keeps a silent network from hiding the cache.
    sha = str(_get(url, retried, timeout=constants.HF_HUB_ETAG_TIMEOUT).json().get("sha"))
    if not re.fullmatch(r"[0-9a-f]{40}", sha):
        raise ValueError("the hub named no commit")
    return sha


def _tree(name: HubName, sha: str) -> Iterator[dict[str, Any]]:
    """Yield the commit's files and folders, from all the pages of its listing."""
    url = f"{constants.ENDPOINT}/api/models/{name.repo}/tree/{sha}?recursive=true"
    while url:
        page = _get(url, _BUSY_STATUSES)
        yield from page.json()
        url = page.links.get("next", {}).get("url")


def _get(url: str, retried: tuple[int, ...], **options: Any) -> Any:
    """Ask with the client's backoff, which its `model_info` lacks, as does `list_repo_tree` in 2.0 and before."""
    headers = utils.build_hf_headers()
    response = utils.http_backoff(
        "GET", url, headers=headers, retry_on_exceptions=(), retry_on_status_codes=retried, **options
    )
    utils.hf_raise_for_status(response)
    return response


@contextlib.contextmanager
def _explained(problem: str, hint: str = "") -> Iterator[None]:
    """Turn any error of the client's into one line that begins with `problem`."""
    try:
        yield
    except StrataError:
        raise
    except errors.RevisionNotFoundError:
        raise StrataError(f"{problem}: the repository has no such revision") from None
    except errors.GatedRepoError:
        raise StrataError(f"{problem}: it is gated; accept its terms on the hub, and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise StrataError(f"{problem}: there is no such repository, or it needs HF_TOKEN") from None
    except Exception as error:  # the client's errors come from several HTTP libraries, by version
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StrataError(f"{problem}: {cause}{hint}") from None


class _Bar(utils.tqdm):
    """The client's progress bar, drawn in a notebook too, and never into a pipe."""

    def __init__(self, *args: Any, desc: str | None = None, **options: Any) -> None:
        label = desc and one_line(desc)  # a file's name may hold terminal codes
        super().__init__(*args, desc=label, **options | {"disable": not is_watched()})
