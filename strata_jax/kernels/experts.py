"""A layer's experts, wherever they are: on the device, on several devices, or on the host."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.quant.formats import Format
from strata_jax.base import struct
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.native import library
from strata_jax.kernels.native.kernels import (
    NativeKernels,
    address_of_floats,
    address_table,
    coefficients,
    host_layouts,
)
from strata_jax.kernels.quantized import Matrix, QuantizedArray, inline, static
from strata_jax.kernels.reference.linear import GLU, Affines, look_up
from strata_jax.kernels.reference.rowwise import ExpertChoice, Floats
from strata_jax.kernels.rows import Rows
from strata_jax.kernels.specs import ActivationSpec

# How data reaches the CPU: it is there already, through the CUDA driver, or through a Python callback.
Route = Literal["direct", "driver", "callback"]
Ids = Int[Array, "T k"]
Slots = Float[Array, "T k d"]

AXIS = "expert"  # of the mesh
# A program of this many rows has room for missed experts on the device. In a narrower one, few would serve enough
# rows to be worth their trip over the bus.
FETCH_ROWS = 256


class Routing(NamedTuple):
    """As much of a router as it takes to guess its choice."""

    weight: Matrix
    bias: Floats | None  # of the logits
    balance: Floats | None  # of their sigmoids
    used: int


class HostExperts(struct.PyTreeNode):
    """A layer's experts in RAM, which the CPU computes. Whoever makes one keeps the host arrays alive.

    The CPU knows each expert by a number. The first one's is an operand, so a program serves any stack.
    """

    first: Int[Array | np.ndarray, ""]
    affines: Affines  # of all the experts, for those that are fetched
    activation: ActivationSpec
    matrices: tuple[tuple[Format, tuple[int, ...]], ...] = static()
    kernels: NativeKernels = static()
    route: Route = static()
    # Whether the device rounds them as the CPU does. If not, the clock must have no say in where they run.
    is_exact: bool = static()
    mailbox: Int[Array | np.ndarray, " 3"] | None = None  # its `door`, if windows post their misses

    @classmethod
    def of(cls, stack: GLU, kernels: NativeKernels, route: Route, *, is_exact: bool = True) -> Self:
        library.prepare(kernels.instruction_set)
        weights = [matrix.as_blocks() for matrix in stack]
        affines = [address_of_floats(values) for affine in stack.affines for values in affine]
        tables = (
            host_layouts(weights),
            address_table(weights),
            np.array(affines, np.uintp),
            coefficients(stack.activation),
        )
        first = library.core().strata_number_host_experts(
            *(table.ctypes for table in tables), stack.gate.shape[0]
        )
        matrices = tuple((weight.format, weight.word_shape[1:]) for weight in stack)
        return cls(
            np.array(first, np.int32), stack.affines, stack.activation, matrices, kernels, route, is_exact
        )

    def compute(
        self, x: Float[Array, "T d"], missed: Ids, on_device: Callable[[Ids], Slots], ids: Ids
    ) -> Slots:
        """Return `on_device(ids)`, with the CPU's result wherever `missed` names an expert."""
        if self.route == "callback":
            y = on_device(ids)
            computed = jax.pure_callback(self._now, jax.typeof(y), x, self._numbers(missed))
            return jnp.where(missed[..., None] < 0, y, computed)
        ids, ticket = self._start(ids, x, missed)
        return self._finish(ticket, on_device(ids))[0]

    def compute_or_fetch(
        self,
        x: Float[Array, "T d"],
        missed: Ids,
        on_device: Callable[[Ids], Slots],
        ids: Ids,
        *,
        experts: int,
        room: int,
    ) -> tuple[Slots, GLU, Int[Array, " E"]]:
        """Do what `compute` does, but upload up to `room` of the layer's `experts` where that is cheaper.

        Also returns a stack of those, and the table of their places in it. Their slots are left to the caller.
        """
        ids, ticket, *stacks = self._start(ids, x, missed, room)
        y, *stacks, chosen = self._finish(ticket, on_device(ids), *stacks, experts=experts)
        table, fetched = jnp.split(chosen, [experts])
        gate, up, down = map(QuantizedArray, stacks, [format for format, _ in self.matrices])
        affines = Affines(*(affine.take(fetched) for affine in self.affines))
        return y, GLU(gate, up, down, affines, self.activation), table

    def _numbers(self, experts: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        return jnp.where(experts < 0, -1, self.first + experts)

    def _start(self, ids: Ids, x: Array, missed: Ids, room: int = 0) -> Sequence[Array]:
        """Start the CPU's work. It gives `ids` back to order the device's; were it `x`, XLA would copy that."""
        results = [jax.typeof(ids), jax.ShapeDtypeStruct((1,), jnp.int32)]
        if room:
            results += [jax.ShapeDtypeStruct((room, *shape), format.word) for format, shape in self.matrices]
        call = jax.ffi.ffi_call("strata_experts_start", results, input_output_aliases={0: 0})
        return call(ids, x, self._numbers(missed), driver=self.route == "driver")

    def _finish(self, ticket: Array, y: Slots, *stacks: Array, experts: int = 0) -> Sequence[Array]:
        """Wait for the CPU, which writes in place to the device's result, and to the stacks if there are any.

        With stacks, a last result has each expert's place in them, and then the expert in each place.
        """
        results = list(map(jax.typeof, (y, *stacks)))
        aliases = {i + 1: i for i in range(len(results))}
        if stacks:
            results.append(jax.core.ShapedArray((experts + len(stacks[0]),), jnp.int32))
        call = jax.ffi.ffi_call("strata_experts_finish", results, input_output_aliases=aliases)
        settings = {"driver": self.route == "driver", "by_cost": self.is_exact}
        return call(ticket, y, *stacks, how=self.kernels.how, **settings)

    def _now(self, x: Array, numbers: Array) -> np.ndarray:
        out = np.zeros((*numbers.shape, x.shape[1]), np.float32)
        inputs = [np.ascontiguousarray(array).ctypes for array in (self.kernels.how, x, numbers)]
        if not library.core().strata_host_experts(*inputs, *numbers.shape, out.ctypes):
            raise RuntimeError("the CPU could not compute the host experts")
        return out


class Experts(struct.PyTreeNode):
    """A layer's routed experts. As a model is read, all are in `resident`; placement may offload some to `host`."""

    # The slots, which like layers may share. Under `shard_map`, this device's part of them.
    resident: GLU | None = inline()
    slots: Int[Array | np.ndarray, " E"] | None = None  # each expert's slot or -1; None if e is in slot e
    host: HostExperts | None = None
    room: int = static(default=0)  # for how many missed experts a chunk has scratch on the device
    sharded: bool = static(default=False)

    def __call__(
        self,
        x: Float[Array, "T d"],
        ids: Int[Array, "T k"],
        weights: Float[Array, "T k"],
        rows: Rows,
        kernels: Kernels,
    ) -> Float[Array, "T d"]:
        """Return the weighted sum, added last and in slot order so that placement cannot change its rounding."""
        choice, host = ExpertChoice(ids, weights), self.host
        if self.resident and self.slots is None and not self.sharded:
            return kernels.mixture(x, choice, self.resident, rows)
        if host and host.mailbox is not None and not rows.prefill:
            table, door, first = map(jnp.asarray, (self.slots, host.mailbox, host.first))
            return kernels.mixture_by_mail(x, choice, table, self.resident, rows, door=door, first=first)
        each = self._each(x, ids, rows, kernels)
        if self.sharded:
            each = lax.psum(each, AXIS)  # exact: all terms but one are zero
        return kernels.weighted_sum(each, weights, rows)

    def _each(self, x: Float[Array, "T d"], ids: Ids, rows: Rows, kernels: Kernels) -> Slots:
        shard = lax.axis_index(AXIS) if self.sharded else 0
        table = None if self.slots is None else jnp.asarray(self.slots)

        def on_device(ids: Ids) -> Slots:
            if self.resident is None:
                return jnp.zeros((*ids.shape, x.shape[1]), jnp.float32)
            own, held = table, self.resident.gate.shape[0]
            if self.sharded:
                every = jnp.arange(held * lax.axis_size(AXIS)) if table is None else table
                own = jnp.where(every // held == shard, every % held, -1)
            return kernels.experts_in_slots(x, ids, own, self.resident, rows)

        if self.host is None or table is None:
            return on_device(ids)
        missed = jnp.where((look_up(table, ids) < 0) & (shard == 0), ids, -1)
        if len(x) < FETCH_ROWS or self.host.route == "callback" or not self.room:
            return self.host.compute(x, missed, on_device, ids)
        each, fetched, places = self.host.compute_or_fetch(
            x, missed, on_device, ids, experts=len(table), room=self.room
        )
        is_fetched = look_up(places, missed)[..., None] >= 0
        return jnp.where(is_fetched, kernels.experts_in_slots(x, missed, places, fetched, rows), each)
