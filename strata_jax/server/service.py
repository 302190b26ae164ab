"""A loaded model as the routes use it: from a job to its answers, within the server's limits."""

import asyncio
import contextlib
import datetime
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from strata_jax.api import inspection, streams
from strata_jax.api.generation import Generation
from strata_jax.api.options import Options, with_seed
from strata_jax.api.prompts import prompt_ids
from strata_jax.api.runtime import Runtime
from strata_jax.base import pacing
from strata_jax.base.errors import StrataError
from strata_jax.decoding.batch import TopLogprobs
from strata_jax.scheduling.course import new_number
from strata_jax.scheduling.request import Tenant
from strata_jax.server import agents, errors, tasks
from strata_jax.server.errors import Failure
from strata_jax.server.exchange import Event, Exchange, Job, Served, Start
from strata_jax.server.helpers import Helpers
from strata_jax.server.metrics import Metrics
from strata_jax.server.queueing import Queue, Reservation
from strata_jax.server.settings import ServerSettings, default_options
from strata_jax.text.tokenizer import too_long
from strata_jax.weights.names import short_name

Emit = Callable[[Iterable[Event]], Awaitable[None]]
_Scores = list[tuple[float, TopLogprobs]]

MAX_PROMPT_TOKENS = 1 << 22  # of a request, counting each prompt once for each of its answers
MAX_LOGPROBS = 1 << 19  # of a reply. Each takes some hundred bytes until it is sent

_GATHER_S = 0.06  # of tokens in one write, since each write takes a core from the model for a moment


def _copies(options: Options, count: int) -> list[Options]:
    """With a seed, each further answer has the next one."""
    if options.seed is None:
        return [options] * count
    return [with_seed(options, options.seed + i) for i in range(count)]


