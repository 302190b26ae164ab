"""JAX's two ways between processes: the coordinator's key-value store, and transfer servers for bulk data."""

import contextlib
import functools
import ipaddress
import itertools
import resource
import socket
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax.experimental import transfer
from jaxtyping import UInt8

from strata_jax.base import jax_private
from strata_jax.base.errors import StrataError

Bytes = UInt8[np.ndarray, " bytes"]
Message = TypeVar("Message")

_ARRAY, _ERROR = range(2)  # MessagePack's codes for our own types
ADDRESS_SETTING = "jax_cross_host_transfer_socket_address"
_PIECE = 4 << 20  # each piece that arrives is a sign of life, so a long transfer is not taken for a death
_BUFFERS, _BUFFER_BYTES = 4, 512 << 10  # JAX's default is 8 of 256 MB


class Encoded(NamedTuple):
    data: Bytes
    has_floats: bool


def encode(message: Any) -> Encoded:
    """A message as MessagePack. Beside plain values it may hold arrays, and errors, which travel as their text."""
    arrays: list[np.ndarray] = []

    def extension(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, BaseException):
            text = str(value) if isinstance(value, StrataError) else f"another process failed: {value!r:.200}"
            return msgspec.msgpack.Ext(_ERROR, text.encode(errors="replace"))
        if not isinstance(value, np.ndarray | jax.Array) or value.dtype.hasobject or not value.dtype.isnative:
            raise TypeError(f"{value!r:.60} cannot be sent to another process")
        arrays.append(np.asarray(value))
        fields = value.dtype.name, value.shape, arrays[-1].tobytes()
        return msgspec.msgpack.Ext(_ARRAY, msgspec.msgpack.encode(fields))

    data = np.frombuffer(msgspec.msgpack.encode(message, enc_hook=extension), np.uint8)
    return Encoded(data, any(array.size and jnp.issubdtype(array.dtype, jnp.inexact) for array in arrays))


def _from_extension(code: int, data: memoryview) -> np.ndarray | StrataError:
    if code == _ERROR:
        return StrataError(str(data, "utf-8"))
    dtype, shape, values = msgspec.msgpack.decode(data, type=tuple[str, list[int], bytearray])
    return np.frombuffer(values, dtype).reshape(shape)


def decode(data: Bytes, kind: type[Message]) -> Message:
    """The inverse of `encode`, checked against the annotations of `kind`."""
    return msgspec.msgpack.decode(
        data.data, type=kind, ext_hook=_from_extension, dec_hook=lambda _, value: value
    )


class Store:
    """The coordinator's key-value store. Every call raises RuntimeError if the coordinator is lost."""

    def __init__(self) -> None:
        self._client, _ = jax_private.coordinator()

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value)

    def get(self, key: str, seconds: float) -> bytes:
        """Wait for a key's value, and raise RuntimeError if it does not appear in time."""
        return bytes(self._client.blocking_key_value_get_bytes(key, round(seconds * 1000)))

    def delete(self, key: str) -> None:
        self._client.key_value_delete(key)

    def keys(self, folder: str) -> list[str]:
        return [key for key, _ in self._client.key_value_dir_get_bytes(folder)]


class PullToken(NamedTuple):
    """What another process needs to pull some bytes, once."""

    address: str
    number: int
    size: int


class DataPath:
    """Moves bulk data between hosts, from CPU device to CPU device, so that their GPUs may differ."""

    def __init__(self) -> None:
        try:
            self._device = jax.local_devices(backend="cpu")[0]
        except RuntimeError:
            raise StrataError("several hosts need JAX's CPU device; add cpu to JAX_PLATFORMS") from None
        self._sharding = jax.device_put(np.uint8(0), self._device).sharding
        _, coordinator = jax_private.coordinator()
        host = own_host(coordinator, jax.config.read(ADDRESS_SETTING))
        start = functools.partial(
            transfer.start_transfer_server, self._device.client, f"{host}:0", [f"{host}:0"]
        )
        try:
            self._server = start(*_sending_buffers())
            puller = start(_BUFFERS, _BUFFER_BYTES)  # apart, since its buffers must hold those of any sender
        except RuntimeError as error:
            raise StrataError(f"cannot listen on {host} ({error}); set JAX's {ADDRESS_SETTING}") from None
        self.address: str = self._server.address()
        self._connect = functools.cache(puller.connect)
        self._numbers = itertools.count()

    def offer(self, data: Bytes) -> PullToken:
        """The server holds `data` until it has been pulled."""
        token = PullToken(self.address, next(self._numbers), len(data))
        pieces = [jax.device_put(data[at : at + _PIECE], self._device) for at in range(0, len(data), _PIECE)]
        self._server.await_pull(token.number, pieces)
        return token

    def pull(self, token: PullToken) -> list[Any]:
        """Start to fetch a token's pieces. Those from a dead process raise when read, or never become ready."""
        shapes = [
            jax.ShapeDtypeStruct((min(_PIECE, token.size - at),), np.uint8, sharding=self._sharding)
            for at in range(0, token.size, _PIECE)
        ]
        return self._connect(token.address).pull(token.number, shapes)


@functools.cache
def data_path() -> DataPath:
    """Return the process's one data path. What an engine has offered can still be pulled after it has closed."""
    return DataPath()


def _sending_buffers() -> tuple[int, int]:
    """How many, and how large. Those in flight are locked memory, and a transfer that passes `ulimit -l` stalls."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    share = limit // 4  # the limit is for all of a user's processes together
    if limit == resource.RLIM_INFINITY or share >= _BUFFERS * _BUFFER_BYTES:
        return _BUFFERS, _BUFFER_BYTES
    return 1, min(max(share, resource.getpagesize()), _BUFFER_BYTES)


def own_host(coordinator: str, setting: str) -> str:
    """The interface to listen on: that of JAX's own setting, or else the one that leads to the coordinator.

    The setting's port is left to JAX, which starts a server of its own there.
    """
    chosen = setting.rpartition(":")[0]
    with contextlib.suppress(ValueError):
        if not ipaddress.ip_address(chosen.strip("[]")).is_unspecified:
            return chosen
    host, _, port = coordinator.rpartition(":")
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)  # chooses a route, and sends nothing
                own = probe.getsockname()[0]
                return f"[{own}]" if family == socket.AF_INET6 else own
    raise StrataError(f"no route to the coordinator {coordinator}; set JAX's {ADDRESS_SETTING}")
