"""Reading users' text files."""

import webencodings

from strata_jax.base.errors import StrataError
from strata_jax.base.paths import Pathlike, user_path

MAX_TEXT_BYTES = 64 << 20
_READ_BYTES = 1 << 20  # `read` sets aside as much as it is asked for


def text_from(data: bytes, source: str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """UTF-8, or what a byte-order mark says. Line ends become `\\n`."""
    if len(data) > max_bytes:
        raise StrataError(f"{source} is larger than the limit of {max_bytes >> 20} MiB")
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise StrataError(f"{source} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Pathlike, max_bytes: int = MAX_TEXT_BYTES) -> str:
    data = bytearray()
    try:
        with user_path(path).open("rb") as file:  # it may be a pipe, which has no size
            while len(data) <= max_bytes and (more := file.read(_READ_BYTES)):
                data += more
    except OSError as error:
        raise StrataError(f"cannot read {path}: {error.strerror}") from None
    return text_from(bytes(data), str(path), max_bytes)
