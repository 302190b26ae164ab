"""How often a head's first draft is the model's own choice, among all tokens, and whether it knows when."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.models.block import Head
from strata_jax.models.model import Model
from strata_jax.training.drafts import student
from strata_jax.training.drafts.objective import head_for
from strata_jax.training.drafts.recipe import Recipe
from strata_jax.training.drafts.trace import Role, Trace
from strata_jax.training.forward import whole
from strata_jax.training.kernels import Differentiable
from strata_jax.training.matrices import FloatMatrix

_SLAB = 2048  # tokens whose rows of the output matrix are floats at one time
_SHARPENINGS = np.geomspace(0.7, 22, 11, dtype=np.float32)


class Assessment(NamedTuple):
    drafts: int
    accepted: float  # their share
    sharpening: float  # of the logits, at which the drafts' mean chance is nearest to that share


class _Best(NamedTuple):
    """Among the tokens so far."""

    token: Int[Array, " T"]
    logit: Float[Array, " T"]
    log_total: Float[Array, "sharpenings T"]


def predictions(
    params: student.Params, recipe: Recipe, model: Model, trace: Trace
) -> Float[np.ndarray, "T d"]:
    predict = jax.jit(student.predict, static_argnames="kernels")
    tokens, hidden = model.tokens[trace.tokens], trace.hidden.astype(np.float32)
    return np.asarray(predict(student.as_mtp(params, recipe), tokens, hidden, Differentiable()))


@functools.partial(jax.jit, static_argnames="totals")
def _with_slab(best: _Best, slab: Head, first: int, size: int, x: Float[Array, "T d"], totals: bool) -> _Best:
    """The slab scores the tokens from `first` on, of a vocabulary of this `size`."""
    output = slab.output.replace(weight=FloatMatrix.of(slab.output.weight.dequantize()))
    rows, _ = whole(len(x))
    logits = slab.replace(output=output).score(x, rows, Differentiable())
    logits = jnp.where(first + jnp.arange(logits.shape[1]) < size, logits, -jnp.inf)
    token = jnp.where(logits.max(axis=1) > best.logit, first + logits.argmax(axis=1), best.token)
    log_total = best.log_total
    if totals:
        more = jax.lax.map(lambda factor: jax.nn.logsumexp(factor * logits, axis=1), _SHARPENINGS)
        log_total = jnp.logaddexp(log_total, more)
    return _Best(token, jnp.maximum(best.logit, logits.max(axis=1)), log_total)


def _best(model: Model, x: Float[np.ndarray, "T d"], *, totals: bool) -> _Best:
    size = model.tokens.shape[0]
    hidden = jnp.asarray(x, jnp.float32)
    nothing = jnp.full((len(_SHARPENINGS), len(x)), -jnp.inf, jnp.float32)
    best = _Best(token=jnp.zeros(len(x), jnp.int32), logit=nothing[0], log_total=nothing)
    slab = min(_SLAB, size)
    for first in range(0, size, slab):
        tokens = np.arange(first, first + slab).clip(max=size - 1)
        best = jax.block_until_ready(_with_slab(best, head_for(model, tokens), first, size, hidden, totals))
    return jax.device_get(best)


def assess(params: student.Params, recipe: Recipe, model: Model, held_out: Trace, role: Role) -> Assessment:
    """Over the rows of one role."""
    counted = held_out.roles == role
    drafts = _best(model, predictions(params, recipe, model, held_out)[counted], totals=True)
    chosen = _best(model, held_out.hidden[counted], totals=False)
    accepted = np.mean(drafts.token == chosen.token)
    chances = np.exp(_SHARPENINGS[:, None] * drafts.logit - drafts.log_total).mean(axis=1)
    sharpening = np.interp(accepted, chances, _SHARPENINGS)
    return Assessment(drafts=int(counted.sum()), accepted=float(accepted), sharpening=float(sharpening))
