"""Who may use the server. With no key, the checks keep out web pages, which can reach loopback from a browser."""

import hashlib
import hmac
import ipaddress
import re

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from strata_jax.base.errors import brief
from strata_jax.server.exchange import Failure
from strata_jax.server.reply import error_response
from strata_jax.server.settings import ServerSettings

KEY = "strata_key"  # in the state of a request that was let in: its API key, which is empty if none is needed


def _host_name(header: str) -> str:
    return re.sub(r":\d*\Z", "", header.strip().lower()).strip("[]").removesuffix(".")


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def allowed_origins(settings: ServerSettings) -> list[str]:
    return [origin.strip().lower().removesuffix("/") for origin in settings.allowed_origins]


def _digest(key: str) -> bytes:
    """A key's digest. Digests are compared, so that the time tells nothing of the key's length either."""
    return hashlib.sha256(key.strip().encode()).digest()


class Guard:
    """Middleware that checks the API key or, if there is none, where a request comes from."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._keys, self._origins = app, settings.api_key, allowed_origins(settings)
        self._hosts = {settings.host.lower(), *map(_host_name, settings.allowed_hosts)}

    def _check_key(self, request: Request) -> str:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        matches = [
            key for each in given for key in self._keys if hmac.compare_digest(_digest(each), _digest(key))
        ]
        if not matches:
            raise Failure(
                401, "the API key is missing or wrong; send it as Bearer or x-api-key", "invalid_api_key"
            )
        return matches[0]

    def _check_source(self, request: Request) -> None:
        host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
        name, reached = _host_name(host), request.scope["server"][0]
        if not (is_loopback(name) or name == reached or self._hosts & {name, "*"}):
            raise Failure(
                403, f"the Host {brief(host)} is not allowed; add it to --allowed_hosts, or set --api_key"
            )
        if origin is None:
            return
        is_listed = origin.lower() in self._origins or "*" in self._origins
        if not is_listed and origin != f"http://{host}":
            raise Failure(403, f"the Origin {brief(origin)} is not allowed; add it to --allowed_origins")
        is_json = request.headers.get("content-type", "").startswith("application/json")
        if request.method == "POST" and not is_json:
            raise Failure(415, "a request from a web page must have the Content-Type application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, app = Request(scope), self._app
        try:
            if not self._keys:
                self._check_source(request)
                scope["state"][KEY] = ""
            elif scope["path"].removeprefix("/v1") != "/health":
                scope["state"][KEY] = self._check_key(request)
        except Failure as failure:
            app = error_response(request, failure)
        await app(scope, receive, send)
