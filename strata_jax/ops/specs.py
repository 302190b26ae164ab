"""What a layer asks of its kernels, apart from the storage types of its weights.

A spec has all that decides which variant of an operation runs, and whether a kernel set has it. One question,
`Kernels.supports`, serves both the report at start-up and the dispatch, so the two cannot disagree. A new
variant is a new field or a new spec, which a set does not support until it says so.
"""

import dataclasses
from typing import ClassVar, TypeVar, dataclass_transform

import jax

Class = TypeVar("Class", bound=type)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def _spec(cls: Class) -> Class:
    """Frozen, and part of a program rather than of its inputs."""
    jax.tree_util.register_static(dataclasses.dataclass(frozen=True, kw_only=True)(cls))
    return cls


class Spec:
    """Its string names it to a user."""

    operation: ClassVar[str]  # the start-up check that covers it


@_spec
class AttentionSpec(Spec):
    operation = "attention"
    width: int  # of a head

    def __str__(self) -> str:
        return f"attention with heads of width {self.width}"


@_spec
class IndexerSpec(Spec):
    operation = "attention"
    width: int  # of a head
    block: int  # positions that share a key
    budget: int  # blocks that a row keeps

    def __str__(self) -> str:
        return f"an indexer with heads of width {self.width}"


@_spec
class PoolSpec(Spec):
    """One layer's keys or values, in all pages."""

    operation = "attention"
    size: int

    def __str__(self) -> str:
        return f"a cache of {self.size:,} values in one layer"


@_spec
class RotationSpec(Spec):
    operation = "rotation"
    width: int  # of a head

    def __str__(self) -> str:
        return f"the rotation of heads of width {self.width}"


@_spec
class DeltaSpec(Spec):
    operation = "delta net"
    width: int  # of a head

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
class StreamsSpec(Spec):
    operation = "stream mixing"
    streams: int
    width: int

    def __str__(self) -> str:
        return f"the mixing of {self.streams} streams of width {self.width}"
