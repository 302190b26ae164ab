"""What training minimizes: how far the head is from the model, in its choice of tokens and in its hidden row."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from strata_jax.models.block import Head
from strata_jax.models.layers import Linear
from strata_jax.models.model import Model
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rowwise import Floats
from strata_jax.training.drafts import student
from strata_jax.training.drafts.batched import Batched
from strata_jax.training.drafts.recipe import Recipe
from strata_jax.training.drafts.trace import Role, Trace
from strata_jax.training.forward import whole
from strata_jax.training.matrices import FloatMatrix

_WEIGHTS = {Role.FIRST: 0.0, Role.READ: 0.5, Role.WRITTEN: 1.0}  # only answers are ever drafted
_NOISE_BOUND = 3**0.5  # at which uniform noise has a variance of 1


class TrainingBatch(struct.PyTreeNode):
    """Sequences end to end."""

    tokens: QuantizedArray  # their rows of the table
    hidden: Float[Floats, "T d"]
    weights: Float[Floats, " T"]

    @classmethod
    def of(cls, model: Model, trace: Trace) -> Self:
        weights = np.array([_WEIGHTS[role] for role in Role], np.float32)[trace.roles]
        weights[:, 0] = 0  # it has lost the row before it
        return cls(model.tokens[trace.tokens.ravel()], np.concatenate(trace.hidden), weights.ravel())


def head_for(model: Model, tokens: Int[np.ndarray, " n"]) -> Head:
    """The model's head, with only these tokens' rows."""
    weight, affine = model.head.output.weight, model.head.output.affine
    bias = None if affine.bias is None else affine.bias[tokens]
    return model.head.replace(connection=None, output=Linear(weight[tokens], affine._replace(bias=bias)))


class Objective(struct.PyTreeNode):
    head: Head  # of the commonest tokens, as floats
    spread: Float[Floats, " d"]  # of each channel of the hidden rows
    recipe: Recipe = struct.field(pytree_node=False)

    @classmethod
    def of(cls, model: Model, data: Trace, recipe: Recipe) -> Self:
        head = head_for(model, data.ranked_tokens()[: recipe.scored_tokens])
        floats = FloatMatrix.of(jax.jit(QuantizedArray.dequantize)(head.output.weight))
        spread = data.hidden[: student.SAMPLE].astype(np.float32).std(axis=0)
        return cls(head.replace(output=head.output.replace(weight=floats)), spread, recipe)

    def __call__(self, params: student.Params, batch: TrainingBatch, key: PRNGKeyArray) -> Float[Array, ""]:
        recipe, kernels = self.recipe, Batched()
        hidden = jnp.asarray(batch.hidden, jnp.float32)
        unit_noise = jax.random.uniform(key, hidden.shape, minval=-_NOISE_BOUND, maxval=_NOISE_BOUND)
        noise = recipe.noise * self.spread * unit_noise
        predicted = student.predict(student.as_mtp(params, recipe), batch.tokens, hidden + noise, kernels)
        rows, _ = whole(len(hidden))
        wanted = jax.nn.softmax(self.head.score(hidden, rows, kernels) / recipe.temperature)
        logprobs = jax.nn.log_softmax(self.head.score(predicted, rows, kernels) / recipe.temperature)
        cross_entropy = -(wanted * logprobs).sum(axis=1)
        # The row is what a chained draft starts from, and all that teaches the head about rarer tokens.
        error = jnp.square(predicted - hidden).sum(axis=1) / jnp.square(self.spread).sum()
        losses = cross_entropy + recipe.regression * error
        return batch.weights @ losses / jnp.maximum(batch.weights.sum(), 1)
