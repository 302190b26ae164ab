"""A loaded model as the routes use it: from a job to its answers, within the limit of the queue."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from strata_jax.api import inspection, streams
from strata_jax.api.generation import Generation
from strata_jax.api.options import SEEDS, Options, has_set_start
from strata_jax.api.prompts import prompt_ids
from strata_jax.api.runtime import Runtime
from strata_jax.base.errors import StrataError
from strata_jax.server import agents, errors, tasks
from strata_jax.server.errors import Failure
from strata_jax.server.exchange import Event, Exchange, Job, Served, Start
from strata_jax.server.metrics import Metrics
from strata_jax.server.settings import Settings, default_options
from strata_jax.text.plain import check_size
from strata_jax.text.tokenizer import encode_plain, too_long
from strata_jax.weights.names import short_name

T = TypeVar("T")
Emit = Callable[[Iterable[Event]], Awaitable[None]]

_HELPERS = 2  # threads, so that one long prompt's template does not hold up the next
_GATHER_S = 0.06  # of tokens in one write, since each write takes a core from the model for a moment


def _copies(options: Options, count: int) -> list[Options]:
    """With a seed, each further answer has the next one."""
    if options.seed is None:
        return [options] * count
    return [options, *(options.replace(seed=(options.seed + i) % SEEDS) for i in range(1, count))]


class Service:
    """Only the event loop's thread uses it, but for what `aside` runs."""

    def __init__(self, runtime: Runtime, settings: Settings, defaults: Mapping[str, Any]) -> None:
        self.runtime, self.settings = runtime, settings
        self.defaults = default_options(runtime.general, runtime.context, defaults)
        name = settings.model_name or short_name(runtime.config.model)
        self.served = Served(name, runtime.tokenizer, runtime.vocabulary)
        self.capacity = runtime.plan.slots + settings.max_queue
        self.answers = 0  # that run or wait
        self.metrics = Metrics(runtime)
        self._calendar = agents.Calendar()
        self._is_stopping = False
        self._helpers = ThreadPoolExecutor(_HELPERS, "strata-http-helper")

    async def aside(self, function: Callable[..., T], *args: Any) -> T:
        """Parsing, templates and grammars can take seconds, in which the other streams must go on."""
        return await asyncio.get_running_loop().run_in_executor(self._helpers, function, *args)

    def options(self, job: Job) -> Options:
        given = {name: value for name, value in job.options.items() if value is not None}
        variables: dict[str, Any] = {"date": self._calendar.today()}
        if given.get("tools"):
            variables |= agents.TEMPLATE_ARGS
        variables |= self.defaults.template_args or {}
        asked = given.get("template_args", {})
        if "reasoning_effort" in given or "enable_thinking" in asked:
            given.setdefault("thinking", None)  # the client's wish comes before the server's default
        given["template_args"] = variables | asked
        return self.defaults.replace(**given)

    def prefill(self, job: Job) -> list[int]:
        if not job.prefill:
            return []
        check_size(len(job.prefill))
        tokenizer, opening = self.runtime.tokenizer, self.runtime.template.dialect.habits.answer_opening
        return tokenizer.encode(opening) + encode_plain(tokenizer, job.prefill)

    def _generations(self, job: Job) -> list[Generation]:
        runtime, options = self.runtime, self.options(job)
        how: dict[str, Any] = {
            "streamed": job.stream,
            "hides_thinking": not options.raw,
            "uses_cache": job.uses_cache,
        }
        if job.prefill and has_set_start(options):
            raise StrataError(
                "a last message of the assistant's cannot be continued under a format or a forced tool"
            )
        generations = []
        for prompt in job.prompts:
            ids = prompt_ids(runtime, prompt, options) + self.prefill(job)
            if len(ids) >= runtime.context and not options.raw:  # an empty answer would tell an agent nothing
                raise too_long(len(ids), runtime.context)
            generations += [Generation(runtime, ids, own, **how) for own in _copies(options, job.copies)]
        return generations

    @contextlib.contextmanager
    def place_for(self, job: Job) -> Iterator[None]:
        count = len(job.prompts) * job.copies
        if count > self.capacity:
            raise Failure(
                400, f"the request asks for {count} answers, and --max_queue leaves {self.capacity}"
            )
        if self.answers + count > self.capacity:
            raise Failure(
                429, f"the queue is full, with {self.answers} answers; try again, or raise --max_queue"
            )
        self.answers += count
        try:
            yield
        finally:
            self.answers -= count

    async def prepare(self, job: Job) -> list[Generation]:
        """Finds whatever is wrong with a job, while its reply can still have a status to say so."""
        return await self.aside(self._generations, job)

    async def _answer(self, exchange: Exchange, index: int, generation: Generation, emit: Emit) -> None:
        job, scores = exchange.job, []
        if job.scores_prompt:
            top = job.options["top_logprobs"]
            scores = await inspection.prompt_scores(self.runtime, generation.prompt, top)
        await emit(exchange.on_start(index, Start(generation.prompt, scores)))
        async with contextlib.aclosing(streams.async_bursts(generation, _GATHER_S)) as bursts:
            async for steps in bursts:
                if generation.result:
                    self.metrics.count_result(generation.result)
                ending = generation.ending
                await emit(event for step in steps for event in exchange.on_step(index, step, ending))

    async def run(self, exchange: Exchange, generations: list[Generation], emit: Emit) -> None:
        """Raises only `Failure`. Cancelling it cancels the work."""
        try:
            await tasks.all_of(self._answer(exchange, i, each, emit) for i, each in enumerate(generations))
            await emit(exchange.on_end())
        except Exception as error:
            if self._is_stopping:
                raise Failure(503, "the server is stopping") from None
            raise errors.of_work(error) from None

    def warm_up(self) -> None:
        job = Job(prompts=[[0]], options={"max_tokens": 1, "raw": True})
        streams.results(self.runtime, self._generations(job))

    def check_health(self) -> None:
        try:
            self.runtime.check_open()
            self.runtime.check_files()
        except StrataError as error:
            raise Failure(503, str(error)) from None

    def stop(self) -> None:
        """Any thread may call it. Answers that are still under way fail."""
        self._is_stopping = True
        self.runtime.close()

    def close(self) -> None:
        self._helpers.shutdown(cancel_futures=True)
