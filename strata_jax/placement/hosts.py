"""Messages between the processes of `jax.distributed`, through its key-value store.

A collective would hang on a dead peer and would need every process to keep one order of hand-overs.
A keyed message needs neither, and does not care whether the two devices are of one kind.
"""

import contextlib
import itertools
import os
import threading
import time
from typing import Any

import jax
from flax import serialization
from jax._src import distributed  # the store has no public name; the supported JAX versions are tested

from strata_jax.base.errors import StrataError

_POLL_MS = 1000
_PIECE = 1 << 21  # under gRPC's usual limit for one message
_engines = itertools.count()  # every process creates its engines in the same order


class Peers:
    """A process that shows no sign of life for STRATA_JAX_PEER_TIMEOUT seconds (30) is taken for dead."""

    def __init__(self) -> None:
        self._store: Any = distributed.global_state.client
        self._prefix, self._me = f"strata-jax/{next(_engines)}", jax.process_index()
        self._timeout = float(os.environ.get("STRATA_JAX_PEER_TIMEOUT", 30))
        self._stopped = threading.Event()
        self._pulse = threading.Thread(target=self._beat, name="strata-pulse", daemon=True)
        self._pulse.start()

    def _beat(self) -> None:
        for beat in itertools.count():
            with contextlib.suppress(RuntimeError):  # a lost coordinator is reported by whoever waits
                self._store.key_value_set(f"{self._prefix}/pulse/{self._me}", str(beat), allow_overwrite=True)
            if self._stopped.wait(1):
                return

    def send(self, name: str, process: int, message: Any) -> None:
        """`message` is dicts and lists of numbers and arrays."""
        data, key = (
            serialization.msgpack_serialize(jax.device_get(message)),
            f"{self._prefix}/{process}/{name}",
        )
        pieces = [data[at : at + _PIECE] for at in range(0, len(data), _PIECE)]
        for i, piece in enumerate(pieces):
            self._store.key_value_set_bytes(f"{key}/{i}", bytes([i + 1 < len(pieces)]) + piece)

    def receive(self, name: str, process: int) -> Any:
        key = f"{self._prefix}/{self._me}/{name}"
        pieces: list[bytes] = []
        while not pieces or pieces[-1][0]:
            pieces.append(self._wait(f"{key}/{len(pieces)}", process))
        self._store.key_value_delete(key)
        return serialization.msgpack_restore(b"".join(piece[1:] for piece in pieces))

    def _wait(self, key: str, process: int) -> bytes:
        pulse, since = None, time.monotonic()
        while time.monotonic() - since < self._timeout and not self._stopped.is_set():
            with contextlib.suppress(RuntimeError):
                return bytes(self._store.blocking_key_value_get_bytes(key, _POLL_MS))
            try:
                if (beat := self._store.key_value_try_get(f"{self._prefix}/pulse/{process}")) != pulse:
                    pulse, since = beat, time.monotonic()
            except RuntimeError:
                self._stopped.wait(0.1)
        self._stopped.set()
        raise StrataError(
            f"process {process} has not answered for {self._timeout:g} s; restart all the processes"
        )

    def close(self) -> None:
        """Also the way to tell the others that this process has failed."""
        self._stopped.set()
        self._pulse.join()
