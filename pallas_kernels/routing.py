"""The choice of experts, in one launch. Vectors are padded to a power of two, with -inf for no expert."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.launch import Tuning, launch
from pallas_kernels.stack import static

Experts = Float[Array, " experts"]
Chosen = Float[Array, " slots"]
Score = Callable[[Array], Array]  # of each logit


def _places(size: int) -> Int[Array, " padded"]:
    return lax.iota(jnp.int32, pl.next_power_of_2(size))


def _softmax_among(logits: Array) -> Score:
    peak = logits.max()
    total = jnp.exp(logits - peak).sum()
    return lambda some: jnp.exp(some - peak) / total


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Softmax:
    """The greatest logits win, and their softmax weights them."""

    used: int = static()
    scale: float = static()

    def rate(self, logits: Experts, experts: int) -> tuple[Experts, Score]:
        """Return the merits by which experts are chosen, and the function from logits to the scores for `weigh`."""
        return logits, lambda some: some

    def weigh(self, scores: Chosen) -> Chosen:
        return self.scale * _softmax_among(scores)(scores)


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

    def rate(self, logits: Experts, experts: int) -> tuple[Experts, Score]:
        expert = _places(experts)
        score = jax.nn.sigmoid if self.sigmoid else _softmax_among(logits)
        merits = jnp.where(
            expert < experts, score(logits) + self.bias[jnp.minimum(expert, experts - 1)], -jnp.inf
        )
        if self.groups > 1:
            merits = self._in_best_groups(merits, experts)
        return merits, score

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
    """Return each row's best experts and their weights. The earlier wins a tie, and a dead row's are -1."""
    rows, experts = logits.shape
    used = rule.used

    def kernel(rule: Softmax | Balanced, logits: Any, count: Any, outs: Any) -> None:
        row, expert, slot = pl.program_id(0), _places(experts), _places(used)
        own = logits[row, jnp.minimum(expert, experts - 1)]
        merits, score = rule.rate(jnp.where(expert < experts, own, -jnp.inf), experts)

        def pick(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            left, ids = carry
            winner = jnp.minimum(left.argmax(), experts - 1)  # a NaN wins, and so shows in the weights
            return jnp.where(expert == winner, -jnp.inf, left), jnp.where(slot == i, winner, ids)

        picks = jnp.where(row < count[0], used, 0)  # none for a dead row
        _, ids = lax.fori_loop(0, picks, pick, (merits, jnp.full(slot.shape, -1, jnp.int32)))
        best = jnp.where(ids < 0, -jnp.inf, score(logits[row, jnp.maximum(ids, 0)]))
        for out, value in zip(outs, (ids, rule.weigh(best)), strict=True):
            out[row, slot] = value  # the padding is past the end, and so dropped

    shapes = tuple(jax.ShapeDtypeStruct((rows, used), dtype) for dtype in (jnp.int32, jnp.float32))
    return launch(
        kernel, rule, logits, count, name="route", grid=(rows,), out_shape=shapes, tuning=tuning, warps=1
    )
