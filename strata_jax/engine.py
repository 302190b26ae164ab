"""`load`, and the engine that it returns."""

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from jax import Array
from jaxtyping import Float

from strata_jax.api import batch, chat_file, inspection
from strata_jax.api.chat import Chat
from strata_jax.api.options import Options
from strata_jax.api.request import Request
from strata_jax.api.result import Record, Result, Step
from strata_jax.api.runtime import Runtime
from strata_jax.base import display
from strata_jax.base.config import Config, as_config
from strata_jax.base.errors import StrataError
from strata_jax.base.files import Pathlike
from strata_jax.placement.memory_plan import Plan
from strata_jax.placement.profile import ExpertProfile
from strata_jax.text.template import Message, with_bos
from strata_jax.text.tokenizer import Tokenizer, checked_ids

__all__ = ["Engine", "load"]

_Text = str | Sequence[int] | np.ndarray | Array
_Prompt = _Text | Sequence[Message]


def load(
    model: Pathlike | None = None, config: Config | Mapping[str, Any] | Pathlike | None = None, **keys: Any
) -> "Engine":
    """Load a model. `config` is a YAML file or the name of a shipped one; keywords override it."""
    return Engine(as_config(config).replace(**keys, **({} if model is None else {"model": model})))


def _options(keywords: Mapping[str, Any]) -> Options:
    return Options().replace(**keywords)


def _listed(prompts: Any) -> list[Any]:
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise StrataError("prompts must be a list of prompts")
    return list(prompts)


class Engine:
    """A loaded model. Requests carry nothing from one to the next, and may come from several threads."""

    def __init__(self, config: Config) -> None:
        self._runtime = Runtime(config)

    @property
    def config(self) -> Config:
        """As asked."""
        return self._runtime.config

    @property
    def effective(self) -> Record:
        """The same keys as they run, with notes on any difference."""
        return Record(self._runtime.effective_now())

    @property
    def plan(self) -> Plan:
        return self._runtime.plan

    @property
    def tokenizer(self) -> Tokenizer:
        return self._runtime.tokenizer

    def generate(self, prompt: _Prompt, **options: Any) -> Result:
        """Answer text, a list of `{"role", "content"}` messages, or token ids.

        Options: `max_tokens` (256), `temperature` (0, greedy), `top_k`, `top_p`, `min_p`, `seed`,
        `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `stop`, `raw`, `thinking`,
        `ignore_eos` and `logits_processor`.
        """
        with self._runtime.lock:
            *_, last = self.stream(prompt, **options)
        assert last.result
        return last.result

    def stream(self, prompt: _Prompt, **options: Any) -> Iterator[Step]:
        """As `generate`, token by token. The last step has the result."""
        chosen = _options(options)
        return Request(self._runtime, self._prompt_ids(prompt, chosen), chosen).steps()

    def generate_batch(self, prompts: Iterable[_Prompt], **options: Any) -> list[Result]:
        """Decode the prompts together. Each gets the tokens that `generate` would give it."""
        chosen = _options(options)
        return batch.generate_batch(
            self._runtime, [self._prompt_ids(p, chosen) for p in _listed(prompts)], chosen
        )

    def chat(self, system: str | None = None, **options: Any) -> Chat:
        """Start a conversation. The options are the defaults for its turns."""
        if system is not None and not isinstance(system, str):
            raise StrataError("system must be text")
        messages = () if system is None else ({"role": "system", "content": system},)
        return Chat(self._runtime, [chat_file.Turn(messages)], _options(options))

    def load_chat(self, path: Pathlike) -> Chat:
        """Go on with a conversation that `Chat.save` wrote for this model."""
        return Chat(self._runtime, *chat_file.read(path, self._runtime))

    def logits(self, token_ids: _Text) -> Float[Array, "T V"]:
        """After each token. Here and below, text gets no chat template."""
        return inspection.logits(self._runtime, self._text_ids(token_ids))

    def logprobs(self, token_ids: _Text) -> Float[Array, " T-1"]:
        """Of each token but the first, given those before it."""
        return inspection.logprobs(self._runtime, self._text_ids(token_ids))

    def hidden_states(self, token_ids: _Text, layers: Iterable[int] = (-1,)) -> Float[Array, "layers T *C d"]:
        """The residual after each of the layers. Each new choice of layers compiles a program."""
        listed = list(layers) if isinstance(layers, Iterable) else [layers]
        return inspection.hidden_states(self._runtime, self._text_ids(token_ids), listed)

    def routing(self, token_ids: _Text) -> inspection.Routing:
        return inspection.routing(self._runtime, self._text_ids(token_ids))

    def profile(self, prompts: Iterable[_Prompt], **options: Any) -> ExpertProfile:
        """Answer the prompts, and count the experts of each prompt and answer."""
        chosen, profiles = _options(options), []
        for prompt in _listed(prompts):
            ids = self._prompt_ids(prompt, chosen)
            profiles.append(self.routing(ids + self.generate(ids, **options).token_ids).profile())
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
        rows = [(key, self.effective[key]) for key in shown] + [
            ("note", note) for note in self.effective.notes
        ]
        return display.table(rows) + self.plan._repr_html_()

    def _text_ids(self, text: Any) -> list[int]:
        if isinstance(text, str):
            return with_bos(self.tokenizer, self.tokenizer.encode(text)) if text else []
        if isinstance(text, bytes | Mapping):
            raise StrataError(
                f"a prompt is text, a list of messages or a list of token ids, not {type(text).__name__}"
            )
        return checked_ids(text.tolist() if hasattr(text, "tolist") else text, self._runtime.vocabulary)

    def _prompt_ids(self, prompt: Any, options: Options) -> list[int]:
        template = self._runtime.template
        if isinstance(prompt, str) and not options.raw:
            if not prompt.strip():
                raise StrataError("the prompt is empty")
            if not template.source:
                self._runtime.notes.differs("the model has no chat template, so prompts are used as they are")
                return self._text_ids(prompt)
            prompt = [{"role": "user", "content": prompt}]
        if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
            return self._text_ids(prompt)
        if options.raw:
            raise StrataError("messages need the chat template, so raw must be off")
        return template.encode(prompt, thinking=options.thinking)
