"""Running a given text, to look inside the model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.api.runtime import Runtime
from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief
from strata_jax.decoding.batch import Likeliest, Readout
from strata_jax.placement.profile import ExpertProfile
from strata_jax.scheduling.request import Request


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

    def plot(self) -> Any:
        """A heat map of how often each expert is chosen. Returns the Matplotlib figure."""
        from strata_jax.base import plots

        return plots.heat_map(self.profile().counts / len(self.token_ids))


def _request(ids: list[int], readout: Readout) -> Request:
    return Request(prompt=np.array(ids, np.int32), task=readout, label=repr(readout))


def _chunks(runtime: Runtime, ids: list[int], readout: Readout) -> list[Any]:
    return runtime.run(_request(ids, readout)).arrays


def _on_device(array: np.ndarray) -> Array:
    """Wherever the caller's default device or mesh puts it."""
    with jax.transfer_guard("allow"):
        return jax.device_put(array)


def _joined(parts: Sequence[np.ndarray], axis: int = 0) -> Array:
    """Joined on the host, since each new length would compile a program of its own."""
    return _on_device(np.concatenate(parts, axis))


def logits(runtime: Runtime, ids: list[int]) -> Float[Array, "T V"]:
    return _joined(_chunks(runtime, ids, Readout("logits")))


def logprobs(runtime: Runtime, ids: list[int]) -> Float[Array, " T-1"]:
    return _on_device(np.concatenate([own for own, _ in _chunks(runtime, ids, Readout("logprobs"))])[:-1])


async def prompt_scores(runtime: Runtime, ids: list[int], top: int) -> list[tuple[float, Likeliest]]:
    """For each token but the first: its log-probability, and the `top` likeliest in its place."""
    chunks = (await runtime.arun(_request(ids, Readout("logprobs", top=top)))).arrays
    return [row for own, likeliest in chunks for row in zip(own.tolist(), likeliest, strict=True)][:-1]


def hidden_states(runtime: Runtime, ids: list[int], layers: list[int]) -> Float[Array, "layers T *C d"]:
    depth = runtime.plan.stages[-1].layers.stop
    if not layers or not all(
        isinstance(layer, int | np.integer) and -depth <= layer < depth for layer in layers
    ):
        raise StrataError(
            f"layers must be a list of layers from 0 to {depth - 1} (or from the end, -1 on), not {brief(layers)}"
        )
    watch = tuple(sorted({int(layer) % depth for layer in layers}))
    order = [watch.index(layer % depth) for layer in layers]
    return _joined([kept[order] for kept in _chunks(runtime, ids, Readout("hidden", watch))], 1)


def routing(runtime: Runtime, ids: list[int]) -> Routing:
    if not runtime.plan.experts:
        raise StrataError("the model is dense: it has no experts to route to")
    experts, weights = (
        _joined(parts, 1) for parts in zip(*_chunks(runtime, ids, Readout("routing")), strict=True)
    )
    return Routing(ids, experts, weights, runtime.plan.experts // len(experts))
