"""References for the small steps between the products."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from strata_jax.kernels.rows import Rows
from strata_jax.kernels.specs import BalancedRouterSpec

Floats = Array | np.ndarray  # on the host until the model is placed

LEAST_TOTAL = 2.0**-14  # by which a balanced router divides its weights


class Normalizer(Protocol):
    """The operands of an RMS norm."""

    @property
    def weight(self) -> Floats: ...

    @property
    def epsilon(self) -> float: ...


class Rope(NamedTuple):
    """Turns the first `2 * len(frequencies)` channels of each head, in pairs."""

    frequencies: tuple[float, ...]  # constants, so that XLA shares the angles among layers
    adjacent: bool  # pairs are (2j, 2j + 1), not (j, j + R/2)
    magnitude: float = 1.0  # multiplies the turned channels

    def cos_and_sin(
        self, position: Int[Array, "*rows"]
    ) -> tuple[Float[Array, "*rows pairs"], Float[Array, "*rows pairs"]]:
        angle = position[..., None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return self.magnitude * jnp.cos(angle), self.magnitude * jnp.sin(angle)


class Heads(NamedTuple):
    """Queries or keys on their way through a norm, if any, and the rotation."""

    x: Float[Array, "T heads D"]
    norm: Normalizer | None
    position: Int[Array, " T"]
    scale: float = 1.0


class ExpertChoice(NamedTuple):
    """Each row's experts, best first, and their weights. A dead row's experts are -1."""

    experts: Int[Array, "... k"]
    weights: Float[Array, "... k"]


def norm(
    x: Float[Array, "T ... d"], weight: Float[Floats, "*streams d"], epsilon: float
) -> Float[Array, "T ... d"]:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight


def rotate(x: Float[Array, "T heads D"], position: Int[Array, " T"], rope: Rope) -> Float[Array, "T heads D"]:
    half = len(rope.frequencies)
    cos, sin = rope.cos_and_sin(position[:, None])
    if rope.adjacent:
        u, v = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
    else:
        u, v = x[..., :half], x[..., half : 2 * half]
    turned = jnp.stack([u * cos - v * sin, u * sin + v * cos], axis=-1 if rope.adjacent else -2)
    return jnp.concatenate([turned.reshape(*x.shape[:-1], -1), x[..., 2 * half :]], axis=-1)


def route(logits: Float[Array, "T E"], used: int, scale: float, rows: Rows) -> ExpertChoice:
    best, ids = lax.top_k(logits, used)
    return ExpertChoice(jnp.where(rows.live[:, None], ids, -1), scale * jax.nn.softmax(best))


def route_balanced(
    spec: BalancedRouterSpec, logits: Float[Array, "T E"], bias: Float[Floats, " E"], rows: Rows
) -> ExpertChoice:
    scores = jax.nn.sigmoid(logits) if spec.sigmoid else jax.nn.softmax(logits)
    merits = (scores + bias).reshape(len(logits), spec.groups, -1)
    if spec.groups > 1:
        _, best = lax.top_k(lax.top_k(merits, 2)[0].sum(axis=-1), spec.used_groups)
        is_used = (best[..., None] == jnp.arange(spec.groups)).any(axis=1)
        merits = jnp.where(is_used[..., None], merits, -jnp.inf)
    _, ids = lax.top_k(merits.reshape(logits.shape), spec.used)
    weights = jnp.take_along_axis(scores, ids, axis=1)
    if spec.normalized:
        weights /= jnp.maximum(weights.sum(axis=1, keepdims=True), LEAST_TOTAL)
    return ExpertChoice(jnp.where(rows.live[:, None], ids, -1), spec.scale * weights)


def soft_cap(x: Float[Array, "..."], cap: float) -> Float[Array, "..."]:
    return cap * jnp.tanh(x / cap)


def weighted_sum(each: Float[Array, "T k d"], weights: Float[Array, "T k"]) -> Float[Array, "T d"]:
    first, *rest = (weights[:, slot, None] * each[:, slot] for slot in range(each.shape[1]))
    return sum(rest, first)
