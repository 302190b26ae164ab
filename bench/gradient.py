"""The time and peak memory of `forward`, and of a gradient through every layer. Linux only."""

import functools
import resource
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import strata_jax
from bench import measure
from bench.harness import Command, Table

_TOKENS = 32


def _loss(vector: Array, params: strata_jax.Params, ids: Array) -> Array:
    logits = strata_jax.forward(params, ids[:-1], lambda _, hidden: hidden + vector)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), ids[1:, None], axis=1).mean()


def gradient(model: str, repeats: int) -> Table:
    """Time a gradient for a vector that is added after each layer. A peak includes the mapped file."""
    engine = measure.load(model, context=512, repack=0)
    params, ids = engine.params, jnp.array(measure.random_ids(engine, _TOKENS + 1))
    vector = jnp.zeros(params["embedding"].shape[1])

    def run(function: Callable[..., Array]) -> None:
        function(vector, params, ids).block_until_ready()

    yield [f"A loss on {_TOKENS} tokens", "First call, s", "Later calls, s", "Peak resident MB"]
    functions: dict[str, Callable[..., Array]] = {
        "value": _loss,
        "grad": jax.grad(_loss),
        "jit of grad": jax.jit(jax.grad(_loss)),
    }
    for name, function in functions.items():
        first, *later = (measure.seconds(functools.partial(run, function)) for _ in range(repeats + 1))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        yield [name, f"{first:.1f}", measure.spread(later), round(peak)]


if __name__ == "__main__":
    Command("bench.gradient", __doc__, repeats=3).run_sections(gradient)
