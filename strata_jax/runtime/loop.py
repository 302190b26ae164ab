"""The thread that drives the scheduler and the runner, and a caller's end of a request."""

import abc
import asyncio
import contextlib
import hashlib
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.runtime.runner import Runner
from strata_jax.runtime.state import StateLost
from strata_jax.runtime.timeline import Work
from strata_jax.scheduling.request import Request, Summary, Token, Update
from strata_jax.scheduling.scheduler import Scheduler

_WAKE_AT_SHARE = 1 / 4  # of the tokens that a stream may run ahead, so that it is read before it has to pause


class Ticket:
    """Updates wait here, so that the loop never waits for a caller."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.number: int | None = None  # of its sequence, once the loop has taken it
        self._updates: queue.SimpleQueue[Update] = queue.SimpleQueue()  # unlike a lock, safe in a finalizer
        self._wake: Callable[[Update], None] | None = None

    def put(self, update: Update) -> None:
        self._updates.put(update)
        if wake := self._wake:
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                wake(update)

    def get(self) -> Update:
        return self._updates.get()

    async def aget(self) -> Update:
        await self._until_any(0)
        return self._updates.get()

    async def agather(self, seconds: float) -> Update:
        """The updates of about so many seconds as one. None of them waits more than twice that."""
        await self._until_any(seconds)
        updates = [self._updates.get() for _ in range(self._updates.qsize())]
        tokens = tuple(token for update in updates for token in update.tokens)
        return updates[-1]._replace(read=sum(update.read for update in updates), tokens=tokens)

    async def _until_any(self, gather_s: float) -> None:
        """The loop's thread wakes the reader, between two windows: a timer would do so in the middle of one."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        due = loop.time() + gather_s
        room = _WAKE_AT_SHARE * (self.request.ahead or math.inf)  # in tokens

        def wake(update: Update) -> None:
            nonlocal room
            room -= len(update.tokens)
            if update.is_last or room <= 0 or loop.time() >= due:
                loop.call_soon_threadsafe(woken.set)

        overdue = loop.call_at(due + gather_s, woken.set)
        self._wake = wake
        try:
            while self._updates.empty():
                await woken.wait()
                woken.clear()
        finally:
            self._wake = None
            overdue.cancel()


News = dict[str, list[Any]]


def digest(request: Request) -> str:
    """Equal for the same call in two processes, in whatever order their threads make their calls."""
    rest = (
        request.label,
        request.variant,
        request.ahead,
        request.decoded,
        request.origin and request.origin.length,
    )
    return hashlib.sha256(request.prompt.tobytes() + repr(rest).encode()).hexdigest()


def of_arrivals(requests: Mapping[int, Request]) -> News:
    return {"arrivals": [(number, digest(request)) for number, request in requests.items()]}


def of_updates(updates: Iterable[tuple[int, Update]]) -> News:
    def plain(error: BaseException | None) -> str | None:
        if error is None:
            return None
        if isinstance(error, StrataError):
            return str(error)
        return f"the process with the last stage failed: {error!r:.200}"

    return {"updates": [(number, u.read, u.tokens, u.summary, plain(u.error)) for number, u in updates]}


def _token(fields: Sequence[Any]) -> Token:
    token = Token(*fields)
    return token._replace(likeliest=tuple((other, logprob) for other, logprob in token.likeliest))


def _summary(fields: Sequence[Any]) -> Summary:
    summary = Summary(*fields)
    return summary._replace(work=list(map(Work._make, summary.work)))


def updates(news: News) -> Iterator[tuple[int, Update]]:
    """The inverse of `of_updates`."""
    for number, read, tokens, summary, error in news.get("updates", []):
        update = Update(
            read=read,
            tokens=tuple(map(_token, tokens)),
            summary=_summary(summary) if summary else None,
            error=None if error is None else StrataError(error),
        )
        yield number, update


