"""Experts that stay in the mapped file. While a device runs its own, the CPU computes them or uploads them."""

from collections.abc import Callable, Sequence
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.formats import Format
from strata_jax.cpu import library
from strata_jax.ops.linear import GLU, Affines
from strata_jax.ops.native import NativeKernels, coefficients, layouts
from strata_jax.ops.quantized import QuantizedArray, address_table
from strata_jax.ops.rowwise import Floats
from strata_jax.ops.specs import ActivationSpec

# How data reaches the CPU: it is there already, through the CUDA driver, or through a Python callback.
Route = Literal["direct", "driver", "callback"]
Ids = Int[Array, "T k"]
Slots = Float[Array, "T k d"]


def _address(values: Floats | None) -> int:
    assert values is None or (isinstance(values, np.ndarray) and values.flags.c_contiguous)
    return 0 if values is None else values.ctypes.data


class HostExperts(struct.PyTreeNode):
    """Whoever makes one keeps the host arrays alive.

    The CPU knows each expert by a number. The first one's is an operand, so a program serves any stack.
    """

    first: Int[Array | np.ndarray, ""]
    affines: Affines  # of all the experts, for those that are fetched
    activation: ActivationSpec
    matrices: tuple[tuple[Format, tuple[int, ...]], ...] = struct.field(pytree_node=False)
    kernels: NativeKernels = struct.field(pytree_node=False)
    route: Route = struct.field(pytree_node=False)

    @classmethod
    def of(cls, stack: GLU, kernels: NativeKernels, route: Route) -> Self:
        library.prepare(kernels.instruction_set)
        flat = [weight.in_place() for weight in stack]
        affines = [_address(values) for affine in stack.affines for values in affine]
        tables = (
            layouts(flat),
            address_table(flat),
            np.array(affines, np.uintp),
            coefficients(stack.activation),
        )
        first = library.core().strata_number_host_experts(
            *(table.ctypes for table in tables), stack.gate.shape[0]
        )
        matrices = tuple((weight.format, weight.word_shape[1:]) for weight in stack)
        return cls(np.array(first, np.int32), stack.affines, stack.activation, matrices, kernels, route)

    def compute(
        self, x: Float[Array, "T d"], missed: Ids, on_device: Callable[[Ids], Slots], slots: Ids
    ) -> Slots:
        """`on_device(slots)`, with the CPU's result wherever `missed` names an expert."""
        if self.route == "callback":
            y = on_device(slots)
            computed = jax.pure_callback(self._now, jax.typeof(y), x, self._numbers(missed))
            return jnp.where(missed[..., None] < 0, y, computed)
        slots, ticket = self._start(slots, x, missed)
        return self._finish(ticket, on_device(slots))[0]

    def compute_and_fetch(
        self,
        x: Float[Array, "T d"],
        missed: Int[Array, "first_rows k"],
        wanted: Int[Array, " places"],
        on_device: Callable[[Ids], Slots],
        slots: Ids,
    ) -> tuple[Slots, GLU]:
        """Also a stack on the device, in GGUF byte order, of the experts in `wanted` up to its first -1."""
        slots, ticket, *stacks = self._start(slots, x, missed, wanted)
        y, *stacks = self._finish(ticket, on_device(slots), *stacks)
        formats = [format for format, _ in self.matrices]
        gate, up, down = map(QuantizedArray, stacks, formats)
        affines = Affines(*(affine.take(wanted) for affine in self.affines))
        return y, GLU(gate, up, down, affines, self.activation)

    def _numbers(self, experts: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        return jnp.where(experts < 0, -1, self.first + experts)

    def _start(self, slots: Ids, x: Array, missed: Array, wanted: Array | None = None) -> Sequence[Array]:
        """Gives `slots` back, to order the device's work. Were it `x`, XLA would copy it for its other readers."""
        operands = [slots, x, self._numbers(missed)]
        results = [jax.typeof(slots), jax.ShapeDtypeStruct((1,), jnp.int32)]
        if wanted is not None:
            operands.append(self._numbers(wanted))
            results += [jax.ShapeDtypeStruct((len(wanted), *shape), f.word) for f, shape in self.matrices]
        call = jax.ffi.ffi_call("strata_experts_start", results, input_output_aliases={0: 0})
        return call(*operands, driver=self.route == "driver")

    def _finish(self, ticket: Array, *written: Array) -> Sequence[Array]:
        """Writes in place to the device's result, and to the stacks if there are any."""
        results = list(map(jax.typeof, written))
        aliases = {i + 1: i for i in range(len(written))}
        call = jax.ffi.ffi_call("strata_experts_finish", results, input_output_aliases=aliases)
        return call(ticket, *written, driver=self.route == "driver", how=self.kernels.how)

    def _now(self, x: Array, numbers: Array) -> np.ndarray:
        out = np.zeros((*numbers.shape, x.shape[1]), np.float32)
        inputs = [np.ascontiguousarray(array).ctypes for array in (self.kernels.how, x, numbers)]
        if not library.core().strata_host_experts(*inputs, *numbers.shape, out.ctypes):
            raise RuntimeError("the CPU could not compute the host experts")
        return out
