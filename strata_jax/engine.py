"""`load`, and the engine that it returns."""

import asyncio
import contextlib
import functools
import operator
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float

from strata_jax.api import chat_store, inspection
from strata_jax.api.chat import Chat, kept_messages
from strata_jax.api.generation import Generation, Stream, results
from strata_jax.api.history import Turn, TurnHistory
from strata_jax.api.interventions import Intervention
from strata_jax.api.options import MAX_COUNT, Options
from strata_jax.api.prompts import listed, prompt_ids
from strata_jax.api.result import Record, Result, Step
from strata_jax.api.runtime import start
from strata_jax.autodiff.forward import head_logits
from strata_jax.base import display
from strata_jax.base.errors import StrataError
from strata_jax.base.files import Pathlike
from strata_jax.config import Config, as_config
from strata_jax.kernels.rows import WINDOW
from strata_jax.models.params import Params
from strata_jax.planning.devices import mesh_of
from strata_jax.planning.plan import Plan
from strata_jax.planning.profile import ExpertProfile
from strata_jax.text.messages import Message
from strata_jax.text.tokenizer import Tokenizer

__all__ = ["Engine", "load"]

_Text = str | Sequence[int] | np.ndarray | Array
_Prompt = _Text | Sequence[Message]
_Prompts = _Prompt | Sequence[_Prompt]
_Intervene = Sequence[Intervention]


def load(
    model: Pathlike | None = None,
    config: Config | Mapping[str, Any] | Pathlike | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    **keys: Any,
) -> "Engine":
    """Load a model. `config` is a YAML file or the name of a shipped one; keywords override it.

    With `params`, the engine runs those weights in place of the file's.
    """
    if model is not None:
        keys["model"] = model
    return Engine(as_config(config).replace(**keys), params)


def _options(keywords: Mapping[str, Any]) -> Options:
    return Options().replace(**keywords)


def _options_for_each(keywords: Mapping[str, Any], count: int) -> list[Options]:
    seeds: Any = keywords.get("seed")
    if not (isinstance(seeds, list | tuple | range) or getattr(seeds, "ndim", 0) > 0):
        return [_options(keywords)] * count
    if len(seeds[: count + 1]) != count:  # sliced, since the length of a range may overflow
        raise StrataError(f"a list of seeds needs one for each of the {count} prompts")
    return [_options({**keywords, "seed": seed}) for seed in seeds]


