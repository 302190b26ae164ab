"""From a delta net's projections to its steps, and the log through which a window reads its memory."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from strata_jax.ops import ring
from strata_jax.ops.delta import Memory, Replay, Steps
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import Floats


class Projected(NamedTuple):
    mixed: Float[Array, "T X"]  # queries, keys and values, before the convolution
    beta: Float[Array, "T Hv"]
    alpha: Float[Array, "T Hv"]


class Intake(struct.PyTreeNode):
    """The weights that make steps of projections."""

    taps: Float[Floats, "taps X"]
    rate: Float[Floats, " Hv"]  # negative
    bias: Float[Floats, " Hv"]
    key_heads: int = struct.field(pytree_node=False)
    epsilon: float = struct.field(pytree_node=False)

    @property
    def width(self) -> int:
        return self.taps.shape[1] // (2 * self.key_heads + self.rate.shape[0])

    def __call__(
        self, x: Projected, inputs: ring.Ring, rows: Rows
    ) -> tuple[Float[Array, "T Hk Ds"], Steps, ring.Ring]:
        mixed, inputs = ring.convolve(inputs, x.mixed, self.taps, rows)
        qk, v = jnp.split(mixed.reshape(len(mixed), -1, self.width), [2 * self.key_heads], axis=1)
        q, k = jnp.split(qk * lax.rsqrt((qk * qk).sum(axis=-1, keepdims=True) + self.epsilon), 2, axis=1)
        steps = Steps(k, v, jax.nn.sigmoid(x.beta), jax.nn.softplus(x.alpha + self.bias) * self.rate)
        return q * self.width**-0.5, steps, inputs


class Logged(NamedTuple):
    """A layer's state, as a window sees it."""

    memory: Memory
    folded: Int[Array, " B"]  # steps that the memory has taken
    log: Steps
    inputs: ring.Ring  # of the convolution

    def record(
        self, x: Projected, intake: Intake, rows: Rows
    ) -> tuple[Float[Array, "T Hk Ds"], Replay, Self]:
        """Log a window's steps. Gives its queries, and the replay that `folded` already counts on."""
        q, steps, inputs = intake(x, self.inputs, rows)
        log = Steps(*(ring.write(each, new, rows) for each, new in zip(self.log, steps, strict=True)))
        sequence = rows.sequence
        first, stop = runs(rows)
        # A run's first row takes all its steps. The others begin at its stop, and so do nothing.
        since = jnp.where(first, jnp.minimum(self.folded[sequence], rows.position), stop)
        at = jnp.where(first, sequence, len(self.folded))
        folded = self.folded.at[at].set(jnp.maximum(since, rows.settled), mode="drop")
        replay = Replay(
            sequence, folded=since, settled=rows.settled, start=rows.position, stop=stop, empty=since == 0
        )
        return q, replay, self._replace(folded=folded, log=log, inputs=inputs)


def runs(rows: Rows) -> tuple[Bool[Array, " T"], Int[Array, " T"]]:
    """Whether each row is the first of its run, and the position at which that run stops."""
    sequence = rows.sequence
    first = rows.live & (sequence != jnp.pad(sequence, (1, 0), constant_values=-1)[:-1])
    return first, jnp.where(sequence[:, None] == sequence, rows.length, 0).max(axis=1)
