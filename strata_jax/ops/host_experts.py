"""Experts that stay in the mapped file, and are computed by the CPU while a device runs its own."""

import ctypes
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int, UInt32

from pallas_kernels.formats import Format
from strata_jax.cpu import library
from strata_jax.ops.linear import SwiGLU
from strata_jax.ops.native import NativeKernels, layouts
from strata_jax.ops.quantized import QuantizedArray, address_table

# How data reaches the CPU: it is there already, through the CUDA driver, or through a Python callback.
Route = Literal["direct", "driver", "callback"]
Slots = Float[Array, "T k d"]


class HostExperts(struct.PyTreeNode):
    """Whoever makes one keeps the host arrays alive. Addresses are operands, so compiled code is reusable."""

    addresses: UInt32[Array | np.ndarray, " 6"]
    layouts: tuple[int, ...] = struct.field(pytree_node=False)
    matrices: tuple[tuple[Format, tuple[int, ...]], ...] = struct.field(pytree_node=False)
    kernels: NativeKernels = struct.field(pytree_node=False)
    route: Route = struct.field(pytree_node=False)

    @classmethod
    def of(cls, stack: SwiGLU, kernels: NativeKernels, route: Route) -> Self:
        library.prepare(kernels.instruction_set)
        flat = [weight.in_place() for weight in stack]
        matrices = tuple((weight.format, weight.word_shape[1:]) for weight in stack)
        return cls(address_table(flat), tuple(layouts(flat).tolist()), matrices, kernels, route)

    def _around(
        self, x: Array, ids: Array, on_device: Callable[[Array], Slots], results: list[Any], *, copy: bool
    ) -> tuple[Slots, list[Array]]:
        """`x` and the device's result pass through the two calls, which is what orders them."""
        driver, ticket = self.route == "driver", jax.ShapeDtypeStruct((1,), jnp.int32)
        start = jax.ffi.ffi_call("strata_experts_start", [ticket, jax.typeof(x)], input_output_aliases={0: 1})
        started, x = start(
            x,
            ids,
            self.addresses,
            how=self.kernels.how,
            layouts=np.array(self.layouts, np.int64),
            driver=driver,
            copy=copy,
        )
        y = on_device(x)
        finish = jax.ffi.ffi_call(
            "strata_experts_finish", [jax.typeof(y), *results], input_output_aliases={1: 0}
        )
        y, *brought = finish(started, y, driver=driver)
        return y, brought

    def compute(
        self, x: Float[Array, "T d"], ids: Int[Array, "T k"], on_device: Callable[[Array], Slots]
    ) -> Slots:
        """`on_device(x)`, with the slots whose id is not negative filled in by the CPU meanwhile."""
        result = jax.ShapeDtypeStruct((*ids.shape, x.shape[1]), jnp.float32)
        if self.route == "callback":
            y, missed = on_device(x), jax.pure_callback(self._now, result, self.addresses, x, ids)
        else:
            y, (missed,) = self._around(x, ids, on_device, [result], copy=False)
        return jnp.where(ids[..., None] < 0, y, missed)

    def fetch(
        self, x: Float[Array, "T d"], wanted: Int[Array, " slots"], on_device: Callable[[Array], Slots]
    ) -> tuple[Slots, SwiGLU]:
        """`on_device(x)`, and a stack on the device with each wanted expert in its slot."""
        stacks = [jax.ShapeDtypeStruct((len(wanted), *shape), format.word) for format, shape in self.matrices]
        y, words = self._around(x, wanted, on_device, stacks, copy=True)
        return y, SwiGLU(
            *(QuantizedArray(data, format) for data, (format, _) in zip(words, self.matrices, strict=True))
        )

    def _now(self, addresses: Array, x: Array, ids: Array) -> np.ndarray:
        out = np.zeros((*ids.shape, x.shape[1]), np.float32)
        arrays = [
            np.ascontiguousarray(a)
            for a in (self.kernels.how, np.array(self.layouts, np.int64), addresses, x, ids)
        ]
        with library.taking_a_core():
            library.core().strata_host_experts(
                *(a.ctypes for a in arrays), *map(ctypes.c_int64, ids.shape), out.ctypes
            )
        return out
