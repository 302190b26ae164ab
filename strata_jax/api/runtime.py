"""Loading a model, and the handle through which requests reach the loop that serves it."""

import contextlib
import copy
import functools
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from strata_jax.api.interventions import ModelShape
from strata_jax.api.prompts import TextSide
from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.base.notices import Notices
from strata_jax.config import Config
from strata_jax.drafting.drafters import Propose, users_drafts
from strata_jax.models.model import Model
from strata_jax.models.params import Params
from strata_jax.planning import plan
from strata_jax.planning.planner import Layout, lay_out
from strata_jax.runtime.build import Fingerprint, assemble, engine_params, open_model
from strata_jax.runtime.loop import CLOSED, Leader, Ticket
from strata_jax.runtime.pipeline import Pipeline
from strata_jax.runtime.state import Shapes
from strata_jax.scheduling.request import Request, Summary, Update
from strata_jax.scheduling.scheduler import Load
from strata_jax.text.constraints import Constraints
from strata_jax.text.template import ChatTemplate
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.weights.model_file import ModelFile, check_unchanged


@jax_settings.pinned()
def start(config: Config, params: Mapping[str, Any] | None = None) -> tuple[TextSide, "Runtime"]:
    """Load a model, and start its loop. Closing the runtime also ends the text side's grammar workers."""
    jax_settings.refuse_inherited()
    began, notes = time.perf_counter(), Notices(config.strict)
    file, model = open_model(config, params)
    tokenizer, vocabulary = Tokenizer(file.metadata, name=file.path), model.tokens.shape[0]
    if len(tokenizer) > vocabulary:
        raise StrataError(f"{file.path} has {len(tokenizer)} tokens but {vocabulary} embeddings")
    template = ChatTemplate.of(file.metadata, tokenizer, notes.mention)
    constraints = Constraints(tokenizer, template.for_tools.dialect.syntax)
    layout = lay_out(config, model, notes)
    text = TextSide(tokenizer, template, constraints, notes, vocabulary, layout.config.context)
    return text, Runtime(config, file, model, layout, text, began)