def with_timeline(runner: Runner, number: int, update: Update) -> Update:
    if not update.is_last:
        return update
    return update._replace(timeline=runner.timeline(number, update.summary.work if update.summary else ()))


# The thread that drives the scheduler and the runner.
#
# Callers only post messages and read their tickets, so that an interrupt never finds the state half-changed.

CLOSED = "the engine is closed; load it again"
CANCELLED = "the request was cancelled"

# For how long other answers wait for a grammar's mask: this share of a window's time, or the time of a quick one.
_PATIENCE = 1 / 4
_LEAST_PATIENCE_S = 0.0005
_OVERDUE_S = 0.1  # after which its answer gives up its slot


class _Asked(NamedTuple):
    sequence: int
    at: float


class Loop(abc.ABC):
    """Every method may be called from any thread. `allow`, `cancel` and `close` are safe in a finalizer."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._lock = threading.Lock()  # so that no ticket slips in while the loop ends
        self._ended: BaseException | None = None
        self._thread = threading.Thread(target=self._live, name="strata-loop", daemon=True)
        self._thread.start()

    def refuse_reentry(self) -> None:
        """Call it before any wait for the loop, which cannot answer its own thread or another process."""
        jax_settings.refuse_inherited()
        if threading.current_thread() is self._thread:
            raise StrataError(
                "a drafter or logits processor cannot use the engine that it serves; load a second one"
            )

    @abc.abstractmethod
    def submit(self, tickets: Sequence[Ticket]) -> None:
        """They arrive together, and each ends with a last update."""

    @abc.abstractmethod
    def allow(self, ticket: Ticket, tokens: float) -> None:
        """Let a stream run until it has this many tokens."""

    @abc.abstractmethod
    def cancel(self, ticket: Ticket) -> None: ...

    @abc.abstractmethod
    def _run(self) -> None:
        """Returns, or raises, when the loop is to end."""

    @abc.abstractmethod
    def _stop(self) -> None: ...

    @abc.abstractmethod
    def _abandon(self, update: Update) -> None:
        """Give this to all that are still waiting, now that the loop has ended."""

    def _live(self) -> None:
        ended: BaseException = StrataError(CLOSED)
        try:
            jax_settings.pin_thread()
            self._run()
        except BaseException as error:
            ended = error
        with self._lock:
            self._ended = ended
            self._abandon(Update(error=ended))
        self.runner.close()
        del self.runner

    def close(self) -> None:
        """Waits for the batch under way, unless called by a thread of an engine's own, which that may need."""
        if jax_settings.is_inherited():
            return
        self._stop()
        if not threading.current_thread().name.startswith("strata-"):
            self._thread.join()


