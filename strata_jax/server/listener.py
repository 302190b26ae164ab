"""The socket, its connections, and the thread that serves them."""

import asyncio
import socket
import threading
from collections.abc import Mapping
from typing import Any, Self

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from strata_jax.api.prompts import TextSide
from strata_jax.api.runtime import Runtime
from strata_jax.base.errors import StrataError
from strata_jax.base.notices import say
from strata_jax.server.app import application
from strata_jax.server.guard import KEY, is_loopback
from strata_jax.server.service import Service
from strata_jax.server.settings import KEY_VARIABLE, ServerSettings

HEADERS_S = 10  # from a connection's start, or from the first byte of a later request
_SPARE_CONNECTIONS = 512  # beside those of the queue
_BACKLOG = 256  # so few are accepted at once that a flood cannot crowd out one before it is read
_IDLE_S = 75  # longer than clients keep an idle connection, so that it is they who close it
_LAST_WORDS_S = 5  # for answers that were ended to say so

# Bytes of a body that had no key. A client may read its 401 only after it has sent them.
_MOST_DROPPED = 1 << 20
_SENT_WHOLE = (h11.DONE, h11.MUST_CLOSE)


class _Connection(H11Protocol):
    """An HTTP connection. Uvicorn's own waits for headers for ever, and stops reading beyond a request."""

    _expiry: asyncio.TimerHandle | None = None
    _dropped = 0

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def was_let_in(self) -> bool:
        """Whether its latest request passed the guard."""
        return self.cycle is not None and KEY in self.scope["state"]

    @property
    def _has_whole_request(self) -> bool:
        return self._has_request and self.conn.their_state in _SENT_WHOLE

    @property
    def is_served(self) -> bool:
        """Whether its request has been let in and has come whole, and its reply is being made or sent."""
        return self.was_let_in and (self._has_whole_request or self.transport.get_write_buffer_size() > 0)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.heard_at = self.loop.time()
        self._watch()
        if self.limit_concurrency and len(self.connections) >= self.limit_concurrency:
            self._make_room()

    def _make_room(self) -> None:
        """Drop the longest silent connection, and first one with no key. If all are being served, this gets 503."""
        others = (other for other in self.connections if isinstance(other, _Connection) and other is not self)
        idle = [other for other in others if not other.is_served]
        if idle:
            oldest = min(idle, key=lambda other: (other.was_let_in, other.heard_at))
            self.connections.discard(oldest)
            oldest.transport.abort()

    def _watch(self) -> None:
        """Run the deadline while there is no request to answer, which includes the rest of a refused body."""
        is_over = self._has_request or self not in self.connections
        if is_over and self._expiry:
            self._expiry.cancel()
            self._expiry = None
        elif not (is_over or self._expiry):
            self._expiry = self.loop.call_later(HEADERS_S, self.transport.abort)

    def data_received(self, data: bytes) -> None:
        """Keep reading, to see a disconnect. Bytes beyond a request are dropped, and its reply is then the last."""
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


def _bound(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        listening = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        raise StrataError(f"cannot listen on {host} port {port}: {error}; change --host or --port") from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
    return listening


class Listener:
    """The HTTP server. It listens at once, so that a port in use is found before the model loads."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings, self._app = settings, application(settings)
        listening = _bound(settings.host, settings.port)
        host, port, *_ = listening.getsockname()
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if not settings.api_key and not is_loopback(host):
            say(f"anyone who can reach {self.url} can use it; set --api_key or {KEY_VARIABLE}")
        config = uvicorn.Config(
            self._app,
            log_config=None,
            access_log=False,
            http=_Connection,
            backlog=_BACKLOG,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            limit_concurrency=settings.max_queue + _SPARE_CONNECTIONS,
            timeout_keep_alive=_IDLE_S,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listening],), name="strata-http", daemon=True
        )
        self._thread.start()
        self.service: Service | None = None

    def serve(self, text: TextSide, runtime: Runtime, defaults: Mapping[str, Any] = {}) -> None:
        """Begin to answer with this model, once it is warm. `defaults` are options for requests that name none."""
        service = Service(text, runtime, self._settings, defaults)
        service.warm_up()
        self.service = self._app.state.service = service

    def close(self) -> None:
        """Take no more requests, and give those under way `drain` seconds, or until an interrupt."""
        self._server.should_exit = True
        try:
            self._thread.join(self._settings.drain)
        finally:
            if self.service and self._thread.is_alive():
                self.service.stop()
                self._thread.join(_LAST_WORDS_S)
            self._server.force_exit = True
            self._thread.join()
            if self.service:
                self.service.threads.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
