"""The socket, and the thread that serves it. The caller's thread stays free to load the model and to hear signals."""

import socket
import threading
from collections.abc import Mapping
from typing import Any, Self

import uvicorn

from strata_jax.api.runtime import Runtime
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import say
from strata_jax.server.app import application
from strata_jax.server.connection import Connection
from strata_jax.server.guard import is_loopback
from strata_jax.server.service import Service
from strata_jax.server.settings import KEY_VARIABLE, ServerSettings

_SPARE_CONNECTIONS = 512  # beside those of the queue
_BACKLOG = 256  # so few are accepted at once that a flood cannot crowd out one before it is read
_IDLE_S = 75  # longer than clients keep an idle connection, so that it is they who close it
_LAST_WORDS_S = 5  # for answers that were ended to say so


def _bound(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        listening = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        raise StrataError(f"cannot listen on {host} port {port}: {error}; change --host or --port") from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
    return listening


class Listener:
    """It listens at once, so that a port in use is found before the model loads."""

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
            http=Connection,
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

    def serve(self, runtime: Runtime, defaults: Mapping[str, Any] = {}) -> None:
        """Compiles the programs first, so that the first client need not wait for that."""
        service = Service(runtime, self._settings, defaults)
        service.warm_up()
        self.service = self._app.state.service = service

    def close(self) -> None:
        """Takes no more requests, and gives those under way `drain` seconds, or until an interrupt."""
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
                self.service.helpers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