class Engine:
    """A loaded model. Requests from any threads and tasks run together, and none changes the tokens of another."""

    def __init__(self, config: Config, params: Mapping[str, Any] | None = None) -> None:
        self._text, self._runtime = start(config, params)

    @property
    def config(self) -> Config:
        """The configuration as it was asked for."""
        return self._runtime.config

    @property
    def effective(self) -> Record:
        """The configuration's keys as they run, with notes on any difference."""
        return Record(self._runtime.effective())

    @property
    def plan(self) -> Plan:
        """Which layers and experts lie on each device, and the memory that they take."""
        return self._runtime.plan

    @property
    def mesh(self) -> Mesh:
        """The devices as a (stage, expert) mesh, with a row for each stage."""
        return mesh_of(self._runtime.devices)

    @property
    def params(self) -> Params:
        """The weights as a pytree, on the devices that hold them. `forward` and `load` take it."""
        return self._runtime.params()

    def head(self, hidden: Float[Array | np.ndarray, "... d"]) -> Float[Array, "... V"]:
        """The logits that the final norm and the output matrix make of any residuals."""
        return head_logits(self.params, hidden)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._text.tokenizer

    def generate(self, prompt: _Prompt, **options: Any) -> Result:
        """Answer text, a list of `{"role", "content"}` messages, or token ids.

        Options: `max_tokens` (256), `min_tokens`, `temperature` (0, greedy), `top_k`, `top_p`, `min_p`, `seed`,
        `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `stop`, `stop_ids`, `raw`,
        `continue_final_message`, `thinking`, `reasoning_effort`, `thinking_budget`, `template_args`, `tools`,
        `tool_choice`, `parallel_tool_calls`, `json_schema`, `regex`, `grammar`, `top_logprobs`, `ignore_eos`,
        `logits_processor` and `intervene`.
        """
        return results(self._runtime, [self._generation(prompt, _options(options))])[0]

    def stream(self, prompt: _Prompt, **options: Any) -> Iterator[Step]:
        """As `generate`, token by token. The last step has the result. It starts when it is first read."""
        return Stream(self._generation(prompt, _options(options), streamed=True))

    async def agenerate(self, prompt: _Prompt, **options: Any) -> Result:
        """`generate`, for asyncio. Cancelling the task cancels the request."""
        generation = await asyncio.to_thread(self._generation, prompt, _options(options))
        async for _ in generation.bursts():
            pass
        assert generation.result
        return generation.result

    async def astream(self, prompt: _Prompt, **options: Any) -> AsyncIterator[Step]:
        """`stream`, for asyncio."""
        generation = await asyncio.to_thread(self._generation, prompt, _options(options), streamed=True)
        async with contextlib.aclosing(generation.bursts()) as bursts:
            async for steps in bursts:
                for step in steps:
                    yield step

    def generate_batch(self, prompts: Iterable[_Prompt], **options: Any) -> list[Result]:
        """Submit the prompts together. Each gets the tokens that `generate` would give it.

        `seed` may be a list, with one for each prompt.
        """
        each, slots = listed(prompts, "prompts", MAX_COUNT), self.plan.slots
        generations = list(map(self._generation, each, _options_for_each(options, len(each))))
        if self.config.slots == "auto" and slots < min(len(generations), WINDOW):
            self._text.notes.differs(
                f"memory cuts slots to {slots}, so the other prompts of a batch wait; set slots to choose"
            )
        return results(self._runtime, generations)

    def render(self, prompt: _Prompt, **options: Any) -> list[int]:
        """The token ids that `generate` would read."""
        return prompt_ids(self._text, prompt, _options(options))

    def chat(self, system: str | None = None, *, messages: Sequence[Message] = (), **options: Any) -> Chat:
        """Start a conversation, or take one up from its `messages`. The options are the defaults for its turns."""
        if system is not None and not isinstance(system, str):
            raise StrataError("system must be text")
        first = () if system is None else ({"role": "system", "content": system},)
        defaults = _options(options)
        self._runtime.shape.edits(defaults.intervene)  # so that a mistake shows here, and not in a turn
        return Chat(
            self._text, self._runtime, TurnHistory.of([Turn((*first, *kept_messages(messages)))]), defaults
        )

    def load_chat(self, path: Pathlike) -> Chat:
        """Go on with a conversation that `Chat.save` wrote."""
        return Chat(self._text, self._runtime, *chat_store.read(path, self._text, self._runtime))

    def score(self, prompt: _Prompt, continuations: Iterable[_Text], **options: Any) -> Float[Array, " n"]:
        """The total log-probability of each continuation, which is text or ids. The prompt is read once.

        Of the options of `generate`, those that affect `render` count, and `intervene`.
        """
        asked = _options(options)
        ids, edits = prompt_ids(self._text, prompt, asked), self._runtime.shape.edits(asked.intervene)
        return inspection.score(self._text, self._runtime, ids, continuations, edits)

    # A list of prompts gives a list. `Any` stands for it, so that a caller with one prompt needs no cast.

    def logits(self, token_ids: _Prompts, *, intervene: _Intervene = ()) -> Float[Array, "*B T V"] | Any:
        """The logits after each token. In this and the other calls that inspect, only messages get the template.

        A list of prompts gives a list, and a 2-D array of ids gives the results stacked.
        """
        return inspection.logits(self._inputs(token_ids, intervene))

    def logprobs(self, token_ids: _Prompts, *, intervene: _Intervene = ()) -> Float[Array, "*B T-1"] | Any:
        """The log-probability of each token but the first, given those before it."""
        return inspection.logprobs(self._inputs(token_ids, intervene))

    def hidden_states(
        self, token_ids: _Prompts, layers: Iterable[int] = (-1,), *, intervene: _Intervene = ()
    ) -> Float[Array, "layers T *C d"] | Any:
        """The residual after each of the layers. Each new choice of layers compiles a program."""
        chosen = list(layers) if isinstance(layers, Iterable) else [layers]
        return inspection.hidden_states(self._inputs(token_ids, intervene), chosen)

    def routing(self, token_ids: _Prompts, *, intervene: _Intervene = ()) -> inspection.Routing | Any:
        """The experts that each token chose in each layer. Any batch gives a list."""
        return inspection.routing(self._inputs(token_ids, intervene))

    def profile(self, prompts: Iterable[_Prompt], **options: Any) -> ExpertProfile:
        """Answer the prompts, and count the experts of each prompt and answer."""
        profiles = []
        for prompt in listed(prompts, "prompts", MAX_COUNT):
            ids = self.render(prompt, **options)
            ids += self.generate(ids, **options).token_ids
            profiles.append(self.routing(ids, intervene=_options(options).intervene).profile())
        if not profiles:
            raise StrataError("a profile needs at least one prompt")
        return functools.reduce(operator.add, profiles)

    def close(self) -> None:
        """Free the memory and the threads."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        ran = self.effective
        stages = f"{len(ran.split) + 1} {ran.platform} stage(s)"
        return f"Engine({ran.model!r}, {stages}, {ran.kernels} kernels, context {ran.context})"

    def _repr_html_(self) -> str:
        shown = "model", "platform", "kernels", "kv", "context", "draft", "pipeline"
        ran = self.effective
        rows = [(key, ran[key]) for key in shown]
        rows += [("note", note) for note in ran.notes]
        return display.table(rows) + self.plan._repr_html_()

    def _inputs(self, given: _Prompts, intervene: _Intervene) -> inspection.Inputs:
        return inspection.Inputs.of(self._text, self._runtime, given, _options({"intervene": intervene}))

    def _generation(self, prompt: _Prompt, options: Options, *, streamed: bool = False) -> Generation:
        ids = prompt_ids(self._text, prompt, options)
        return Generation(self._text, self._runtime, ids, options, streamed=streamed)
