"""A loaded model, shared by the requests that take turns on it."""

import contextlib
import copy
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from strata_jax.api.answer import Answer
from strata_jax.api.assembly import assemble, lay_out, read_weights
from strata_jax.api.options import Options
from strata_jax.api.result import Record, Result
from strata_jax.base.config import Config
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import Notes, progress
from strata_jax.decoding import drafters
from strata_jax.decoding.pipeline import Pipeline
from strata_jax.decoding.policy import Policy, WindowCost
from strata_jax.decoding.sampler import Sampler
from strata_jax.decoding.timeline import Timeline
from strata_jax.models.state import Capacity
from strata_jax.placement import exhaustion
from strata_jax.text.template import ChatTemplate
from strata_jax.text.tokenizer import Tokenizer


class Owner(Protocol):
    def park(self, pipeline: Pipeline) -> None:
        """Someone else needs the state: move what is still needed to the host."""


class Runtime:
    def __init__(self, config: Config) -> None:
        began = time.perf_counter()
        self.config, self.notes = config, Notes(config.strict)
        file, model = read_weights(config)
        self.tokenizer = Tokenizer(file.metadata)
        self.vocabulary = model.tokens.shape[0]
        if len(self.tokenizer) > self.vocabulary:
            raise StrataError(
                f"{file.path} has {len(self.tokenizer)} tokens but {self.vocabulary} embeddings"
            )
        self.template = ChatTemplate(file.metadata.get("tokenizer.chat_template"), self.tokenizer)
        self._file = file
        layout = lay_out(config, model, self.notes)
        self.plan = layout.plan
        self._pipeline: Pipeline | None
        with exhaustion.explained(config, self.plan):
            self._pipeline, self.effective = assemble(layout, model, self.notes)
        self.context: int = self.effective["context"]
        self.lock = threading.RLock()
        self.resting: object = None  # the snapshot that the state still equals, if any
        self._owner: weakref.ref[Owner] | None = None
        self._busy, self._cost = False, WindowCost()
        self._compiled: set[Capacity] = set()
        self.load_s = time.perf_counter() - began

    @property
    def pipeline(self) -> Pipeline:
        if self._pipeline is None:
            raise StrataError("the engine is closed; load it again")
        return self._pipeline

    def fingerprint(self) -> str:
        with self.lock:
            _ = self.pipeline  # raises once the engine is closed
            return self._file.fingerprint()

    @contextlib.contextmanager
    def turn(self, owner: Owner | None = None, spec: Capacity | None = None) -> Iterator[Pipeline]:
        """Exclusive use of the stages. A stream that was left half-way is parked first, and can go on later."""
        with self.lock, exhaustion.explained(self.config, self.plan):
            pipeline = self.pipeline
            if self._busy:
                raise StrataError(
                    "a drafter or logits processor cannot use the engine that it serves; load a second one"
                )
            self._busy = True
            try:
                if (previous := self._owner and self._owner()) is not owner or owner is None:
                    if pipeline.repacker:
                        pipeline.repacker.pause()
                    pipeline.halt()
                    if previous:
                        previous.park(pipeline)
                    self._owner = weakref.ref(owner) if owner else None
                    pipeline.allocate(spec or pipeline.capacity)
                yield pipeline
            except BaseException:
                self._owner = self._owner if self._owner and self._owner() is not owner else None
                pipeline.halt()
                raise
            finally:
                self._busy, self.resting = False, None if owner is None else self.resting
                if pipeline.repacker:
                    pipeline.repacker.resume()

    def effective_now(self) -> dict[str, Any]:
        repacker = self._pipeline and self._pipeline.repacker
        return copy.deepcopy(self.effective) | {"repack": repacker.copies.nbytes if repacker else 0}

    def products(self, since: Mapping[str, int] | None = None) -> dict[str, int]:
        """The CPU's products with quantized matrices in each form: all so far, or those after an earlier count."""
        repacker = self.pipeline.repacker
        in_place, repacked = repacker.copies.products() if repacker else (0, 0)
        counts = {"products_in_place": in_place, "products_repacked": repacked}
        return {name: count - since[name] for name, count in counts.items()} if since else counts

    def warm_up(self, spec: Capacity) -> float:
        """Compile what a request needs, unless that is done. It overwrites the state. Returns the seconds."""
        if spec in self._compiled:
            return 0.0
        began, self.resting = time.perf_counter(), None
        with progress("compiling", None):
            self.pipeline.warm_up()
            if spec == self.pipeline.capacity:  # a batch is never saved
                self.pipeline.load(self.pipeline.save(0, 0), 0)
        self._compiled.add(spec)
        return time.perf_counter() - began

    def check_length(self, ids: list[int]) -> list[int]:
        if not ids:
            raise StrataError("the prompt is empty")
        if len(ids) > self.context:
            raise StrataError(
                f"the prompt has {len(ids)} tokens, but context is {self.context}; shorten it or raise context"
            )
        return ids

    def sampler(self, prompt: list[int], options: Options) -> Sampler:
        return Sampler(options, np.array(prompt, np.int32), self.vocabulary)

    def policy(self) -> Policy:
        config, draft = self.config, self.effective["draft"]
        if not isinstance(config.draft, str):
            sources = [] if draft == "none" else [drafters.object_source(config.draft, self.vocabulary)]
        else:
            sources = [drafters.SUFFIX] if "suffix" in draft else []
            sources += [drafters.mtp_source(self.pipeline, config.spec_min_p)] if "mtp" in draft else []
        guess = "never" if self.effective["guess"] == "never" else config.guess
        return Policy(sources, self._cost, selective=config.draft == "auto", guess=guess)

    def result(
        self,
        answer: Answer,
        reused: int,
        seconds: dict[str, float],
        counters: dict[str, int],
        timeline: Timeline,
        **ran: Any,
    ) -> Result:
        assert answer.finish_reason
        prefilled = len(answer.prompt) - 1 - reused
        rates = {
            "prefill_tok_s": prefilled / seconds["prefill_s"] if seconds["prefill_s"] else 0.0,
            "decode_tok_s": answer.chosen / seconds["decode_s"] if answer.chosen else 0.0,
        }
        return Result(
            text=answer.text,
            token_ids=[token.id for token in answer.tokens],
            prompt_tokens=len(answer.prompt),
            reused_tokens=reused,
            finish_reason=answer.finish_reason,
            timings=Record(load_s=self.load_s, **seconds, total_s=sum(seconds.values()), **rates),
            requested=Record(self.config.to_dict()),
            effective=Record(self.effective_now() | ran),
            counters=Record(counters),
            thinking=answer.thinking and answer.thinking.rstrip("\n"),
            logprobs=[token.logprob for token in answer.tokens],
            timeline=timeline,
        )

    def close(self) -> None:
        with self.lock:
            pipeline, self._pipeline = self._pipeline, None
            if pipeline:
                pipeline.close()
                del self._file