def _within_logprobs(job: Job, options: Options, prompts: Sequence[list[int]], context: int) -> Options:
    """A request that sets no `max_tokens` gets as many as the limit leaves."""
    if job.options.get("top_logprobs") is None:
        return options
    left = MAX_LOGPROBS // (job.copies * max(options.top_logprobs, 1))  # tokens of one answer to each prompt
    if job.scores_prompt:
        left -= sum(map(len, prompts))
    if sum(min(options.max_tokens, context - len(ids)) for ids in prompts) <= left:
        return options
    if job.options.get("max_tokens") is None and left >= len(prompts):
        return options.replace(max_tokens=left // len(prompts))
    raise StrataError(
        f"the reply could have more than the limit of {MAX_LOGPROBS:,} log-probabilities; "
        "lower max_tokens, n or top_logprobs, or send fewer prompts"
    )


class Service:
    """Only the event loop's thread uses it, but for what its helpers run."""

    def __init__(self, runtime: Runtime, settings: ServerSettings, defaults: Mapping[str, Any]) -> None:
        self.runtime, self.settings = runtime, settings
        self.defaults = default_options(runtime.general, runtime.context, defaults)
        name = settings.model_name or short_name(runtime.config.model)
        self.served = Served(name, runtime.tokenizer, runtime.vocabulary)
        self.queue = Queue(runtime.plan.slots, settings.max_queue)
        self.metrics = Metrics(runtime)
        self._is_stopping = False
        self.helpers = Helpers(others_wait=lambda: self._answering)
        self._answering = 0  # requests that the engine has

    def options(self, job: Job) -> Options:
        given = {name: value for name, value in job.options.items() if value is not None}
        variables: dict[str, Any] = {"date": datetime.datetime.now().isoformat(timespec="minutes")}
        if given.get("tools"):
            variables |= agents.TEMPLATE_ARGS
        variables |= self.defaults.template_args or {}
        asked = given.get("template_args", {})
        if "reasoning_effort" in given or "enable_thinking" in asked:
            given.setdefault("thinking", None)  # the client's wish comes before the server's default
        given["template_args"] = variables | asked
        return self.defaults.replace(**given)

    def _prompts(self, job: Job, options: Options) -> list[list[int]]:
        runtime, prompts, total = self.runtime, [], 0
        for prompt in job.prompts:
            pacing.checkpoint()
            ids = prompt_ids(runtime, prompt, options)
            if len(ids) >= runtime.context and not options.raw:  # an empty answer would tell an agent nothing
                raise too_long(len(ids), runtime.context)
            prompts.append(ids)
            total += len(ids) * job.copies
            if total > max(MAX_PROMPT_TOKENS, runtime.context):
                raise StrataError(
                    f"the prompts, times n, have more than the limit of {MAX_PROMPT_TOKENS:,} tokens"
                )
        return prompts

    def _generations(self, job: Job, options: Options) -> list[Generation]:
        prompts, generations = self._prompts(job, options), []
        copies = _copies(_within_logprobs(job, options, prompts, self.runtime.context), job.copies)
        how: dict[str, Any] = {
            "streamed": job.stream,
            "hides_thinking": not options.raw,
            "uses_cache": job.uses_cache,
            "tenant": Tenant(job.tenant, new_number()),
        }
        for ids in prompts:
            for own in copies:
                pacing.checkpoint()
                generations.append(Generation(self.runtime, ids, own, **how))
        return generations

    async def prepare(self, exchange: Exchange) -> list[Generation]:
        """Finds whatever is wrong with a job, while its reply can still have a status to say so."""

        def prepared() -> list[Generation]:
            exchange.options = self.options(exchange.job)
            return self._generations(exchange.job, exchange.options)

        generations = await self.helpers.run(prepared)
        exchange.warnings += generations[0].warnings
        return generations

    async def run(
        self, exchange: Exchange, generations: list[Generation], place: Reservation, emit: Emit
    ) -> None:
        """Raises only `Failure`. Cancelling it cancels the work."""
        job = exchange.job
        scores: dict[int, _Scores] = {}  # by prompt
        scoring = [asyncio.Lock() for _ in job.prompts]

        async def send(events: Iterable[Event]) -> None:
            with self.queue.sending(place):
                await emit(events)

        async def scores_of(number: int, prompt: list[int]) -> _Scores:
            async with scoring[number]:
                if number not in scores:
                    scores[number] = await inspection.prompt_scores(
                        self.runtime, prompt, job.options["top_logprobs"]
                    )
            return scores[number]

        async def answer(index: int, generation: Generation) -> None:
            async with self.queue.turn(place, generation):
                own = await scores_of(index // job.copies, generation.prompt) if job.scores_prompt else []
                events = exchange.on_start(index, Start(generation.prompt, own))
                await send(await self.helpers.run(lambda: list(events)) if own else events)
                await self._relay(exchange, index, generation, send)

        self._answering += 1
        try:
            await tasks.all_of(answer(*each) for each in enumerate(generations))
            await emit(exchange.on_end())
        except Exception as error:
            raise errors.stopping() if self._is_stopping else errors.of_work(error) from None
        finally:
            self._answering -= 1
            for generation in generations:
                generation.cancel()

    async def _relay(self, exchange: Exchange, index: int, generation: Generation, emit: Emit) -> None:
        async with contextlib.aclosing(streams.async_bursts(generation, _GATHER_S)) as bursts:
            async for steps in bursts:
                if generation.result:
                    self.metrics.count_result(generation.result)
                ending = generation.ending
                await emit(event for step in steps for event in exchange.on_step(index, step, ending))

    def warm_up(self) -> None:
        """A damaged tokenizer is found here, and not by a client."""
        job = Job(prompts=[[0]], options={"max_tokens": 1, "raw": True})
        self.runtime.tokenizer.encode("a")
        streams.results(self.runtime, self._generations(job, self.options(job)))

    def check_health(self) -> None:
        """Anyone may ask, so the reply does not name the file."""
        try:
            self.runtime.check_open()
            self.runtime.check_files()
        except StrataError:
            raise Failure(503, "the engine is closed, or its model's file has changed") from None

    def stop(self) -> None:
        """Any thread may call it. Requests that are still under way fail."""
        self._is_stopping = True
        self.helpers.stop()
        self.runtime.close()
