"""The loop of a process that does not decide: it runs its stages as told, and hands on the results."""

import collections
import dataclasses
import threading
from collections.abc import Sequence

from strata_jax.runtime.loop import Loop, Ticket
from strata_jax.runtime.pipeline import Broadcast, Flight, Pipeline
from strata_jax.runtime.timeline import Timeline
from strata_jax.scheduling.request import Update


@dataclasses.dataclass(eq=False)
class _Meeting:
    """Joins a call in this process to the leader's sequence for the same call. Either may come first."""

    ticket: Ticket | None = None
    timeline: Timeline | None = None
    unsent: list[Update] = dataclasses.field(default_factory=list)

    def put(self, *updates: Update) -> None:
        """Pass on these updates and any earlier ones, if the call has come."""
        self.unsent += updates
        if self.ticket:
            self.ticket.timeline = self.timeline or self.ticket.timeline
            for update in self.unsent:
                self.ticket.put(update)
            self.unsent.clear()


class _Queues(dict[str, collections.deque[_Meeting]]):
    """Meetings that wait for their other side, by the digests of their requests."""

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

    def __init__(self, pipeline: Pipeline) -> None:
        self._asked, self._announced = _Queues(), _Queues()
        self._running: dict[int, _Meeting] = {}
        self._peers = pipeline.peers
        self._is_wanted = threading.Event()
        super().__init__(pipeline)

    def submit(self, tickets: Sequence[Ticket]) -> None:
        self._is_wanted.set()
        with self._lock:
            for ticket in tickets:
                digest = ticket.digest
                if digest in self._announced:
                    meeting = self._announced.pull(digest)
                elif self._ended:
                    raise self._ended
                else:
                    meeting = self._asked.push(digest, _Meeting())
                meeting.ticket = ticket
                meeting.put()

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
        flights: dict[int, Flight] = {}
        while True:
            message = self.pipeline.receive_broadcast()
            flights = {
                n: flight for n, flight in flights.items() if flight.latest and not flight.latest.done()
            }
            if message.launch:
                flights[message.launch.number] = self.pipeline.launch(message.launch)
            if message.discard in flights:
                self.pipeline.discard(flights.pop(message.discard))
            with self._lock:
                self._meet(message)

    def _meet(self, message: Broadcast) -> None:
        for number, digest in message.arrivals.items():
            is_asked = digest in self._asked
            self._running[number] = (
                self._asked.pull(digest) if is_asked else self._announced.push(digest, _Meeting())
            )
        for number, update in message.updates:
            meeting = self._running[number]
            if update.is_last:
                del self._running[number]
                meeting.timeline = self._timeline(number, update)
            meeting.put(update)
            if not self._running:
                self.pipeline.memory.work_ends()

    def _abandon(self, update: Update) -> None:
        unannounced = [meeting for queue in self._asked.values() for meeting in queue]
        for meeting in [*self._running.values(), *unannounced]:
            meeting.put(update)
