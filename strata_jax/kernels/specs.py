"""What a layer asks of its kernels, apart from the storage types of its weights.

A spec has all that decides which variant of an operation runs, and whether a kernel set has it. One question,
`Kernels.supports`, serves both the report at start-up and the dispatch, so the two cannot disagree. A new
variant is a new field or a new spec, which a set does not support until it says so.
"""

import dataclasses
import math
from typing import ClassVar, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arithmetic import Activation

Class = TypeVar("Class", bound=type)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def _spec(cls: Class) -> Class:
    """Make a frozen dataclass that is part of a program, and not of its operands."""
    jax.tree_util.register_static(dataclasses.dataclass(frozen=True, kw_only=True)(cls))
    return cls


class Spec:
    """A variant of an operation. `str` of it names it to a user."""

    operation: ClassVar[str]  # the start-up check that covers it


@_spec
class AttentionSpec(Spec):
    operation = "attention"
    width: int  # of a head's cached keys
    latent: int = 0  # if set, the width of the values, which are then the rest of each key too
    sliding_window: int = 0  # if set, a row sees only this many positions, its own included
    sinks: bool = False  # each head has one more score, which has no value

    @property
    def value_width(self) -> int:
        return self.latent or self.width

    @property
    def may_be_sparse(self) -> bool:
        return not (self.sliding_window or self.latent)

    def __str__(self) -> str:
        if self.latent:
            return f"attention over latent rows of width {self.latent} + {self.width}"
        return f"attention with heads of width {self.width}"


@_spec
class ByHeadSpec(Spec):
    """The product of each head with a matrix of its own, as in latent attention."""

    operation = "product by head"

    def __str__(self) -> str:
        return "the product of each head with its own matrix"


@_spec
class IndexerSpec(Spec):
    """The choice of the blocks that sparse attention reads."""

    operation = "attention"
    width: int  # of a head
    block: int  # positions that share a key
    budget: int  # blocks that a row keeps

    def __str__(self) -> str:
        return f"an indexer with heads of width {self.width}"


@_spec
class PoolSpec(Spec):
    """The size of one layer's keys or values in all pages, which a GPU kernel must be able to index."""

    operation = "attention"
    size: int

    def __str__(self) -> str:
        return f"a cache of {self.size:,} values in one layer"


@_spec
class RopeSpec(Spec):
    operation = "rotation"
    width: int  # of a head

    def __str__(self) -> str:
        return f"the rotation of heads of width {self.width}"


@_spec
class DeltaSpec(Spec):
    operation = "delta net"
    width: int  # of a head
    grouped: bool = False  # value head h uses key head `h // (Hv / Hk)`, and not `h % Hk`

    def __str__(self) -> str:
        return f"a delta net with heads of width {self.width}"


@_spec
class GateSpec(Spec):
    """The activation that gates a mixer's heads."""

    operation = "gating"
    width: int  # of a head
    silu: bool = False  # else a sigmoid

    def __str__(self) -> str:
        return f"the gating of heads of width {self.width}"


@_spec
class RouterSpec(Spec):
    """A softmax over the best experts."""

    operation = "routing"
    used: int
    scale: float

    def __str__(self) -> str:
        return f"routing to {self.used} experts"


@_spec
class BalancedRouterSpec(Spec):
    """Every expert gets a score. Its score plus its bias decides the choice, and its score alone is its weight."""

    operation = "routing"
    used: int
    scale: float
    sigmoid: bool  # else the scores are a softmax over all experts
    normalized: bool  # the weights add up to `scale`
    groups: int = 1  # of consecutive experts; the two best of each decide which groups are used
    used_groups: int = 1

    def __str__(self) -> str:
        return f"balanced routing to {self.used} experts"


@_spec
class ActivationSpec(Spec):
    """`g * sigmoid(slope * g + cubic * g**3) * (u + lift)`, of a gate g and an up u. The default is SiLU's."""

    operation = "activation"
    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # first g is held below this, and u within it
    lift: float = 0.0

    @property
    def numbers(self) -> Activation:
        return Activation(self.slope, self.cubic, self.limit, self.lift)

    def __call__(self, gate: Array, up: Array) -> Array:
        """Apply the activation in XLA. The other kernels take the polynomial of `pallas_kernels.arithmetic`."""
        if self.limit < math.inf:
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        slope = self.slope + self.cubic * gate * gate if self.cubic else self.slope
        gated = gate * jax.nn.sigmoid(slope * gate)
        return gated * (up + self.lift) if self.lift else gated * up

    def __str__(self) -> str:
        return "the feed-forward's activation"


SILU = ActivationSpec()
GELU = ActivationSpec(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))  # its tanh form


@_spec
class StreamsSpec(Spec):
    """The mixing of residual streams in a hyper-connection."""

    operation = "stream mixing"
    streams: int
    width: int

    def __str__(self) -> str:
        return f"the mixing of {self.streams} streams of width {self.width}"


@_spec
class SumSpec(Spec):
    """The small sums within a row: norms, inner products, and the weighted sum of its experts."""

    operation = "row sums"

    def __str__(self) -> str:
        return "norms and weighted sums"


@_spec
class SamplerSpec(Spec):
    operation = "sampling"

    def __str__(self) -> str:
        return "the sampler"
