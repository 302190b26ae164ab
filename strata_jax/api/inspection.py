"""Running a given text, to look inside the model."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.api.runtime import Runtime
from strata_jax.base.errors import StrataError
from strata_jax.decoding.pipeline import Flight, Parcel
from strata_jax.decoding.stage import Stage
from strata_jax.models.model import Output
from strata_jax.placement.profile import ExpertProfile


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
        layers = np.asarray(self.experts)
        return ExpertProfile(
            np.stack([np.bincount(layer.ravel(), minlength=self.expert_count) for layer in layers])
        )

    def plot(self) -> Any:
        """A heat map of how often each expert is chosen. Returns the Matplotlib figure."""
        from strata_jax.base import plots

        return plots.heat_map(self.profile().counts / len(self.token_ids))


def _run(
    runtime: Runtime,
    ids: list[int],
    conclude: Callable[[Flight, Stage, Output], Any],
    watch: tuple[int, ...] | None = None,
) -> Iterator[tuple[Any, Parcel]]:
    with runtime.turn() as pipeline:
        for flight in pipeline.chunks(np.array(runtime.check_length(ids), np.int32), 0, watch=watch):
            yield pipeline.finish(flight, lambda stage, output: conclude(flight, stage, output))  # noqa: B023


def _joined(parts: list[np.ndarray], axis: int = 0) -> Array:
    """Joined on the host, since each new length would compile a program of its own."""
    return jax.device_put(np.concatenate(parts, axis))


def logits(runtime: Runtime, ids: list[int]) -> Float[Array, "T V"]:
    def conclude(flight: Flight, stage: Stage, output: Output) -> np.ndarray:
        return np.asarray(stage.logits(output.hidden, flight.rows))[: flight.count]

    return _joined([part for part, _ in _run(runtime, ids, conclude)])


@jax.jit
def _log_chances(logits: Float[Array, "T V"], following: Int[Array, " T"]) -> Float[Array, " T"]:
    return logits[jnp.arange(len(logits)), following] - jax.nn.logsumexp(logits, axis=1)


def logprobs(runtime: Runtime, ids: list[int]) -> Float[Array, " T-1"]:
    def conclude(flight: Flight, stage: Stage, output: Output) -> np.ndarray:
        following = np.take(np.array(ids, np.int32), flight.rows.table[0] + 1, mode="clip")
        return np.asarray(_log_chances(stage.logits(output.hidden, flight.rows), following))[: flight.count]

    return jax.device_put(np.concatenate([part for part, _ in _run(runtime, ids, conclude)])[:-1])


def hidden_states(runtime: Runtime, ids: list[int], layers: list[int]) -> Float[Array, "layers T *C d"]:
    depth = runtime.plan.stages[-1].layers.stop
    if not layers or not all(
        isinstance(layer, int | np.integer) and -depth <= layer < depth for layer in layers
    ):
        raise StrataError(
            f"layers must be a list of layers from 0 to {depth - 1} (or from the end, -1 on), not {layers}"
        )
    watch = tuple(sorted({int(layer) % depth for layer in layers}))
    order = [watch.index(layer % depth) for layer in layers]
    return _joined(
        [np.stack(parcel["kept"])[order] for _, parcel in _run(runtime, ids, lambda *_: None, watch)], 1
    )


def routing(runtime: Runtime, ids: list[int]) -> Routing:
    if not runtime.plan.experts:
        raise StrataError("the model is dense: it has no experts to route to")
    chunks = [zip(*parcel["routing"], strict=True) for _, parcel in _run(runtime, ids, lambda *_: None, ())]
    experts, weights = (_joined(list(map(np.concatenate, parts)), 1) for parts in zip(*chunks, strict=True))
    return Routing(ids, experts, weights, runtime.plan.experts // len(experts))
