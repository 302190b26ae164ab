"""What blocks are made of: the sublayers' interfaces, norms, projections and residual connections."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from strata_jax.base import struct
from strata_jax.kernels.experts import Experts, Routing
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import Matrix, inline, static
from strata_jax.kernels.reference.linear import Affine
from strata_jax.kernels.reference.rowwise import ExpertChoice, Floats
from strata_jax.kernels.rows import Rows
from strata_jax.kernels.specs import Spec, StreamsSpec
from strata_jax.models.reader import TensorReader
from strata_jax.models.state import Capacity

FLOAT = 4  # bytes

Muted = Bool[Array | np.ndarray, "... E"]  # the routed experts whose output is zero


class Scratch(NamedTuple):
    """Bounds on a sublayer's temporaries, in bytes, for Pallas and XLA alike."""

    activations: int
    matrix: int  # the largest, as the floats that XLA would make of it


class Mixer(Protocol):
    """The sublayer that lets a token see earlier ones, such as attention. It is a pytree of its weights."""

    @property
    def can_cut_back(self) -> bool:
        """Whether all its state is in pages, so that a sequence can resume from any length."""

    @property
    def page_unit(self) -> int:
        """A page must hold a multiple of this many positions."""

    def new_state(self, capacity: Capacity) -> Any:
        """Make its empty state, a pytree of `StateNode`s."""

    def specs(self, capacity: Capacity) -> list[Spec]: ...

    def scratch(self, capacity: Capacity, rows: int) -> Scratch: ...

    def __call__(
        self, x: Float[Array, "T d"], state: Any, rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], Any]: ...


class FeedForward(Protocol):
    """The sublayer that works on each token alone. It is a pytree of its weights."""

    @property
    def routing(self) -> Routing | None: ...

    @property
    def experts(self) -> Experts | None:
        """The routed experts, if any, which are placed apart from the other weights."""

    @property
    def used(self) -> int:
        """How many routed experts a token takes."""

    def with_experts(self, experts: Experts) -> Self: ...

    def specs(self) -> list[Spec]: ...

    def scratch(self, rows: int) -> Scratch: ...

    def __call__(
        self, x: Float[Array, "T d"], rows: Rows, kernels: Kernels, *, muted: Muted | None = None
    ) -> tuple[Float[Array, "T d"], ExpertChoice | None]: ...


# A connection gives a sublayer's input, and this: from the sublayer's output to the next residual.
WriteBack = Callable[[Float[Array, "T d"]], Float[Array, "T *C d"]]


class Norm(struct.PyTreeNode):
    """RMS norm over the last axis. Weights with two axes norm each residual stream alone."""

    weight: Float[Floats, "*streams d"] = inline()
    epsilon: float = static()

    @classmethod
    def of(cls, reader: TensorReader, weight: Float[np.ndarray, "*streams d"]) -> Self:
        return cls(weight, reader.number("attention.layer_norm_rms_epsilon"))

    @classmethod
    def read(cls, reader: TensorReader, name: str, *shape: int) -> Self:
        """Read a norm of the model's width, unless a shape is given."""
        shape = shape or (reader.size("embedding_length"),)
        return cls.of(reader, reader.floats(name, int(np.prod(shape))).reshape(shape))

    def __call__(self, x: Float[Array, "T ... d"], rows: Rows, kernels: Kernels) -> Float[Array, "T ... d"]:
        return kernels.norm(x, self.weight, self.epsilon, rows)


class Linear(struct.PyTreeNode):
    """A matrix, with the scale and the bias that the file may have for it."""

    weight: Matrix = inline()
    affine: Affine = inline(default=Affine())

    @classmethod
    def read_all(cls, reader: TensorReader, heights: dict[str, int], width: int) -> list[Self]:
        """Read matrices that take the same input, which the file may hold merged."""
        return list(map(cls, reader.matrices(heights, width), reader.affines(heights)))

    @classmethod
    def read(cls, reader: TensorReader, name: str, height: int, width: int) -> Self:
        return cls.read_all(reader, {name: height}, width)[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def rows(self, index: Any) -> Self:
        """Return the projection to only these outputs. The matrix must be on the host."""
        bias = None if self.affine.bias is None else self.affine.bias[index]
        return self.replace(weight=self.weight.as_blocks()[index], affine=self.affine._replace(bias=bias))

    def __call__(self, x: Float[Array, "T K"], rows: Rows, kernels: Kernels) -> Float[Array, "T N"]:
        return project(x, [self], rows, kernels)[0]


def project(
    x: Float[Array, "T K"], linears: Sequence[Linear], rows: Rows, kernels: Kernels
) -> list[Float[Array, "T N"]]:
    """Apply several projections to one input, in one kernel."""
    products = kernels.dense(x, [linear.weight for linear in linears], rows)
    return [linear.affine(y) for linear, y in zip(linears, products, strict=True)]


class PreNorm(struct.PyTreeNode):
    """A sublayer reads the normed residual, and its scaled output is added back."""

    norm: Norm
    scale: float = static(default=1.0)

    def specs(self) -> list[Spec]:
        return []

    def __call__(
        self, h: Float[Array, "T d"], rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], WriteBack]:
        return self.norm(h, rows, kernels), lambda out: kernels.accumulate(h, out, rows, scale=self.scale)


class Sandwich(struct.PyTreeNode):
    """A sublayer's output is normed too, before it is added back."""

    norm: Norm | None  # None: the sublayer has norms of its own
    after_norm: Norm
    scale: Float[Floats, " 1"] | None = None  # of the whole sum

    def specs(self) -> list[Spec]:
        return []

    def __call__(
        self, h: Float[Array, "T d"], rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], WriteBack]:
        def write_back(out: Float[Array, "T d"]) -> Float[Array, "T d"]:
            if self.scale is None:
                return kernels.accumulate(h, self.after_norm(out, rows, kernels), rows)
            # It must end in a sum. A CPU would fuse a last product into the next layer, unless a stage ends here.
            after = self.after_norm.replace(weight=self.scale * self.after_norm.weight)
            return self.scale * h + after(out, rows, kernels)

        x = self.norm(h, rows, kernels) if self.norm else h
        return x, write_back


class HyperConnection(struct.PyTreeNode):
    """A sublayer reads a gated mean of several residual streams, and its output is added to each with a weight."""

    norm: Norm
    up: Matrix
    down: Matrix
    inject: Matrix | None = None  # None where nothing is written back, as before the head

    @classmethod
    def read(cls, reader: TensorReader, name: str, *, writes: bool = True) -> Self:
        streams, width = reader.size("hyper_connection.count"), reader.size("embedding_length")
        rank = reader.size("hyper_connection.low_rank")
        heights = {f"{name}_down": rank}
        if writes:
            heights[f"{name}_inject"] = streams
        return cls(
            Norm.read(reader, f"{name}_norm", streams, width),
            reader.matrix(f"{name}_up", streams * width, rank),
            *reader.matrices(heights, streams * width),
        )

    def specs(self) -> list[Spec]:
        streams, width = self.norm.weight.shape
        return [StreamsSpec(streams=streams, width=width)]

    def __call__(
        self, h: Float[Array, "T C d"], rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], WriteBack]:
        inward = [self.down, self.inject] if self.inject else [self.down]
        x, inject = kernels.mix_streams(h, self.norm, inward, self.up, rows)

        def write_back(out: Float[Array, "T d"]) -> Float[Array, "T C d"]:
            return kernels.accumulate(h, out, rows, scale=2.0, logits=inject[0], slope=1 / h.shape[1])

        return x, write_back
