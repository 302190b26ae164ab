"""The training loop. Its schedule follows the clock, so that it ends on time on any machine."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jaxtyping import Float

from strata_jax.base.errors import StrataError
from strata_jax.models.model import Model
from strata_jax.training.drafts import student
from strata_jax.training.drafts.objective import Objective, TrainingBatch
from strata_jax.training.drafts.pace import paced
from strata_jax.training.drafts.recipe import Recipe
from strata_jax.training.drafts.trace import Trace
from strata_jax.training.drafts.workspace import Workspace


class State(NamedTuple):
    params: student.Params
    optimizer: Any
    steps: int = 0
    seconds: float = 0.0


def _direction(recipe: Recipe) -> optax.GradientTransformation:
    """Of an update. Its length is the schedule's. Muon learns more from a token than Adam, and tokens are scarce."""

    def relative(updates: Any, params: Any) -> Any:
        """A norm's weights have the model's scale, which may be 1 or 100."""
        return {name: u * abs(params[name]) if "norm" in name else u for name, u in updates.items()}

    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.contrib.muon(1.0, beta=0.9, adam_b2=0.95, weight_decay=recipe.weight_decay, consistent_rms=0.2),
        optax.stateless(relative),
    )


@jax.jit
def _step(
    objective: Objective, params: student.Params, optimizer: Any, batch: TrainingBatch, step: int, rate: float
) -> tuple[student.Params, Any, Float[Array, ""]]:
    loss, gradients = jax.value_and_grad(objective)(params, batch, jax.random.key(step))
    direction, optimizer = _direction(objective.recipe).update(gradients, optimizer, params)
    return jax.tree.map(lambda p, d: p + rate * d, params, direction), optimizer, loss


def _sample(data: Trace, recipe: Recipe, step: int) -> Trace:
    """Stretches that start anywhere, so that no two passes over the data see the same contexts."""
    starts = np.random.default_rng(step).integers(data.length, size=(recipe.batch, 1))
    return data.take((starts + np.arange(recipe.window)) % data.length)


def train(model: Model, data: Trace, recipe: Recipe, workspace: Workspace, budget_s: float) -> State:
    """Goes on from the workspace's state, on JAX's default device."""
    params = student.initial(recipe, data.hidden)
    state = State(params, _direction(recipe).init(params))
    if workspace.has_state:
        params, optimizer, steps, seconds = workspace.read_state(state)
        state = State(params, optimizer, int(steps), float(seconds))
    objective = jax.device_put(Objective.of(model, data, recipe))
    most_steps = math.ceil(recipe.epochs * data.length / (recipe.batch * recipe.window))
    with paced("training", state.seconds) as pace:
        try:
            while (share := max(state.seconds / budget_s, state.steps / most_steps)) < 1:
                warmth = min((state.steps + 1) / recipe.warm_up, 1)
                rate = recipe.learning_rate * warmth * (1 - share)
                batch = TrainingBatch.of(model, _sample(data, recipe, state.steps))
                params, optimizer, loss = _step(
                    objective, state.params, state.optimizer, batch, state.steps, rate
                )
                if not math.isfinite(loss):
                    raise StrataError(f"training diverged at step {state.steps}: the loss is {float(loss)}")
                state = State(params, optimizer, state.steps + 1, pace.seconds)
                if pace.reach(share, f"step {state.steps}, loss {float(loss):.2f}"):
                    workspace.write_state(state)
        finally:  # after Ctrl-C too
            workspace.write_state(state)
    return state
