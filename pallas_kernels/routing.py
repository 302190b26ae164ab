"""A window's choice of experts, in one launch. Vectors are padded to a power of two, with -inf for no expert."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Float, Int

from pallas_kernels.launch import Tuning, launch
from pallas_kernels.stack import static

Experts = Float[Array, " experts"]
Chosen = Float[Array, " slots"]


def _places(size: int) -> Int[Array, " padded"]:
    return lax.iota(jnp.int32, pl.next_power_of_2(size))


def _softmax(logits: Array) -> Array:
    shares = jnp.exp(logits - logits.max())
    return shares / shares.sum()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Softmax:
    """The greatest logits win, and their softmax weights them."""

    used: int = static()
    scale: float = static()

    def rate(self, logits: Experts, experts: int) -> tuple[Experts, Experts]:
        """The merits by which experts are chosen, and the scores that `weigh` gets of those."""
        return logits, logits

    def weigh(self, scores: Chosen) -> Chosen:
        return self.scale * _softmax(scores)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Balanced:
    """The greatest scores plus biases win, within the best groups, and the scores alone weight them."""

    bias: Any  # (E,)
    used: int = static()
    scale: float = static()
    sigmoid: bool = static()
    normalized: bool = static()
    least_total: float = static()
    groups: int = static()
    used_groups: int = static()

    def rate(self, logits: Experts, experts: int) -> tuple[Experts, Experts]:
        expert = _places(experts)
        scores = jax.nn.sigmoid(logits) if self.sigmoid else _softmax(logits)
        merits = jnp.where(expert < experts, scores + self.bias[jnp.minimum(expert, experts - 1)], -jnp.inf)
        if self.groups > 1:
            merits = self._in_best_groups(merits, experts)
        return merits, scores

    def _in_best_groups(self, merits: Experts, experts: int) -> Experts:
        """A group's merit is that of its two best experts."""
        expert, group = _places(experts), _places(self.groups)
        own = lax.div(expert, experts // self.groups)[None] == group[:, None]
        members = jnp.where(own, merits[None], -jnp.inf)
        others = jnp.where(expert[None] == members.argmax(axis=1)[:, None], -jnp.inf, members)
        merit = members.max(axis=1) + others.max(axis=1)
        wins_tie = (merit[None] == merit[:, None]) & (group[None] < group[:, None])
        rank = ((merit[None] > merit[:, None]) | wins_tie).astype(jnp.int32).sum(axis=1)
        return jnp.where(rank[:, None] < self.used_groups, members, -jnp.inf).max(axis=0)

    def weigh(self, scores: Chosen) -> Chosen:
        scores = jnp.where(_places(self.used) < self.used, scores, 0)
        if self.normalized:
            scores = scores / jnp.maximum(scores.sum(), self.least_total)
        return self.scale * scores


@functools.partial(jax.jit, static_argnames="tuning")
def route(
    rule: Softmax | Balanced, logits: Float[Array, "T E"], count: Int[Array, " 1"], *, tuning: Tuning
) -> tuple[Int[Array, "T k"], Float[Array, "T k"]]:
    """The best experts, of which the earlier wins a tie, and their weights. A dead row's experts are -1."""
    rows, experts = logits.shape
    used = rule.used

    def kernel(rule: Softmax | Balanced, logits: Any, count: Any, outs: Any) -> None:
        row, expert, slot = pl.program_id(0), _places(experts), _places(used)
        own = logits[row, jnp.minimum(expert, experts - 1)]
        merits, scores = rule.rate(jnp.where(expert < experts, own, -jnp.inf), experts)

        def pick(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            left, ids, best = carry
            winner = jnp.minimum(left.argmax(), experts - 1)  # an expert even among NaNs
            taken = slot == i
            return (
                jnp.where(expert == winner, -jnp.inf, left),
                jnp.where(taken, winner, ids),
                jnp.where(taken, jnp.where(expert == winner, scores, 0).sum(), best),
            )

        start = merits, jnp.full(slot.shape, -1, jnp.int32), jnp.full(slot.shape, -jnp.inf, jnp.float32)
        picks = (row < count[0]).astype(jnp.int32) * used  # none for a dead row
        _, ids, best = lax.fori_loop(0, picks, pick, start)
        weights = rule.weigh(best) + 0 * own.sum()  # on a card, a maximum hides a NaN
        for out, value in zip(outs, (ids, weights), strict=True):
            triton.store(out.at[row, slot], value, mask=slot < used)

    shapes = tuple(jax.ShapeDtypeStruct((rows, used), dtype) for dtype in (jnp.int32, jnp.float32))
    return launch(
        kernel, rule, logits, count, name="route", grid=(rows,), out_shape=shapes, tuning=tuning, warps=1
    )
