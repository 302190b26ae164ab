"""Downloads from the Hugging Face Hub, into its usual cache."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import utils

from strata_jax.base.errors import StrataError
from strata_jax.base.notes import is_watched, say


@contextlib.contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors come from several HTTP libraries, by version
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StrataError(
            f"cannot fetch hf://{repo}: {cause} (check the name, the network and HF_TOKEN)"
        ) from None


def _in_cache(repo: str, name: str) -> bool:
    return isinstance(huggingface_hub.try_to_load_from_cache(repo, name), str)


def cached(repo: str, names: Sequence[str]) -> Path | None:
    """The first of the files, if all of them are here already."""
    with _explained(repo):
        if all(_in_cache(repo, name) for name in names):
            return Path(str(huggingface_hub.try_to_load_from_cache(repo, names[0])))
    return None


def list_files(repo: str) -> dict[str, int]:
    with _explained(repo):
        entries = huggingface_hub.HfApi().list_repo_tree(repo, recursive=True)
        return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}


def download(repo: str, sizes: dict[str, int], *, quiet: bool = False) -> Path:
    """Fetch the files, having said how large they are. Returns the repository's folder."""
    with _explained(repo):
        total = sum(size for name, size in sizes.items() if not _in_cache(repo, name))
        if total and not quiet:
            say(f"downloading {total / 1e9:.2f} GB from hf://{repo}")
        hide = (quiet or not is_watched()) and not utils.are_progress_bars_disabled()
        if hide:
            utils.disable_progress_bars()
        try:
            paths = {name: huggingface_hub.hf_hub_download(repo, name) for name in sizes}
        finally:
            if hide:
                utils.enable_progress_bars()
    name, path = paths.popitem()
    return Path(str(path)).parents[name.count("/")]
