"""A loaded model as the routes use it: from a job to its answers, within the server's limits."""

import asyncio
import contextlib
import hashlib
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from strata_jax.api import inspection
from strata_jax.api.generation import Generation, results
from strata_jax.api.options import Options, with_seed
from strata_jax.api.prompts import TextSide, prompt_ids
from strata_jax.api.result import Result
from strata_jax.api.runtime import Runtime
from strata_jax.base import pacing
from strata_jax.base.errors import StrataError
from strata_jax.scheduling.positions import new_number
from strata_jax.scheduling.request import Tenant
from strata_jax.server import fields, queueing
from strata_jax.server.exchange import Event, Exchange, Failure, Job, Scores, Served, of_work, stopping
from strata_jax.server.queueing import Queue, Reservation, ThrottledThreads
from strata_jax.server.settings import ServerSettings, default_options
from strata_jax.text.tokenizer import too_long
from strata_jax.weights.names import short_name

Emit = Callable[[Iterable[Event]], Awaitable[None]]

MAX_PROMPT_TOKENS = 1 << 22  # of a request, counting each prompt once for each of its answers
MAX_LOGPROBS = 1 << 19  # of a reply. Each takes some hundred bytes until it is sent

_GATHER_S = 0.06  # of tokens in one write, since each write takes a core from the model for a moment

# A result's counts of tokens and the engine's counters, each with its meaning.
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts",
    "cached_tokens": "Tokens of prompts that came from the prefix cache",
    "generated_tokens": "Tokens of answers",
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
# What the engine counts for all requests together.
_TOTALS = {
    "ram_hits": "Times that the CPU found a layer's expert in RAM",
    "ram_misses": "Times that it had to be read from disk",
    "ram_evictions": "Experts that gave up their RAM",
    "disk_rereads": "Reads of an expert that had been evicted",
    "disk_bytes": "Bytes of experts read from disk for steps and swaps",
    "disk_wait_s": "Time spent waiting for them",
    "kv_fetched": "KV blocks brought from RAM to a GPU",
    "kv_evicted": "KV blocks that gave up their place there",
    "kv_refetched": "Fetches of a KV block that had been evicted",
}
_PHASES = ("queue", "prefill", "decode")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class _Totals(Collector):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[CounterMetricFamily]:
        totals = self._runtime.totals()
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"strata_{re.sub('_s$', '_seconds', name)}", meaning, totals[name])


class Metrics:
    """Prometheus's metrics. An answer is counted when it ends, so that of a dropped request is left out."""

    def __init__(self, runtime: Runtime) -> None:
        self._registry = prometheus_client.CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "strata", "registry": self._registry}
        self.requests = Counter(
            "requests", "Requests by status; 499 if the client left first", ["route", "status"], **ours
        )
        self._counters = {name: Counter(name, meaning, **ours) for name, meaning in _COUNTERS.items()}
        self._seconds = Histogram(
            "phase_seconds", "An answer's time in each phase", ["phase"], buckets=_SECONDS, **ours
        )
        load, plan, pages = runtime.load, runtime.plan, runtime.plan.capacity.pages
        for name, meaning, read in [
            ("answers_running", "Answers that have a slot", lambda: load().running),
            ("answers_waiting", "Answers that wait for one", lambda: load().waiting),
            ("slots", "Answers that can run at once", lambda: plan.slots),
            ("kv_pool_used_ratio", "Pages in use, as a share of all", lambda: 1 - load().free_pages / pages),
            ("prefix_cache_bytes", "State that is kept for later requests", lambda: load().cached_bytes),
            ("experts", "Experts in all layers", lambda: plan.experts),
            ("experts_resident", "Those of them that are on a device", lambda: plan.resident_experts),
        ]:
            Gauge(name, meaning, **ours).set_function(read)
        self._registry.register(_Totals(runtime))
        prometheus_client.ProcessCollector(registry=self._registry)

    def count_result(self, result: Result) -> None:
        counts = dict(result.counters, prompt_tokens=result.prompt_tokens, cached_tokens=result.reused_tokens)
        counts["generated_tokens"] = len(result.token_ids)
        for name, counter in self._counters.items():
            counter.inc(counts[name])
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
    """Runs jobs on a loaded model. Only the event loop's thread uses it, but for what `threads` run."""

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
        self.threads = ThrottledThreads(others_wait=lambda: self.queue.running)

    def options(self, job: Job) -> Options:
        """The job's options, over the server's defaults."""
        given = dict(job.options)
        variables = (fields.TEMPLATE_ARGS if given.get("tools") else {}) | (self.defaults.template_args or {})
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

    def _generations(self, job: Job, options: Options, key: str) -> list[Generation]:
        tenant = hashlib.sha256(f"{key} {job.tenant}".encode()).hexdigest()
        prompts, generations = self._prompts(job, options), []
        copies = _copies(_within_logprobs(job, options, prompts, self.text.context), job.copies)
        how: dict[str, Any] = {
            "streamed": job.stream,
            "hides_thinking": not options.raw,
            "uses_cache": job.uses_cache,
            "tenant": Tenant(tenant, new_number()),
        }
        for ids in prompts:
            for own in copies:
                pacing.checkpoint()
                generations.append(Generation(self.text, self.runtime, ids, own, **how))
        return generations

    def prepare(self, exchange: Exchange, key: str) -> list[Generation]:
        """Make the answers ready, and so find a job's faults while its reply can still have a status.

        It runs on one of `threads`. `key` is the request's API key; no cached state is shared across keys.
        """
        exchange.options = self.options(exchange.job)
        generations = self._generations(exchange.job, exchange.options, key)
        exchange.warnings += generations[0].warnings
        return generations

    async def run(
        self, exchange: Exchange, generations: list[Generation], reservation: Reservation, emit: Emit
    ) -> None:
        """Generate the answers, and emit their events. It raises only `Failure`. Cancelling it cancels the work."""
        job = exchange.job
        scores: dict[int, Scores] = {}  # by prompt
        scoring = [asyncio.Lock() for _ in job.prompts]

        async def send(events: Iterable[Event]) -> None:
            with self.queue.sending(reservation):
                await emit(events)

        async def scores_of(number: int, prompt: list[int]) -> Scores:
            async with scoring[number]:
                if number not in scores:
                    scores[number] = await inspection.prompt_scores(
                        self.runtime, prompt, job.options["top_logprobs"]
                    )
            return scores[number]

        async def answer(index: int, generation: Generation) -> None:
            async with self.queue.turn(reservation, generation):
                own = await scores_of(index // job.copies, generation.prompt) if job.scores_prompt else []
                events = exchange.on_start(index, generation.prompt, own)
                await send(await self.threads.run(lambda: list(events)) if own else events)
                async with contextlib.aclosing(generation.bursts(_GATHER_S)) as bursts:
                    async for steps in bursts:
                        if generation.result:
                            self.metrics.count_result(generation.result)
                        ending = generation.ending
                        await send(event for step in steps for event in exchange.on_step(index, step, ending))

        try:
            await queueing.all_of(answer(*each) for each in enumerate(generations))
            await emit(exchange.on_end())
        except Exception as error:
            raise stopping() if self._is_stopping else of_work(error) from None
        finally:
            for generation in generations:
                generation.cancel()

    def warm_up(self) -> None:
        """Compile the programs and build the tokenizer, so that no client waits for that or finds it damaged."""
        job = Job(prompts=[[0]], options={"max_tokens": 1, "raw": True})
        self.text.tokenizer.encode("a")
        self.runtime.expect_many()
        results(self.runtime, self._generations(job, self.options(job), key=""))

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
        self.threads.stop()
        self.runtime.close()
