"""Reading the start of a file in the hub, and no more of it than is needed."""

import contextlib
import io
from collections.abc import Generator, Iterator
from typing import Any

from huggingface_hub import constants, hf_hub_url, utils

from strata_jax.weights import hub

# Ranges grow, since a later shard's header is a few kilobytes, and a first one's over ten megabytes.
_FIRST_RANGE = 256 << 10
_GROWTH = 4
_LARGEST_RANGE = 8 << 20
_PARTIAL_CONTENT = 206


@contextlib.contextmanager
def open_start(commit: hub.Commit, path: str) -> Iterator[io.BufferedReader]:
    """From the hub's cache, if the file is there. An error's message lacks its subject, the file's name."""
    if cached := hub.cached_file(commit, path):
        with cached.open("rb") as file:
            yield file
    else:
        with contextlib.closing(_chunks(commit, path)) as chunks:
            yield io.BufferedReader(_Stream(chunks))


def _chunks(commit: hub.Commit, path: str) -> Generator[bytes, None, None]:
    """A server that ignores ranges sends the whole file; that is read, too, only until this is closed.

    The client's own `HfFileSystem` would take all of such an answer into memory.
    """
    url = hf_hub_url(commit.name.repo, path, revision=commit.sha)
    size, at, length = commit.sizes[path], 0, _FIRST_RANGE
    with hub.explained("cannot be fetched", " (check the network and HF_TOKEN)"):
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
        "GET", url, headers=headers, timeout=timeout, retry_on_status_codes=hub.BUSY_STATUSES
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
