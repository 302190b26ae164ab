"""The thread that drives the scheduler and the runner, and a caller's end of a request.

Callers only post messages and read their tickets, so that an interrupt never finds the state half-changed.
"""

import abc
import asyncio
import contextlib
import functools
import hashlib
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.runtime.pipeline import Broadcast, Pipeline
from strata_jax.runtime.runner import Runner
from strata_jax.runtime.sampler import Sampling
from strata_jax.runtime.state import StateLost
from strata_jax.runtime.timeline import Timeline
from strata_jax.scheduling.batch import DraftBatch
from strata_jax.scheduling.request import Request, Update
from strata_jax.scheduling.scheduler import Scheduler

_WAKE_AT_SHARE = 1 / 4  # of the tokens that a stream may run ahead, so that it is read before it has to pause

CLOSED = "the engine is closed; load it again"
CANCELLED = "the request was cancelled"

# For how long other answers wait for a grammar's mask: this share of a window's time, or the time of a quick one.
_PATIENCE = 1 / 4
_LEAST_PATIENCE_S = 0.0005
_OVERDUE_S = 0.1  # after which its answer gives up its slot


class Ticket:
    """A caller's end of a request. Updates wait here, so that the loop never waits for a caller."""

    def __init__(self, request: Request, sampling: Sampling | None = None) -> None:
        """The scheduler gets `request`. The runner gets `sampling`, which one that generates must have."""
        self.request, self.sampling = request, sampling
        self.timeline = Timeline(())  # of this process's stages, once the last update has come
        self.number: int | None = None  # of its sequence, once the loop has taken it
        self._updates: queue.SimpleQueue[Update] = queue.SimpleQueue()  # unlike a lock, safe in a finalizer
        self._wake: Callable[[Update], None] | None = None

    @property
    def digest(self) -> str:
        """A name that is equal for the same call in two processes, in whatever order their threads make calls."""
        request = self.request
        since = request.origin and request.origin.length
        segments = [(segment.start, segment.digest) for segment in request.embedded]
        rest = request.label, request.variant, request.ahead, request.decoded, since, segments
        return hashlib.sha256(request.prompt.tobytes() + repr(rest).encode()).hexdigest()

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
        """Gather the updates of about so many seconds into one. None of them waits more than twice that."""
        await self._until_any(seconds)
        updates = [self._updates.get() for _ in range(self._updates.qsize())]
        tokens = tuple(token for update in updates for token in update.tokens)
        return updates[-1]._replace(prefilled=sum(update.prefilled for update in updates), tokens=tokens)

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


class _Masks:
    """The masks that grammars are working on, and how long the loop should wait for them.

    A quick one is worth a moment, or its answer would miss a window. A slow one must not hold up the others.
    """

    def __init__(
        self, scheduler: Scheduler, samplings: Mapping[int, Sampling], wake: Callable[[], None]
    ) -> None:
        self._scheduler, self._samplings, self._wake = scheduler, samplings, wake
        # Each with its sequence, and when it was asked for.
        self.pending: dict[Future[Any], tuple[int, float]] = {}
        self._awaited: dict[int, Future[Any] | None] = {}  # by the sequence that has no window until it comes

    def _ask(self, now: float) -> None:
        for request in self._scheduler.take_mask_requests():
            guide = self._samplings[request.sequence].guide
            assert guide
            mask = guide.look_ahead(request.tokens, request.rows)
            if request.blocks:
                self._awaited[request.sequence] = mask
            if mask and mask not in self.pending:
                self.pending[mask] = request.sequence, now
                mask.add_done_callback(lambda _: self._wake())

    def poll(self, window_s: float, *, is_alone: bool) -> float | None:
        """Pass on requests and answers. Returns how much longer to wait, where None is until the masks come."""
        now = time.perf_counter()
        self._ask(now)
        if not (self.pending or self._awaited):
            return 0
        for mask, (number, asked_at) in list(self.pending.items()):
            if mask.done() or number not in self._samplings:
                del self.pending[mask]
            elif now - asked_at >= _OVERDUE_S:
                self._scheduler.mask_is_overdue(number)
        for number in [number for number, mask in self._awaited.items() if mask not in self.pending]:
            del self._awaited[number]
            self._scheduler.mask_has_come(number)
            self._wake()  # the sequence may have been passed over in this very step
        if not self.pending:
            return 0
        if is_alone:
            return None
        latest = max(asked_at for _, asked_at in self.pending.values())
        return max(0, latest + max(_LEAST_PATIENCE_S, _PATIENCE * window_s) - now)


