"""A request's body, from the socket to JSON text that is safe to parse."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from strata_jax.base.errors import StrataError
from strata_jax.server.errors import Failure
from strata_jax.text.json_text import fit_to_parse

STALL_S = 300  # for which a client may leave a request unsent, or a stream unread

_SMALL = 1 << 20  # bytes, for which there is always room
_LARGEST_AT_ONCE = 4


class Bodies:
    """Those of the requests under way."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = 0  # bytes

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise Failure(
                413, f"the request is larger than the limit of {self._limit:,} bytes; raise --max_body"
            )
        if size > _SMALL and self._held > _LARGEST_AT_ONCE * self._limit:
            raise Failure(429, "too many large requests are under way; try again, or raise --max_body")

    @contextlib.asynccontextmanager
    async def of(self, request: Request) -> AsyncIterator[bytearray]:
        """It counts for as long as the block lasts, since what is made of it lasts as long."""
        body = bytearray()
        try:
            if request.method == "POST":
                await self._read(request, body)
            yield body
        finally:
            self._held -= len(body)
            body.clear()  # an error's traceback may refer to it for long

    async def _read(self, request: Request, body: bytearray) -> None:
        self._check(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(STALL_S):
                async for chunk in request.stream():
                    body += chunk
                    self._held += len(chunk)
                    self._check(len(body))
        except (TimeoutError, ClientDisconnect):
            raise Failure(408, f"the request did not arrive whole within {STALL_S} seconds") from None


def json_text(body: bytearray) -> str:
    try:
        return fit_to_parse(body.decode("utf-8-sig"))  # PowerShell's files begin with a BOM
    except ValueError as error:
        raise StrataError(f"the request cannot be read: {error}") from None
