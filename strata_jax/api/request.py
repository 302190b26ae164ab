"""One request, from its prompt to its result."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Protocol

from strata_jax.api.answer import Answer
from strata_jax.api.options import Options
from strata_jax.api.result import Step
from strata_jax.api.runtime import Runtime
from strata_jax.decoding.decoder import Decoder
from strata_jax.decoding.pipeline import Pipeline
from strata_jax.models.state import Saved


class Recall(Protocol):
    """What a conversation brings to a request."""

    reused: int
    pause: int | None  # a position in the prompt at which to `record`

    def restore(self, pipeline: Pipeline) -> None: ...

    def record(self, pipeline: Pipeline, length: int) -> object: ...


class Request:
    """It holds the engine only while it computes, so a reader that dawdles blocks no one."""

    def __init__(
        self, runtime: Runtime, prompt: list[int], options: Options, recall: Recall | None = None
    ) -> None:
        self._runtime, self._recall, self._reused = runtime, recall, recall.reused if recall else 0
        self._answer = Answer(
            runtime.tokenizer,
            runtime.check_length(prompt),
            options,
            runtime.context,
            split_thinking=bool(recall),
        )
        self._sampler = runtime.sampler(prompt, options)
        self._seconds = {"compile_s": 0.0, "prefill_s": 0.0, "decode_s": 0.0}
        self._decoder: Decoder | None = None
        self._parked: Saved | None = None
        self._products: dict[str, int] = {}

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - began

    def park(self, pipeline: Pipeline) -> None:
        if self._decoder:
            self._decoder.abandon()
            self._parked = pipeline.save(0, self._decoder.committed)

    def _prefill(self, pipeline: Pipeline) -> Decoder:
        runtime, recall, prompt = self._runtime, self._recall, self._answer.prompt
        self._seconds["compile_s"] = runtime.warm_up(pipeline.capacity)
        self._products = runtime.products()
        decoder = Decoder(
            pipeline,
            prompt,
            self._sampler,
            runtime.policy(),
            reused=self._reused,
            end=self._answer.end,
            spec=runtime.effective["spec"],
        )
        with self._timed("prefill_s"):
            try:
                if recall:
                    recall.restore(pipeline)
            finally:
                runtime.resting = None
            if recall and recall.pause:
                decoder.prefill(recall.pause)
                recall.record(pipeline, recall.pause)
            decoder.prefill(len(prompt) - 1)
        return decoder

    def _advance(self, pipeline: Pipeline) -> list[Step]:
        """Run one window. Whether the answer ends within it is settled before the engine is let go."""
        answer = self._answer
        steps: list[Step] = []
        decoder = self._decoder = self._decoder or self._prefill(pipeline)
        if self._parked is not None:
            self._runtime.resting = None
            pipeline.load(self._parked, decoder.committed)
            self._parked = None
        with self._timed("decode_s"):
            for token in [] if answer.finish_reason else decoder.step():
                steps += filter(None, [answer.take(token)])
                if answer.finish_reason:
                    break
        if answer.finish_reason:
            self._decoder = None
            pipeline.halt()
            if self._recall:  # at the length that serial decoding would have reached
                self._runtime.resting = self._recall.record(pipeline, len(answer.prompt) + answer.chosen - 1)
            last = answer.close()
            counters = decoder.counters | self._runtime.products(self._products)
            result = self._runtime.result(answer, self._reused, self._seconds, counters, decoder.timeline())
            steps.append(dataclasses.replace(last, result=result))
        return steps

    def steps(self) -> Iterator[Step]:
        try:
            while True:
                with self._runtime.turn(self) as pipeline:
                    steps = self._advance(pipeline)
                yield from steps
                if steps and steps[-1].result:
                    return
        finally:
            if self._decoder:
                self._decoder.abandon()
            self._decoder = self._parked = None
