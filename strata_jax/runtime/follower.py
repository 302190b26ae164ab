"""The loop of a process that does not decide: it runs its stages as told, and hands on the results."""

import collections
import dataclasses
import threading
from collections.abc import Sequence

from strata_jax.runtime import loop
from strata_jax.runtime.loop import Loop, Ticket
from strata_jax.runtime.runner import Runner
from strata_jax.scheduling.request import Update


@dataclasses.dataclass(eq=False)
class _Meeting:
    """Of a call in this process and the leader's sequence for the same call. Either may come first."""

    ticket: Ticket | None = None
    early: list[Update] = dataclasses.field(default_factory=list)

    def put(self, update: Update) -> None:
        if self.ticket:
            self.ticket.put(update)
        else:
            self.early.append(update)


class _Queues(dict[str, collections.deque[_Meeting]]):
    """By the digests of their requests."""

    def push(self, digest: str, meeting: _Meeting) -> _Meeting:
        self.setdefault(digest, collections.deque()).append(meeting)
        return meeting

    def pull(self, digest: str) -> _Meeting:
        meeting = self[digest].popleft()
        if not self[digest]:
            del self[digest]
        return meeting


class Follower(Loop):
    """The leader's callers set the pace and cancel, as this process's do at the same places."""

    def __init__(self, runner: Runner) -> None:
        self._asked, self._announced = _Queues(), _Queues()
        self._running: dict[int, _Meeting] = {}
        self._peers = runner.peers
        self._is_wanted = threading.Event()
        super().__init__(runner)

    def submit(self, tickets: Sequence[Ticket]) -> None:
        self._is_wanted.set()
        with self._lock:
            for ticket in tickets:
                digest = loop.digest(ticket.request)
                if digest in self._announced:
                    meeting = self._announced.pull(digest)
                elif self._ended:
                    raise self._ended
                else:
                    meeting = self._asked.push(digest, _Meeting())
                meeting.ticket = ticket
                for update in meeting.early:
                    ticket.put(update)

    def allow(self, ticket: Ticket, tokens: float) -> None:
        return

    def cancel(self, ticket: Ticket) -> None:
        return

    def _stop(self) -> None:
        assert self._peers
        self._peers.close()
        self._is_wanted.set()

    def _run(self) -> None:
        self._is_wanted.wait()  # until the first request, a silent leader may only be late
        for told in self.runner.follow():
            with self._lock:
                for number, digest in told.get("arrivals", []):
                    if digest in self._asked:
                        self._running[number] = self._asked.pull(digest)
                    else:
                        self._running[number] = self._announced.push(digest, _Meeting())
                for number, update in loop.updates(told):
                    meeting = self._running.pop(number) if update.is_last else self._running[number]
                    meeting.put(loop.with_timeline(self.runner, number, update))
                    if update.tokens or update.is_last:
                        self.runner.rest()

    def _abandon(self, update: Update) -> None:
        unannounced = [meeting for queue in self._asked.values() for meeting in queue]
        for meeting in [*self._running.values(), *unannounced]:
            meeting.put(update)
