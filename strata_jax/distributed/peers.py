"""Named messages between the processes of `jax.distributed`.

Each process writes to each other a numbered series of records in the coordinator's store. A record is a small
message, the token for one on the data path, a pulse, or a goodbye. The reader fetches each message at once,
asked for or not, and answers a goodbye with its own: so that answer says that everything has arrived.

A collective would hang on a dead peer, and would need every process to keep one order of hand-overs. Here only
a link's own threads touch the network, so a caller can always give up.
"""

import atexit
import contextlib
import itertools
import os
import queue
import threading
import time
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np

from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.distributed import transport
from strata_jax.distributed.transport import Bytes, Message

FOLDER = "strata-jax"
_LARGEST_IN_STORE = 64 << 10
_PULSE_SECONDS = 0.5
_READ_SECONDS = 2 * _PULSE_SECONDS  # a read that times out stays in the coordinator until its key appears
_CLOSING_SECONDS = 10 * _PULSE_SECONDS  # of silence, after which `close` waits no longer for a peer
_SHORTEST_NAP, _LONGEST_NAP = 5e-5, 0.02
_engines = itertools.count()  # every process creates its engines in the same order


class _Record(NamedTuple):
    """One entry in the store. A pulse has no field set."""

    name: str | None = None  # of a message
    body: bytes = b""
    token: transport.PullToken | None = None  # in place of the body
    is_goodbye: bool = False


class Peers:
    """A process that shows no sign of life for STRATA_JAX_PEER_TIMEOUT seconds (30) is taken for dead.

    Any thread may call any method. Each name is used once between two processes.
    """

    def __init__(self) -> None:
        self._timeout = float(os.environ.get("STRATA_JAX_PEER_TIMEOUT", 30))
        self._changed = threading.Condition()
        self._failure: str | None = None
        folder, me = f"{FOLDER}/{next(_engines)}", jax.process_index()
        self._links = {
            other: _Link(f"{folder}/{me}-{other}", f"{folder}/{other}-{me}", self._changed)
            for other in range(jax.process_count())
            if other != me
        }
        atexit.register(self.close)  # a thread that returns from JAX while Python exits aborts the process

    @property
    def bytes_pulled(self) -> int:
        """How much has come by the data path, rather than through the store."""
        return sum(link.bytes_pulled for link in self._links.values())

    def send(self, name: str, process: int, message: Any) -> None:
        """Send without waiting for the receiver. The message is dropped if that has closed."""
        encoded = transport.encode(message)
        self._raise_failure()
        self._links[process].send(name, encoded)

    def receive(self, name: str, process: int, kind: type[Message]) -> Message:
        link, begin = self._links[process], time.monotonic()
        with self._changed:
            while self._failure is None and name not in link.inbox:
                silence = time.monotonic() - max(begin, link.heard or begin)
                if link.ended:
                    raise StrataError(f"process {process} has closed its engine, or has failed")
                if link.error or silence >= self._timeout:
                    self._stop(self._why_lost(process))
                else:
                    self._changed.wait(self._timeout - silence)
            self._raise_failure()
            data = link.inbox.pop(name)
        return transport.decode(data, kind)

    def close(self) -> None:
        """Say goodbye, also after a failure, and wait until the living peers have what was sent."""
        if jax_settings.is_inherited():
            return
        self._stop("the engine is closed")
        begin = time.monotonic()
        for link in self._links.values():
            link.await_goodbye(begin, self._timeout)
        for link in self._links.values():
            link.join()
        atexit.unregister(self.close)

    def _stop(self, why: str) -> None:
        with self._changed:
            self._failure = self._failure or why
            for link in self._links.values():
                link.say_goodbye()
                link.inbox.clear()
            self._changed.notify_all()

    def _raise_failure(self) -> None:
        if self._failure:
            raise StrataError(self._failure)

    def _why_lost(self, process: int) -> str:
        link = self._links[process]
        if link.error:
            return f"the connection to process {process} is lost ({link.error}); restart all the processes"
        silent = f"process {process} has not answered for {self._timeout:g} s"
        if link.pulling_from:
            silent += f" at {link.pulling_from} (JAX's {transport.ADDRESS_SETTING} chooses the interface)"
        return f"{silent}; restart all the processes"


