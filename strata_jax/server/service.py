"""A loaded model as the routes use it: from a job to its answers, within the server's limits."""

import asyncio
import contextlib
import datetime
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from strata_jax.api import inspection
from strata_jax.api.generation import Generation, results
from strata_jax.api.options import Options, with_seed
from strata_jax.api.prompts import TextSide, prompt_ids
from strata_jax.api.result import Result
from strata_jax.api.runtime import Runtime
from strata_jax.base import pacing
from strata_jax.base.errors import StrataError
from strata_jax.scheduling.batch import TopLogprobs
from strata_jax.scheduling.positions import new_number
from strata_jax.scheduling.request import Tenant
from strata_jax.server import fields, queueing
from strata_jax.server.exchange import Event, Exchange, Failure, Job, Served, Start, of_work, stopping
from strata_jax.server.queueing import Helpers, Queue, Reservation
from strata_jax.server.settings import ServerSettings, default_options
from strata_jax.text.tokenizer import too_long
from strata_jax.weights.names import short_name

Emit = Callable[[Iterable[Event]], Awaitable[None]]
_Scores = list[tuple[float, TopLogprobs]]

MAX_PROMPT_TOKENS = 1 << 22  # of a request, counting each prompt once for each of its answers
MAX_LOGPROBS = 1 << 19  # of a reply. Each takes some hundred bytes until it is sent

_GATHER_S = 0.06  # of tokens in one write, since each write takes a core from the model for a moment

# The engine's counters, each with its meaning.
_COUNTERS = {
    "windows": "Decode windows that answers were in",
    "drafted": "Draft tokens proposed",
    "accepted": "Draft tokens accepted",
    "guesses": "Windows started on a guess",
    "guesses_held": "Guesses that held",
    "set_aside": "Times that an answer gave up its slot",
    "expert_hits": "Uses of an expert that was on its device",
    "expert_misses": "Uses of an expert that was not",
    "expert_swaps": "Experts brought to a device",
}
_PHASES = ("queue", "prefill", "decode")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    """Prometheus's metrics. An answer is counted when it ends, so that of a dropped request is left out."""

    def __init__(self, runtime: Runtime) -> None:
        self._registry = prometheus_client.CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="strata", registry=self._registry)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(name, meaning, namespace="strata", registry=self._registry).set_function(read)

        self.requests = counter(
            "requests", "Requests by status; 499 if the client left first", "route", "status"
        )
        self._prompt = counter("prompt_tokens", "Tokens of prompts")
        self._cached = counter("cached_tokens", "Tokens of prompts that came from the prefix cache")
        self._generated = counter("generated_tokens", "Tokens of answers")
        self._counters = {name: counter(name, meaning) for name, meaning in _COUNTERS.items()}
        self._seconds = Histogram(
            "strata_phase_seconds",
            "An answer's time in each phase",
            ["phase"],
            registry=self._registry,
            buckets=_SECONDS,
        )
        load, plan, pages = runtime.load, runtime.plan, runtime.plan.capacity.pages
        gauge("answers_running", "Answers that have a slot", lambda: load().running)
        gauge("answers_waiting", "Answers that wait for one", lambda: load().waiting)
        gauge("slots", "Answers that can run at once", lambda: plan.slots)
        gauge(
            "kv_pool_used_ratio",
            "The share of pages that running answers hold",
            lambda: 1 - load().free_pages / pages,
        )
        gauge("prefix_cache_bytes", "State that is kept for later requests", lambda: load().cached_bytes)
        gauge("experts", "Experts in all layers", lambda: plan.experts)
        gauge("experts_resident", "Those of them that are on a device", lambda: plan.resident_experts)
        prometheus_client.ProcessCollector(registry=self._registry)

    def count_result(self, result: Result) -> None:
        self._prompt.inc(result.prompt_tokens)
        self._cached.inc(result.reused_tokens)
        self._generated.inc(len(result.token_ids))
        for name, counter in self._counters.items():
            counter.inc(result.counters[name])
        for phase in _PHASES:
            self._seconds.labels(phase).observe(result.timings[f"{phase}_s"])

    def exposition(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)


def _copies(options: Options, count: int) -> list[Options]:
    """The options for each of a prompt's answers. With a seed, each further answer has the next one."""
    if options.seed is None:
        return [options] * count
    return [with_seed(options, options.seed + i) for i in range(count)]


