"""What the two sublayers of a block answer for themselves, so that no other code asks what kind they are."""

from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from strata_jax.models.state import Capacity
from strata_jax.ops.experts import Experts
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import ExpertChoice
from strata_jax.ops.specs import Spec

FLOAT = 4  # bytes

Muted = Bool[Array | np.ndarray, "... E"]  # the routed experts whose output is zero


class Scratch(NamedTuple):
    """Bounds on a sublayer's temporaries, in bytes, for Pallas and XLA alike."""

    activations: int
    matrix: int  # the largest, as the floats that XLA would make of it


class Mixer(Protocol):
    """Lets a row see those before it. It is a pytree of its weights."""

    @property
    def can_cut_back(self) -> bool:
        """Whether all its state is in pages, so that a sequence can resume from any length."""

    @property
    def page_unit(self) -> int:
        """A page must hold a multiple of this many positions."""

    def new_state(self, capacity: Capacity) -> Any:
        """A pytree of `StateNode`s."""

    def specs(self, capacity: Capacity) -> list[Spec]: ...

    def scratch(self, capacity: Capacity, rows: int) -> Scratch: ...

    def __call__(
        self, x: Float[Array, "T d"], state: Any, rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], Any]: ...


class FeedForward(Protocol):
    """Works on each row alone. It is a pytree of its weights."""

    @property
    def experts(self) -> Experts | None:
        """The routed ones, which are placed apart from the other weights."""

    @property
    def used(self) -> int:
        """How many of them a row takes."""

    def with_experts(self, experts: Experts) -> Self: ...

    def specs(self) -> list[Spec]: ...

    def scratch(self, rows: int) -> Scratch: ...

    def __call__(
        self, x: Float[Array, "T d"], rows: Rows, kernels: Kernels, *, muted: Muted | None = None
    ) -> tuple[Float[Array, "T d"], ExpertChoice | None]: ...
