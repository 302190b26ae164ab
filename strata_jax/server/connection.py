"""One client's connection, which must not hold the server's place for others, or hide that it has closed."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from strata_jax.server.guard import KEY

HEADERS_S = 10  # from a connection's start, or from the first byte of a later request

# Bytes of a body that had no key. A client may read its 401 only after it has sent them.
_MOST_DROPPED = 1 << 20
_SENT_WHOLE = (h11.DONE, h11.MUST_CLOSE)


class Connection(H11Protocol):
    """Uvicorn's own waits for headers for ever, and stops reading at a byte beyond a request."""

    _expiry: asyncio.TimerHandle | None = None
    _dropped = 0

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def was_let_in(self) -> bool:
        """With its latest request."""
        return self.cycle is not None and KEY in self.scope["state"]

    @property
    def _has_whole_request(self) -> bool:
        return self._has_request and self.conn.their_state in _SENT_WHOLE

    @property
    def is_served(self) -> bool:
        """Its request has been let in and has come whole, and its reply is being made or sent."""
        return self.was_let_in and (self._has_whole_request or self.transport.get_write_buffer_size() > 0)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.heard_at = self.loop.time()
        self._watch()
        if self.limit_concurrency and len(self.connections) >= self.limit_concurrency:
            self._make_room()

    def _make_room(self) -> None:
        """Drops the longest silent, of those with no key if there are any. If all are being served, this gets 503."""
        others = (other for other in self.connections if isinstance(other, Connection) and other is not self)
        idle = [other for other in others if not other.is_served]
        if idle:
            oldest = min(idle, key=lambda other: (other.was_let_in, other.heard_at))
            self.connections.discard(oldest)
            oldest.transport.abort()

    def _watch(self) -> None:
        """The time runs while it has no request to answer. That includes the rest of a body that was refused."""
        is_over = self._has_request or self not in self.connections
        if is_over and self._expiry:
            self._expiry.cancel()
            self._expiry = None
        elif not (is_over or self._expiry):
            self._expiry = self.loop.call_later(HEADERS_S, self.transport.abort)

    def data_received(self, data: bytes) -> None:
        """Only by reading on is a disconnect seen. So bytes beyond a request are dropped, and its reply is the last."""
        if self._has_whole_request:
            self.cycle.keep_alive = False
            return
        if self.conn.their_state is h11.SEND_BODY and not (self._has_request or self.was_let_in):
            self._dropped += len(data)
            if self._dropped > _MOST_DROPPED:
                return self.transport.abort()
        self.heard_at = self.loop.time()
        super().data_received(data)
        if self._has_whole_request and self.conn.trailing_data[0]:
            self.cycle.keep_alive = False
            self.flow.resume_reading()
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._watch()