class Runtime:
    """The callers' handle on a running loop: it submits requests, and tells what they ran on.

    The loop, the stages and the weights are reached only through its methods.
    The loop does not refer to it, so the loop ends when the last engine, chat or stream that does is dropped.
    """

    def __init__(
        self, config: Config, file: ModelFile, model: Model, layout: Layout, text: TextSide, began: float
    ) -> None:
        """`began` is the `perf_counter` at which the load began."""
        self.config, self.plan, self.can_cut_back = config, layout.plan, model.can_cut_back
        self.devices = layout.devices  # of each stage
        self.general = {key: value for key, value in file.metadata.items() if key.startswith("general.")}
        self.shape = ModelShape.of(model)
        self._file, self._constraints = file, text.constraints
        with plan.explained(config, self.plan):
            self._loop, self._effective = assemble(layout, model, text.tokenizer, text.notes)
        # The user's drafter goes with each request. It may refer to this engine, which the loop must not keep alive.
        self.drafters: dict[str, Propose] = {}
        if not isinstance(config.draft, str) and self._effective["draft"] != "none":
            self.drafters["user"] = functools.partial(users_drafts, config.draft, text.vocabulary)
        self._mapped = model.mapped
        self._pipeline: Pipeline | None = self._loop.pipeline
        # What `effective` and `totals` give once it is closed.
        self._last: tuple[dict[str, Any], dict[str, float]] = {}, {}
        self._params: Params | None = None
        self._close = weakref.finalize(self, self._loop.finalize)  # which also runs at exit
        self._load_kept_programs(text.tokenizer)
        self.load_s = time.perf_counter() - began

    def _load_kept_programs(self, tokenizer: Tokenizer) -> None:
        """If nothing needs compiling, load the programs and build the tokenizer side by side: both release the GIL."""

        def build_tokenizer() -> None:
            with contextlib.suppress(StrataError):  # prompts of ids do without it
                tokenizer.encode("a")

        if isinstance(self._loop, Leader) and all(s and s.was_warm() for s in self._loop.pipeline.stages):
            self._loop.warm_up_beside(build_tokenizer)

    def check_open(self) -> None:
        jax_settings.refuse_inherited()
        if not self._close.alive:
            raise StrataError(CLOSED)

    def check_files(self) -> None:
        """Fail if the mapped weights have changed. Call it as a request starts or resumes, and before its result."""
        check_unchanged(self._mapped)

    def close(self) -> None:
        if jax_settings.is_inherited():
            return
        self._loop.refuse_reentry()
        self._last = self.effective(), self.totals()
        self._pipeline, self._mapped, self._params = None, (), None
        if self._close.detach():
            self._loop.close()
            self._constraints.close()
            del self._file

    def fingerprint(self) -> Fingerprint:
        self.check_open()
        self.check_files()
        return Fingerprint.of(self._file, self._loop.pipeline.model, self._effective)

    def params(self) -> Params:
        self.check_open()
        self.check_files()
        if self._params is None:
            with jax_settings.pinned():
                self._params = engine_params(self._loop.pipeline)
        return self._params

    def effective(self) -> dict[str, Any]:
        """The configuration's keys as they run."""
        pipeline = self._pipeline
        return copy.deepcopy(self._effective | pipeline.memory.effective() if pipeline else self._last[0])

    def totals(self) -> dict[str, float]:
        """Count what is counted for the whole engine and not for each request, since the load."""
        pipeline = self._pipeline
        return pipeline.totals() if pipeline else self._last[1]

    def finish_repacking(self) -> None:
        """Wait until `repack` has made its copies, so that it does not run beside a measurement."""
        if self._pipeline and (repacker := self._pipeline.memory.repacker):
            repacker.repack_now()

    def state_shapes(self, since: int, length: int) -> Shapes:
        """The arrays in which the state of the positions from `since` to `length` is exported."""
        return self._loop.pipeline.saved_shapes(since, length)

    def load(self) -> Load:
        """How busy the scheduler is. Only the process that leads has one."""
        assert isinstance(self._loop, Leader)
        return self._loop.scheduler.load()

    def expect_many(self) -> None:
        """Have the next request compile what many at once would need. Only the process that leads can."""
        assert isinstance(self._loop, Leader)
        self._loop.expect_many()

    def refuse_reentry(self) -> None:
        """Call it before any wait for the loop, which cannot answer its own thread."""
        self._loop.refuse_reentry()

    def allow(self, ticket: Ticket, tokens: float) -> None:
        """Let a stream run until it has this many tokens."""
        self._loop.allow(ticket, tokens)

    def cancel(self, ticket: Ticket) -> None:
        self._loop.cancel(ticket)

    def submit(self, tickets: Sequence[Ticket]) -> None:
        self._loop.refuse_reentry()
        self.check_open()
        self.check_files()
        self._loop.submit(tickets)

    def check(self, update: Update) -> Update:
        """Raise an update's error, if it has one, in the caller's thread."""
        if update.error is not None:
            with plan.explained(self.config, self.plan):
                raise update.error
        return update

    @contextlib.contextmanager
    def _submitted(self, requests: Sequence[Request]) -> Iterator[list[Ticket]]:
        tickets = list(map(Ticket, requests))
        try:
            self.submit(tickets)
            yield tickets
            self.check_files()
        finally:
            for ticket in tickets:
                self._loop.cancel(ticket)

    def last_update(self, ticket: Ticket) -> Update:
        """Wait for the end of a request that is no stream, so that its last update has all its tokens."""
        while not (update := self.check(ticket.get())).is_last:
            pass
        return update

    def run_all(self, requests: Sequence[Request]) -> list[Summary]:
        """Submit together requests that make no tokens, and wait for them all."""
        with self._submitted(requests) as tickets:
            return [update.summary for update in map(self.last_update, tickets) if update.summary]

    def run(self, request: Request) -> Summary:
        return self.run_all([request])[0]

    async def arun(self, request: Request) -> Summary:
        with self._submitted([request]) as (ticket,):
            summary = None
            while not summary:
                summary = self.check(await ticket.aget()).summary
        return summary