class Leader(Loop):
    """Decides, for this process and any others."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._arrivals: list[Ticket] = []
        self._tickets: dict[int, Ticket] = {}
        self._numbers = itertools.count()
        self._is_warm = False
        self._since = self._window_s = 0.0
        self._masks: dict[Future[Any], _Asked] = {}  # that have not come
        super().__init__(runner)

    def submit(self, tickets: Sequence[Ticket]) -> None:
        with self._lock:
            if self._ended:
                raise self._ended
            self._arrivals += tickets
            self._inbox.put(self._take_arrivals)

    def allow(self, ticket: Ticket, tokens: float) -> None:
        self._inbox.put(lambda: self._allow(ticket, tokens))

    def cancel(self, ticket: Ticket) -> None:
        self._inbox.put(lambda: self._cancel(ticket))  # at exit, a finalizer may find no globals

    def _stop(self) -> None:
        self._inbox.put(None)

    def _abandon(self, update: Update) -> None:
        del self.scheduler
        for ticket in [*self._tickets.values(), *self._arrivals]:
            ticket.put(update)

    def _take_arrivals(self) -> None:
        with self._lock:
            arrivals, self._arrivals = self._arrivals, []
        added = {next(self._numbers): ticket for ticket in arrivals}
        self._tickets |= added
        self.runner.hurry()
        for number, ticket in added.items():
            ticket.number = number
            self.scheduler.add(number, ticket.request)
        if self.runner.has_followers:
            self.runner.report(of_arrivals({n: ticket.request for n, ticket in added.items()}))

    def _allow(self, ticket: Ticket, tokens: float) -> None:
        if ticket.number is not None:
            self.scheduler.allow(ticket.number, tokens)

    def _cancel(self, ticket: Ticket) -> None:
        if ticket.number is not None:
            self.scheduler.abort(ticket.number, StrataError(CANCELLED))

    def _lap(self) -> float:
        """The seconds since the last call."""
        before, self._since = self._since, time.perf_counter()
        return self._since - before

    def _run(self) -> None:
        timeout: float | None = None
        while self._read_inbox(timeout):
            if self._tickets and not self._is_warm:
                self._warm_up()
            timeout = self._step()

    def _read_inbox(self, timeout: float | None) -> bool:
        """Waits so long for the first message. Returns whether to go on."""
        with contextlib.suppress(queue.Empty):
            message = self._inbox.get(timeout=timeout)
            if timeout is None and not self._masks:
                self._lap()  # idle time is no request's
            while message is not None:
                message()
                message = self._inbox.get_nowait()
            return False
        return True

    def _patience(self) -> float | None:
        """How much longer to wait for the masks that grammars are working on. None is until they come.

        A quick one is worth a moment, or its answer would miss a window. A slow one must not hold up the others.
        """
        now = time.perf_counter()
        for mask, number in self.scheduler.take_masks().items():
            if mask not in self._masks:
                self._masks[mask] = _Asked(number, now)
                mask.add_done_callback(self._wake)
        for mask, (number, at) in list(self._masks.items()):
            if mask.done() or number not in self._tickets:
                del self._masks[mask]
            elif now - at >= _OVERDUE_S:
                self.scheduler.mask_is_overdue(number, mask)
        if not self._masks:
            return 0
        if len(self._tickets) == 1:
            return None
        latest = max(asked.at for asked in self._masks.values())
        return max(0, latest + max(_LEAST_PATIENCE_S, _PATIENCE * self._window_s) - now)

    def _wake(self, _: object) -> None:
        self._inbox.put(lambda: self.scheduler.mask_has_come())

    def _warm_up(self) -> None:
        try:
            self.runner.warm_up(moves=self.scheduler.memory.cache.budget.total > 0)
        except BaseException as error:
            for number in self._tickets:
                self.scheduler.abort(number, error)
        else:
            self._is_warm = True
            self.scheduler.compiled(self._lap())

    def _step(self) -> float | None:
        """Fill the stages, and settle one batch. Returns how long to wait for a message; None is until one comes."""
        scheduler, runner = self.scheduler, self.runner
        self._discard()
        is_held = self._patience() != 0
        while not is_held and (batch := scheduler.next()):
            self._discard()
            runner.launch(batch)
        self._discard()
        self._deliver()  # only now that the front stages have their work
        patience, oldest = self._patience(), scheduler.oldest
        if is_held or patience != 0:
            return patience
        if oldest is None:
            runner.rest()
            return _OVERDUE_S if self._masks else None
        try:
            outcome = runner.finish(oldest)
        except StateLost:
            scheduler.fail(None)
        except BaseException as error:
            scheduler.fail(error)
        else:
            if outcome.choices:
                self._window_s = outcome.busy_s
            scheduler.settle(outcome, self._lap())
        return 0

    def _discard(self) -> None:
        for batch in self.scheduler.take_discarded():
            self.runner.discard(batch.number)

    def _deliver(self) -> None:
        updates = self.scheduler.take_updates()
        if updates and self.runner.has_followers:
            self.runner.report(of_updates(updates))
        for number, update in updates:
            ticket = self._tickets.pop(number) if update.is_last else self._tickets[number]
            ticket.put(with_timeline(self.runner, number, update))
        if updates:
            # Let the readers run now: one that wakes during a window holds up a core of it.
            time.sleep(0)
