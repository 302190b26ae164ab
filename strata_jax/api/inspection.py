"""Running given texts, to look inside the model or to score them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.api.history import new_origin
from strata_jax.api.options import Options
from strata_jax.api.prompts import TextSide, are_messages, continuation_ids, listed, plain_ids, prompt_ids
from strata_jax.api.runtime import Runtime
from strata_jax.base.errors import StrataError, brief
from strata_jax.planning.profile import ExpertProfile
from strata_jax.scheduling.batch import Edits, Readout, TopLogprobs
from strata_jax.scheduling.request import Export, Origin, Request


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Routing:
    """Each token's experts in each layer, best first, and their weights."""

    token_ids: list[int]
    experts: Int[Array, "layers T k"]
    weights: Float[Array, "layers T k"]
    expert_count: int

    def __repr__(self) -> str:
        layers, tokens, used = self.experts.shape
        return f"Routing({layers} layers, {tokens} tokens, {used} of {self.expert_count} experts)"

    def profile(self) -> ExpertProfile:
        with jax.transfer_guard("allow"):
            layers = np.asarray(self.experts)
        return ExpertProfile(
            np.stack([np.bincount(layer.ravel(), minlength=self.expert_count) for layer in layers])
        )

    def plot(self, ax: Any = None) -> Any:
        """A heat map of how often each expert is chosen, on `ax` if given. Returns the Matplotlib figure."""
        from strata_jax.base import plots

        return plots.heat_map(self.profile().counts / len(self.token_ids), "share of tokens", ax)


def _is_a_batch(given: Any) -> bool:
    if not (isinstance(given, list | tuple) and given):
        return getattr(given, "ndim", 1) == 2
    return isinstance(given[0], str | list | tuple | range) or getattr(given[0], "ndim", 0) > 0


def _request(
    ids: list[int], readout: Readout, edits: Edits | None = None, origin: Origin | None = None
) -> Request:
    return Request(
        prompt=np.array(ids, np.int32), task=readout, label=repr(readout), edits=edits, origin=origin
    )


def _on_device(array: np.ndarray) -> Array:
    """Put an array wherever the caller's default device or mesh says."""
    with jax.transfer_guard("allow"):
        return jax.device_put(array)


class Inputs(NamedTuple):
    """The prompts that one call inspects. Chunks are joined on the host, since each new length would compile."""

    runtime: Runtime
    ids: list[list[int]]
    edits: Edits | None
    is_batch: bool
    is_matrix: bool

    @classmethod
    def of(cls, text: TextSide, runtime: Runtime, given: Any, options: Options) -> Self:
        """Check and encode a prompt or a batch. Only messages get the template."""
        is_batch = _is_a_batch(given)
        prompts = listed(given, "prompts") if is_batch else [given]
        if not prompts:
            raise StrataError("the batch is empty")
        ids = [prompt_ids(text, p, options) if are_messages(p) else plain_ids(text, p) for p in prompts]
        edits = runtime.shape.edits(options.intervene)
        return cls(runtime, ids, edits, is_batch, is_matrix=is_batch and hasattr(given, "ndim"))

    def chunks(self, readout: Readout) -> list[list[Any]]:
        """Run every prompt, and return each one's outputs, chunk by chunk."""
        requests = [_request(ids, readout, self.edits) for ids in self.ids]
        return [summary.arrays for summary in self.runtime.run_all(requests)]

    def arrays(self, readout: Readout, join: Callable[[list[Any]], np.ndarray]) -> Array | list[Array]:
        """Each prompt's joined outputs: alone, in a list or stacked, as the prompts were given."""
        each = list(map(join, self.chunks(readout)))
        if self.is_matrix:
            return _on_device(np.stack(each))
        return list(map(_on_device, each)) if self.is_batch else _on_device(each[0])


def logits(inputs: Inputs) -> Float[Array, "*B T V"] | list[Float[Array, "T V"]]:
    return inputs.arrays(Readout("logits"), np.concatenate)


def logprobs(inputs: Inputs) -> Float[Array, "*B T-1"] | list[Float[Array, " T-1"]]:
    return inputs.arrays(Readout("logprobs"), lambda chunks: np.concatenate([own for own, _ in chunks])[:-1])


async def prompt_scores(runtime: Runtime, ids: list[int], top: int) -> list[tuple[float, TopLogprobs]]:
    """For each token but the first: its log-probability, and the `top` likeliest in its place."""
    chunks = (await runtime.arun(_request(ids, Readout("logprobs", top=top)))).arrays
    rows = [row for own, likeliest in chunks for row in zip(own.tolist(), likeliest, strict=True)]
    return rows[:-1]  # nothing follows the last


def hidden_states(
    inputs: Inputs, layers: list[int]
) -> Float[Array, "..."] | list[Float[Array, "layers T *C d"]]:
    depth = inputs.runtime.shape.depth
    are_known = all(isinstance(layer, int | np.integer) and -depth <= layer < depth for layer in layers)
    if not (layers and are_known):
        raise StrataError(
            f"layers must be a list of layers from 0 to {depth - 1} (or from the end, -1 on), not {brief(layers)}"
        )
    watch = tuple(sorted({int(layer) % depth for layer in layers}))
    order = [watch.index(layer % depth) for layer in layers]
    return inputs.arrays(Readout("hidden", watch), lambda chunks: np.concatenate(chunks, 1)[order])


def routing(inputs: Inputs) -> Routing | list[Routing]:
    total = inputs.runtime.plan.experts
    if not total:
        raise StrataError("the model is dense: it has no experts to route to")

    def joined(ids: list[int], chunks: Sequence[Any]) -> Routing:
        experts, weights = (_on_device(np.concatenate(parts, 1)) for parts in zip(*chunks, strict=True))
        return Routing(ids, experts, weights, expert_count=total // len(experts))

    each = list(map(joined, inputs.ids, inputs.chunks(Readout("routing"))))
    return each if inputs.is_batch else each[0]


def _joined(text: TextSide, prompt: list[int], continuation: Any, index: int) -> list[int]:
    try:
        ids = continuation_ids(text, continuation)
    except StrataError as error:
        raise StrataError(f"continuation {index}: {error}") from None
    if not ids:
        raise StrataError(f"continuation {index} is empty")
    length = len(prompt) + len(ids)
    if length > text.context:
        raise StrataError(
            f"the prompt and continuation {index} have {length} tokens, but context is {text.context}; "
            "shorten them or raise context"
        )
    return prompt + ids


def _state_of(runtime: Runtime, prompt: list[int], edits: Edits | None) -> Origin | None:
    """The state before the prompt's last token, whose row scores a continuation's first.

    It is held here, since the prefix cache may be off, and may drop anything.
    """
    length = len(prompt) - 1
    if length == 0:
        return None
    summary = runtime.run(Request(prompt=np.array(prompt, np.int32), task=Export(length), edits=edits))
    return new_origin(length, summary.arrays[0])


def score(
    text: TextSide, runtime: Runtime, prompt: list[int], continuations: Any, edits: Edits | None
) -> Float[Array, " n"]:
    each = listed(continuations, "continuations")
    joined = [_joined(text, prompt, continuation, index) for index, continuation in enumerate(each)]
    origin = _state_of(runtime, prompt, edits) if joined else None
    requests = [_request(ids, Readout("logprobs"), edits, origin) for ids in joined]
    rows = (np.concatenate([own for own, _ in summary.arrays]) for summary in runtime.run_all(requests))
    # Nothing follows the last row.
    return _on_device(np.array([logprobs[:-1].sum(dtype=float) for logprobs in rows], np.float32))
