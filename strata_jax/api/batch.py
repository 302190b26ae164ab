"""Many prompts as one request."""

import dataclasses
import functools

import jax

from strata_jax.api.answer import Answer
from strata_jax.api.options import Options
from strata_jax.api.result import Result
from strata_jax.api.runtime import Runtime
from strata_jax.decoding.batch import Job, decode_batch
from strata_jax.decoding.decoder import COUNTERS, Token
from strata_jax.decoding.timeline import Timeline
from strata_jax.models.state import Capacity
from strata_jax.ops.rows import WINDOW
from strata_jax.placement.sizes import nbytes

_SHORTEST = 256


def _batch_spec(runtime: Runtime, count: int, longest: int) -> Capacity:
    """Sizes are rounded up, so that few batches need programs of their own, and then cut to the memory."""
    pipeline = runtime.pipeline
    context = min(max(_SHORTEST, 1 << (longest - 1).bit_length()), runtime.context)
    spec = dataclasses.replace(
        pipeline.capacity, context=context, pages=-(-context // pipeline.capacity.page)
    )
    slots = WINDOW * min(pipeline.depth, -(-count // WINDOW))
    for stage in runtime.plan.stages:
        if stage.budget is not None:
            each = nbytes(
                jax.eval_shape(functools.partial(pipeline.model.part(stage.layers).new_state, spec))
            )
            slots = min(
                slots, (stage.budget - stage.total + stage.bytes["kv"] + stage.bytes["recurrent"]) // each
            )
    return dataclasses.replace(spec, slots=slots, pages=slots * spec.pages)


def _take(answer: Answer, token: Token) -> bool:
    answer.take(token)
    return not answer.finish_reason


def generate_batch(runtime: Runtime, prompts: list[list[int]], options: Options) -> list[Result]:
    answers = [
        Answer(
            runtime.tokenizer, runtime.check_length(prompt), options, runtime.context, split_thinking=False
        )
        for prompt in prompts
    ]
    jobs = [
        Job(list(a.prompt), runtime.sampler(a.prompt, options), functools.partial(_take, a)) for a in answers
    ]
    compile_s, products = 0.0, dict.fromkeys(runtime.products(), 0)
    if wanted := [job for job, answer in zip(jobs, answers, strict=True) if not answer.finish_reason]:
        spec = _batch_spec(runtime, len(wanted), max(answer.end for answer in answers))
        with runtime.turn(spec=spec) as pipeline:
            compile_s = runtime.warm_up(spec)
            before = runtime.products()
            decode_batch(pipeline, wanted, spec.slots)
            products = runtime.products(before)

    def result(answer: Answer, job: Job) -> Result:
        answer.close()
        seconds = {"compile_s": compile_s, "prefill_s": job.prefill_s, "decode_s": job.decode_s}
        counters = dict.fromkeys(COUNTERS, 0) | job.counters | products
        return runtime.result(answer, 0, seconds, counters, Timeline(()), draft="none", spec=1, guess="never")

    return list(map(result, answers, jobs))
