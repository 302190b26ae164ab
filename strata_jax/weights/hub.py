"""Downloads from the Hugging Face Hub, into its usual cache, and what that cache holds already."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors, utils

from strata_jax.base.errors import StrataError
from strata_jax.base.notes import is_watched, say
from strata_jax.weights.room import check_room

_CACHE_VARIABLE = "HF_HOME (or HF_HUB_CACHE)"


@contextlib.contextmanager
def _explained(problem: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors come from several HTTP libraries, by version
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StrataError(f"{problem}: {cause}{hint}") from None


def _in_cache(repo: str, name: str) -> bool:
    with _explained("cannot read the hub's cache", f" (check {_CACHE_VARIABLE})"):
        return isinstance(huggingface_hub.try_to_load_from_cache(repo, name), str)


def cached(repo: str, names: Sequence[str]) -> Path | None:
    """The first of the files, if all of them are here already."""
    if all(_in_cache(repo, name) for name in names):
        return Path(str(huggingface_hub.try_to_load_from_cache(repo, names[0])))
    return None


def snapshot(repo: str) -> Path | None:
    """The repository's folder in the cache, whole or not."""
    try:
        return Path(str(huggingface_hub.snapshot_download(repo, local_files_only=True, allow_patterns=[])))
    except (OSError, RuntimeError, ValueError):  # no such folder, no home, or no such name
        return None


def check_snapshot(repo: str, names: Sequence[str]) -> None:
    """Refuse if the cache lacks any of these files, and has a listing which says that the repository has it."""
    with _explained("the hub's cache lacks a part of it"):
        huggingface_hub.snapshot_download(repo, local_files_only=True, allow_patterns=list(names))


def is_offline() -> bool:
    return bool(constants.HF_HUB_OFFLINE)


def list_files(repo: str) -> dict[str, int]:
    if is_offline():
        raise StrataError(f"cannot fetch hf://{repo}, since HF_HUB_OFFLINE is set")
    with _explained(f"cannot fetch hf://{repo}", " (check the name, the network and HF_TOKEN)"):
        api = huggingface_hub.HfApi()
        # A listing has no time limit, and a silent network must not keep us from the cache.
        if snapshot(repo):
            with contextlib.suppress(errors.HfHubHTTPError):
                api.model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        entries = api.list_repo_tree(repo, recursive=True)
        return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}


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


def download(repo: str, sizes: dict[str, int], *, quiet: bool = False) -> Path:
    """Fetch the files, having said how large they are. Returns the repository's folder."""
    if total := sum(size for name, size in sizes.items() if not _in_cache(repo, name)):
        check_room(constants.HF_HUB_CACHE, total, _CACHE_VARIABLE)
        if not quiet:
            say(f"downloading {total / 1e9:.2f} GB from hf://{repo}")
    hint = f" (check the network, HF_TOKEN, and the room in {_CACHE_VARIABLE})"
    with _explained(f"cannot fetch hf://{repo}", hint), _bars(is_watched() and not quiet):
        paths = {name: Path(str(huggingface_hub.hf_hub_download(repo, name))) for name in sizes}
    folders = {path.parents[name.count("/")] for name, path in paths.items()}
    if len(folders) > 1:
        raise StrataError(f"hf://{repo} changed while it was being fetched; try again")
    return folders.pop()