def _within_logprobs(job: Job, options: Options, prompts: Sequence[list[int]], context: int) -> Options:
    """Hold a job to the limit on log-probabilities. One that sets no `max_tokens` gets what that leaves."""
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
    """Runs jobs on a loaded model. Only the event loop's thread uses it, but for what its helpers run."""

    def __init__(
        self, text: TextSide, runtime: Runtime, settings: ServerSettings, defaults: Mapping[str, Any]
    ) -> None:
        self.text, self.runtime, self.settings = text, runtime, settings
        self.defaults = default_options(runtime.general, text.context, defaults)
        name = settings.model_name or short_name(runtime.config.model)
        self.served = Served(name, text.tokenizer, text.vocabulary)
        self.queue = Queue(runtime.plan.slots, settings.max_queue)
        self.metrics = Metrics(runtime)
        self._is_stopping = False
        self.helpers = Helpers(others_wait=lambda: self.queue.running)

    def options(self, job: Job) -> Options:
        """The job's options, over the server's defaults."""
        given = {name: value for name, value in job.options.items() if value is not None}
        variables: dict[str, Any] = {"date": datetime.datetime.now().isoformat(timespec="minutes")}
        if given.get("tools"):
            variables |= fields.TEMPLATE_ARGS
        variables |= self.defaults.template_args or {}
        asked = given.get("template_args", {})
        if "reasoning_effort" in given or "enable_thinking" in asked:
            given.setdefault("thinking", None)  # the client's wish comes before the server's default
        given["template_args"] = variables | asked
        return self.defaults.replace(**given)

    def _prompts(self, job: Job, options: Options) -> list[list[int]]:
        text, prompts, total = self.text, [], 0
        for prompt in job.prompts:
            pacing.checkpoint()
            ids = prompt_ids(text, prompt, options)
            if len(ids) >= text.context and not options.raw:  # an empty answer would tell an agent nothing
                raise too_long(len(ids), text.context)
            prompts.append(ids)
            total += len(ids) * job.copies
            if total > max(MAX_PROMPT_TOKENS, text.context):
                raise StrataError(
                    f"the prompts, times n, have more than the limit of {MAX_PROMPT_TOKENS:,} tokens"
                )
        return prompts

    def _generations(self, job: Job, options: Options) -> list[Generation]:
        prompts, generations = self._prompts(job, options), []
        copies = _copies(_within_logprobs(job, options, prompts, self.text.context), job.copies)
        how: dict[str, Any] = {
            "streamed": job.stream,
            "hides_thinking": not options.raw,
            "uses_cache": job.uses_cache,
            "tenant": Tenant(job.tenant, new_number()),
        }
        for ids in prompts:
            for own in copies:
                pacing.checkpoint()
                generations.append(Generation(self.text, self.runtime, ids, own, **how))
        return generations

    async def prepare(self, exchange: Exchange) -> list[Generation]:
        """Make a job's answers ready, and so find what is wrong with it while its reply can still have a status."""

        def prepared() -> list[Generation]:
            exchange.options = self.options(exchange.job)
            return self._generations(exchange.job, exchange.options)

        generations = await self.helpers.run(prepared)
        exchange.warnings += generations[0].warnings
        return generations

    async def run(
        self, exchange: Exchange, generations: list[Generation], place: Reservation, emit: Emit
    ) -> None:
        """Generate the answers, and emit their events. It raises only `Failure`. Cancelling it cancels the work."""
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

        try:
            await queueing.all_of(answer(*each) for each in enumerate(generations))
            await emit(exchange.on_end())
        except Exception as error:
            raise stopping() if self._is_stopping else of_work(error) from None
        finally:
            for generation in generations:
                generation.cancel()

    async def _relay(self, exchange: Exchange, index: int, generation: Generation, emit: Emit) -> None:
        async with contextlib.aclosing(generation.bursts(_GATHER_S)) as bursts:
            async for steps in bursts:
                if generation.result:
                    self.metrics.count_result(generation.result)
                ending = generation.ending
                await emit(event for step in steps for event in exchange.on_step(index, step, ending))

    def warm_up(self) -> None:
        """Compile the programs and build the tokenizer, so that no client waits for that or finds it damaged."""
        job = Job(prompts=[[0]], options={"max_tokens": 1, "raw": True})
        self.text.tokenizer.encode("a")
        results(self.runtime, self._generations(job, self.options(job)))

    def check_health(self) -> None:
        """Fail if the engine cannot answer. Anyone may ask, so the failure does not name the file."""
        try:
            self.runtime.check_open()
            self.runtime.check_files()
        except StrataError:
            raise Failure(503, "the engine is closed, or its model's file has changed") from None

    def stop(self) -> None:
        """Close the engine, which fails the requests that are still under way. Any thread may call it."""
        self._is_stopping = True
        self.helpers.stop()
        self.runtime.close()