class Loop(abc.ABC):
    """The thread that serves an engine's requests.

    Every method may be called from any thread. `allow`, `cancel` and `finalize` are safe in a finalizer.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._lock = threading.Lock()  # so that no ticket slips in while the loop ends
        self._ended: BaseException | None = None
        self._thread = threading.Thread(target=self._live, name="strata-loop", daemon=True)
        self._thread.start()

    def refuse_reentry(self) -> None:
        """Raise where a wait for the loop would never end: on its own thread, or in a forked child."""
        jax_settings.refuse_inherited()
        if threading.current_thread() is self._thread:
            raise StrataError(
                "a drafter or logits processor cannot use the engine that it serves; load a second one"
            )

    @abc.abstractmethod
    def submit(self, tickets: Sequence[Ticket]) -> None:
        """Queue requests. They arrive together, and each ends with a last update."""

    @abc.abstractmethod
    def allow(self, ticket: Ticket, tokens: float) -> None:
        """Let a stream run until it has this many tokens."""

    @abc.abstractmethod
    def cancel(self, ticket: Ticket) -> None: ...

    @abc.abstractmethod
    def _run(self) -> None:
        """Serve requests until the loop is stopped or fails."""

    @abc.abstractmethod
    def _stop(self) -> None: ...

    @abc.abstractmethod
    def _abandon(self, update: Update) -> None:
        """Give this to all that are still waiting, now that the loop has ended."""

    def _timeline(self, number: int, last: Update) -> Timeline:
        return self.pipeline.take_timeline(number, last.summary.work if last.summary else ())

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
        self.pipeline.close()
        del self.pipeline

    def close(self) -> None:
        """End the loop, and wait for the batch under way."""
        self._stop()
        self._thread.join()

    def finalize(self) -> None:
        """End a loop that nobody refers to. The collector may call it on a thread that the loop is waiting for."""
        if jax_settings.is_inherited():
            return
        self._stop()
        if threading.current_thread() is threading.main_thread():
            self._thread.join()


class Leader(Loop):
    """The loop of the process that has the last stage. It decides for any other processes too."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.runner, self.scheduler = runner, scheduler
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._arrivals: list[Ticket] = []
        self._tickets: dict[int, Ticket] = {}
        self._numbers = itertools.count()
        self._is_warm = self._has_served = False
        # To compile before the next request, though it may not need them.
        self._wanted_windows: Sequence[int] = ()
        self._since = self._window_s = 0.0
        self._masks = _Masks(
            scheduler, runner.samplings, wake=functools.partial(self._inbox.put, lambda: None)
        )
        super().__init__(runner.pipeline)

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

    def expect_many(self) -> None:
        """Have the next request compile the wide windows too, which otherwise wait until one is needed."""
        self._inbox.put(self._want_all_windows)

    def warm_up_beside(self, work: Callable[[], object]) -> None:
        """Warm up now, while the calling thread does `work`. The first request tries again if that fails."""
        done = threading.Event()
        self._inbox.put(self._warm_up)
        self._inbox.put(done.set)
        work()
        while self._thread.is_alive() and not done.wait(timeout=1):
            pass

    def _want_all_windows(self) -> None:
        self._wanted_windows = self.scheduler.cold_windows

    def _stop(self) -> None:
        self._inbox.put(None)

    def _abandon(self, update: Update) -> None:
        del self.runner, self._masks  # they hold the weights and the state
        for ticket in [*self._tickets.values(), *self._arrivals]:
            ticket.put(update)

    def _take_arrivals(self) -> None:
        with self._lock:
            arrivals, self._arrivals = self._arrivals, []
        added = {next(self._numbers): ticket for ticket in arrivals}
        self._tickets |= added
        self._has_served = True
        for number, ticket in added.items():
            ticket.number = number
            self.scheduler.add(number, ticket.request)
            if ticket.sampling:
                self.runner.samplings[number] = ticket.sampling
        if self.pipeline.peers:
            self.pipeline.broadcast(Broadcast(arrivals={n: ticket.digest for n, ticket in added.items()}))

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
            if self._tickets and (self._wanted_windows or not self._is_warm):
                self._warm_up()
            timeout = self._step()

    def _read_inbox(self, timeout: float | None) -> bool:
        """Handle the callers' messages, waiting up to `timeout` for the first. Return False once told to stop."""
        with contextlib.suppress(queue.Empty):
            message = self._inbox.get(timeout=timeout)
            if timeout is None and not self._masks.pending:
                self._lap()  # idle time is no request's
            while message is not None:
                message()
                message = self._inbox.get_nowait()
            return False
        return True

    def _patience(self) -> float | None:
        return self._masks.poll(self._window_s, is_alone=len(self._tickets) == 1)

    def _warm_up(self) -> None:
        windows, self._wanted_windows = self._wanted_windows, ()
        try:
            if not self._is_warm:
                self.runner.warm_up(moves=self.scheduler.memory.cache.budget.total > 0)
            if windows:
                self.runner.warm_up_windows(windows)
        except BaseException as error:
            for number in self._tickets:
                self.scheduler.abort(number, error)
        else:
            self._is_warm = True
            self.scheduler.compiled(self._lap(), windows)

    def _step(self) -> float | None:
        """Fill the stages, and settle one batch. Returns how long to wait for a message; None is until one comes."""
        scheduler, runner = self.scheduler, self.runner
        self._discard()
        is_held = self._patience() != 0
        while not is_held and (batch := scheduler.next()):
            self._discard()
            if isinstance(batch, DraftBatch):
                scheduler.settle_drafts(batch, runner.draft(batch))
            else:
                runner.launch(batch)
        self._discard()
        self._deliver()  # only now that the front stages have their work
        patience, oldest = self._patience(), scheduler.oldest
        if is_held or patience != 0:
            return patience
        if oldest is None:
            if self._has_served:  # a lone core is kept for the first request
                self.pipeline.memory.work_ends()
            return _OVERDUE_S if self._masks.pending else None
        try:
            outcome = runner.finish(oldest)
        except StateLost:
            scheduler.fail(None)
        except BaseException as error:
            scheduler.fail(error)
        else:
            if outcome.sampled:
                self._window_s = outcome.stats.busy_s
            scheduler.settle(outcome, self._lap())
        return 0

    def _discard(self) -> None:
        for batch in self.scheduler.take_discarded():
            self.runner.discard(batch.number)

    def _deliver(self) -> None:
        updates = self.scheduler.take_updates()
        if updates:
            self.pipeline.broadcast(Broadcast(updates=updates))
        for number, update in updates:
            ticket = self._tickets[number]
            if update.is_last:
                del self._tickets[number]
                self.runner.samplings.pop(number, None)
                ticket.timeline = self._timeline(number, update)
            ticket.put(update)
        if updates:
            # Let the readers run now: one that wakes during a window holds up a core of it.
            time.sleep(0)
