"""`Steer` and `Ablate`, and checking them against a model."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from strata_jax.base.errors import StrataError, brief
from strata_jax.base.settings import MAX_ITEMS
from strata_jax.models.model import Model
from strata_jax.scheduling.batch import Edits

_MAX_VALUES = 1 << 24  # of a vector, which is copied before any model says how wide it should be


def _index(value: Any, what: str) -> int:
    """Check an index. True is none, so that a mask is never taken for the experts 0 and 1."""
    is_scalar = isinstance(value, np.generic | np.ndarray | Array) and value.ndim == 0
    if not (type(value) is int or (is_scalar and jnp.issubdtype(value.dtype, jnp.integer))):
        raise StrataError(f"{what} must be an integer, not {brief(value)}")
    with jax.transfer_guard("allow"):
        return int(value)


def _vector(given: Any) -> Float[np.ndarray, "*C d"]:
    if isinstance(given, jax.core.Tracer):
        raise StrataError("Steer's vector is being traced; to differentiate, give `forward` a hook instead")
    try:
        with jax.transfer_guard("allow"):
            array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise StrataError(f"Steer's vector cannot be read as an array: {brief(str(error))}") from None
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise StrataError(f"Steer's vector must be an array of real numbers, not {brief(given)}")
    if array.size > _MAX_VALUES:
        raise StrataError(f"Steer's vector has {array.size:,} values, and the limit is {_MAX_VALUES:,}")
    with np.errstate(over="ignore"):
        vector = array.astype(np.float32)
    if not np.isfinite(vector).all():
        raise StrataError("Steer's vector has a value that is NaN, or infinite as a float32")
    vector.flags.writeable = False
    return vector


@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class Steer:
    """Adds a vector to the residual after a layer, at every position. It keeps a float32 copy of the vector.

    For a residual of several streams, the vector is one for all of them, or has a row for each.
    """

    layer: int
    vector: Float[np.ndarray, "*C d"]

    def __init__(self, layer: int, vector: Float[Array | np.ndarray, "*C d"]) -> None:
        object.__setattr__(self, "layer", _index(layer, "Steer's layer"))
        object.__setattr__(self, "vector", _vector(vector))

    def __repr__(self) -> str:
        return f"Steer(layer={self.layer}, vector of shape {self.vector.shape})"


@dataclasses.dataclass(frozen=True, init=False)
class Ablate:
    """Zeroes the output of some experts of a layer. They are still routed to, and no weight is renormalized."""

    layer: int
    experts: tuple[int, ...]

    def __init__(self, layer: int, experts: int | Iterable[int]) -> None:
        is_one = isinstance(experts, str | bytes | Mapping) or getattr(experts, "ndim", 1) == 0
        each = experts if isinstance(experts, Iterable) and not is_one else [experts]
        with jax.transfer_guard("allow"):
            listed = list(itertools.islice(each, MAX_ITEMS + 1))
        if len(listed) > MAX_ITEMS:
            raise StrataError(f"Ablate takes up to {MAX_ITEMS:,} experts")
        object.__setattr__(self, "layer", _index(layer, "Ablate's layer"))
        object.__setattr__(self, "experts", tuple(_index(e, "each of Ablate's experts") for e in listed))


Intervention = Steer | Ablate


class ModelShape(NamedTuple):
    """The sizes of a model that interventions must fit."""

    residual: tuple[int, ...]  # the shape of one token's residual
    experts: tuple[int, ...]  # how many each layer has; 0 for a dense one

    @classmethod
    def of(cls, model: Model) -> Self:
        streams, width = model.embedding.streams, model.tokens.shape[1]
        stacks = (block.ffn.experts and block.ffn.experts.resident for block in model.blocks)
        experts = tuple(stack.gate.shape[0] if stack else 0 for stack in stacks)
        return cls((width,) if streams is None else (streams, width), experts)

    @property
    def depth(self) -> int:
        return len(self.experts)

    def edits(self, interventions: Sequence[Intervention]) -> Edits | None:
        """Check interventions, and combine them. One layer's vectors are summed in their order."""
        if not interventions:
            return None
        shifts: dict[int, np.ndarray] = {}
        muted = np.zeros((self.depth, max(self.experts)), bool)
        for intervention in interventions:
            layer = self._layer(intervention)
            if isinstance(intervention, Steer):
                with np.errstate(over="ignore"):
                    shifts[layer] = shifts.get(layer, 0) + self._shift(intervention)
                if not np.isfinite(shifts[layer]).all():
                    raise StrataError(f"the vectors for layer {layer} add up to more than a float32 holds")
            else:
                muted[layer, self._muted(intervention, layer)] = True
        return Edits.of(shifts, muted, self.residual)

    def _layer(self, intervention: Intervention) -> int:
        depth = self.depth
        if not -depth <= intervention.layer < depth:
            raise StrataError(
                f"{type(intervention).__name__}'s layer must be from 0 to {depth - 1} (or from the end, -1 on), "
                f"not {brief(intervention.layer)}"
            )
        return intervention.layer % depth

    def _shift(self, steer: Steer) -> Float[np.ndarray, "*C d"]:
        shapes = dict.fromkeys([self.residual[-1:], self.residual])
        if steer.vector.shape not in shapes:
            raise StrataError(
                f"Steer's vector must have the shape {' or '.join(map(str, shapes))}, not {steer.vector.shape}"
            )
        return np.broadcast_to(steer.vector, self.residual)

    def _muted(self, ablate: Ablate, layer: int) -> list[int]:
        count = self.experts[layer]
        if not count:
            raise StrataError(f"layer {layer} is dense: it has no experts to ablate")
        for expert in ablate.experts:
            if not 0 <= expert < count:
                raise StrataError(f"Ablate's experts must be from 0 to {count - 1}, not {brief(expert)}")
        return list(ablate.experts)
