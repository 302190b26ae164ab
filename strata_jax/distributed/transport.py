"""JAX's two ways between processes: the coordinator's key-value store, and transfer servers for bulk data.

All use of JAX's private and experimental interfaces for several hosts is here. tests/system/test_peers.py runs it
on the oldest and the newest supported JAX.
"""

import contextlib
import dataclasses
import functools
import ipaddress
import itertools
import json
import math
import resource
import socket
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import distributed
from jax.experimental import transfer
from jaxtyping import UInt8

from strata_jax.base.errors import StrataError

Bytes = UInt8[np.ndarray, " bytes"]
_ALIGNMENT = 16  # enough for any dtype, so that an array can be a view of the bytes
_LENGTH = 8


@dataclasses.dataclass(frozen=True)
class Encoded:
    data: Bytes  # a copy, so the sender may go on to change its arrays
    has_floats: bool


def encode(message: Any) -> Encoded:
    """`message` is dicts, lists and tuples of None, numbers, strings and arrays."""
    arrays: list[np.ndarray] = []

    def describe(value: Any) -> Any:
        if isinstance(value, dict):
            return {"dict": [[key, describe(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return [describe(item) for item in value]
        if isinstance(value, np.ndarray | jax.Array):
            arrays.append(np.asarray(value))
            return {"dtype": _name(value.dtype), "shape": value.shape}
        return value.item() if isinstance(value, np.generic) else value

    description = json.dumps(describe(message)).encode()
    head = np.frombuffer(len(description).to_bytes(_LENGTH, "little") + description, np.uint8)
    parts = []
    for array in [head, *arrays]:
        parts += [array.ravel().view(np.uint8), np.zeros(-array.nbytes % _ALIGNMENT, np.uint8)]
    has_floats = any(array.size and jnp.issubdtype(array.dtype, jnp.inexact) for array in arrays)
    return Encoded(np.concatenate(parts), has_floats)


def decode(data: Bytes) -> Any:
    """Tuples come back as lists, and arrays as views of `data`."""
    end = _LENGTH + int.from_bytes(data[:_LENGTH].tobytes(), "little")

    def build(value: Any) -> Any:
        nonlocal end
        if isinstance(value, list):
            return [build(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "dict" in value:
            return {key: build(item) for key, item in value["dict"]}
        dtype, start = np.dtype(value["dtype"]), end + -end % _ALIGNMENT
        end = start + math.prod(value["shape"]) * dtype.itemsize
        return data[start:end].view(dtype).reshape(value["shape"])

    return build(json.loads(data[_LENGTH:end].tobytes()))


def _name(dtype: np.dtype) -> str:
    if dtype.hasobject or dtype.names:
        raise TypeError(f"an array of {dtype} cannot be sent to another process")
    # bfloat16 and its kin have no code of their own, only a name.
    return dtype.str if dtype.type.__module__ == "numpy" else dtype.name


ADDRESS_SETTING = "jax_cross_host_transfer_socket_address"
_PIECE = 4 << 20  # each piece that arrives is a sign of life, so a long transfer is not taken for a death
_BUFFERS, _BUFFER_BYTES = 4, 512 << 10  # JAX's default is 8 of 256 MB


class Store:
    """Every call raises RuntimeError if the coordinator is lost."""

    def __init__(self) -> None:
        self._client: Any = distributed.global_state.client

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value)

    def get(self, key: str, seconds: float) -> bytes:
        """Also raises RuntimeError if the key does not appear in time."""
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
    """Bytes go from CPU device to CPU device, so the stages' own devices need not be of one kind."""

    def __init__(self) -> None:
        try:
            self._device = jax.local_devices(backend="cpu")[0]
        except RuntimeError:
            raise StrataError("several hosts need JAX's CPU device; add cpu to JAX_PLATFORMS") from None
        self._sharding = jax.device_put(np.uint8(0), self._device).sharding
        host = own_host(distributed.global_state.coordinator_address or "", jax.config.read(ADDRESS_SETTING))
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
        ticket = PullToken(self.address, next(self._numbers), len(data))
        pieces = [jax.device_put(data[at : at + _PIECE], self._device) for at in range(0, len(data), _PIECE)]
        self._server.await_pull(ticket.number, pieces)
        return ticket

    def pull(self, ticket: PullToken) -> list[Any]:
        """JAX arrays on their way. Those from a dead process raise RuntimeError when read, or never become ready."""
        shapes = [
            jax.ShapeDtypeStruct((min(_PIECE, ticket.size - at),), np.uint8, sharding=self._sharding)
            for at in range(0, ticket.size, _PIECE)
        ]
        return self._connect(ticket.address).pull(ticket.number, shapes)


@functools.cache
def data_path() -> DataPath:
    """One for the process: what an engine has offered can still be pulled after that engine has closed."""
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