class _Link:
    """The two series of records between this process and one other, with a thread for each."""

    def __init__(self, outgoing: str, incoming: str, changed: threading.Condition) -> None:
        self.inbox: dict[str, Bytes] = {}
        self.heard: float | None = None
        self.ended = False  # the peer has said goodbye, and all that it sent is in the inbox
        self.error: str | None = None
        self.pulling_from: str | None = None
        self.bytes_pulled = 0
        self._store, self._data, self._changed = transport.Store(), transport.data_path(), changed
        self._outbox: queue.SimpleQueue[_Record] = queue.SimpleQueue()
        self._leaving = False
        self._abandoned = threading.Event()
        self._writer = threading.Thread(target=self._write, args=[outgoing], name="strata-send", daemon=True)
        self._reader = threading.Thread(target=self._read, args=[incoming], name="strata-fetch", daemon=True)
        self._writer.start()
        self._reader.start()

    def send(self, name: str, message: transport.Encoded) -> None:
        if self._leaving:
            return
        if message.has_floats or len(message.data) > _LARGEST_IN_STORE:
            self._outbox.put(_Record(name, token=self._data.offer(message.data)))
        else:
            self._outbox.put(_Record(name, message.data.tobytes()))

    def say_goodbye(self) -> None:
        self._leaving = True
        self._outbox.put(_Record(is_goodbye=True))

    def await_goodbye(self, begin: float, timeout: float) -> None:
        while self._reader.is_alive():
            silent_at = (self.heard or begin) + min(timeout, _CLOSING_SECONDS)
            left = min(silent_at, begin + timeout) - time.monotonic()
            if left <= 0:
                break
            self._reader.join(left)
        self._abandoned.set()

    def join(self) -> None:
        for thread in (self._writer, self._reader):
            thread.join(_CLOSING_SECONDS)  # a call to a coordinator that has vanished may never return

    def _write(self, folder: str) -> None:
        try:
            for number in itertools.count():
                record = _Record()
                with contextlib.suppress(queue.Empty):
                    record = self._outbox.get(timeout=_PULSE_SECONDS)
                self._store.put(f"{folder}/{number}", msgspec.msgpack.encode(record))
                if record.is_goodbye:
                    return
        except Exception as error:
            self._fail(error)

    def _read(self, folder: str) -> None:
        try:
            jax_settings.pin_thread()
            for number in itertools.count():
                key = f"{folder}/{number}"
                if self.ended or (record := self._await_record(key)) is None:
                    return
                self.heard = time.monotonic()
                self._accept(msgspec.msgpack.decode(record, type=_Record))
                self._store.delete(key)
        except Exception as error:
            self._fail(error)

    def _await_record(self, key: str) -> bytes | None:
        while not self._abandoned.is_set():
            try:
                return self._store.get(key, _READ_SECONDS)
            except RuntimeError:  # a lost coordinator fails at once, and counts as silence too
                self._abandoned.wait(_LONGEST_NAP)
        return None

    def _accept(self, record: _Record) -> None:
        data = self._pull(record.token) if record.token else np.frombuffer(record.body, np.uint8)
        with self._changed:
            if record.is_goodbye:
                self.ended = True
                self.say_goodbye()
            elif record.name and data is not None and not self._leaving:
                self.inbox[record.name] = data
            self._changed.notify_all()

    def _pull(self, token: transport.PullToken) -> Bytes | None:
        """A link that is leaving still starts the pull, which frees the sender's copy, but does not wait for it."""
        data, filled = np.empty(token.size, np.uint8), 0
        self.pulling_from = token.address
        for piece in self._data.pull(token):
            begin = time.monotonic()
            while not piece.is_ready():  # JAX has no wait that can be given up
                if self._leaving:
                    return None
                time.sleep(min(_SHORTEST_NAP + (time.monotonic() - begin) / 10, _LONGEST_NAP))
            data[filled : filled + piece.size] = piece
            filled += piece.size
            self.heard = time.monotonic()
        self.pulling_from = None
        self.bytes_pulled += token.size
        return data

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self.error = str(error).partition("\n")[0] or type(error).__name__
            self.say_goodbye()
            self._changed.notify_all()
