"""A layer's experts, wherever they are: on the device, on several devices, or on the host."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from strata_jax.ops.host_experts import HostExperts
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.linear import SwiGLU
from strata_jax.ops.rows import Rows

AXIS = "expert"
FETCH_ROWS = 256  # from this prefill chunk on, missed experts are copied to the device and computed there


class Experts(struct.PyTreeNode):
    resident: SwiGLU | None  # the slots; under `shard_map`, this device's share of them
    slots: Int[Array | np.ndarray, " E"] | None = None  # each expert's slot or -1; None if e is in slot e
    host: HostExperts | None = None
    absent: int = struct.field(pytree_node=False, default=0)  # how many experts have no slot
    sharded: bool = struct.field(pytree_node=False, default=False)

    def __call__(
        self,
        x: Float[Array, "T d"],
        ids: Int[Array, "T k"],
        weights: Float[Array, "T k"],
        rows: Rows,
        kernels: Kernels,
    ) -> Float[Array, "T d"]:
        """The weighted sum, added last and in slot order so that placement cannot change its rounding."""
        each = self._each(x, ids, rows, kernels)
        each = lax.psum(each, AXIS) if self.sharded else each  # exact: all terms but one are zero
        return kernels.weighted_sum(each, weights, rows)

    def _each(self, x: Array, ids: Array, rows: Rows, kernels: Kernels) -> Float[Array, "T k d"]:
        shard = lax.axis_index(AXIS) if self.sharded else 0
        table = None if self.slots is None else jnp.asarray(self.slots)
        slot = ids if table is None else jnp.where(ids < 0, -1, table[ids])

        def on_device(x: Array) -> Array:
            if self.resident is None:
                return jnp.zeros((*ids.shape, x.shape[1]), jnp.float32)
            held = self.resident.gate.shape[0]
            own = jnp.where(slot // held == shard, slot % held, -1) if self.sharded else slot
            return kernels.experts(x, own, self.resident, rows)

        if self.host is None or table is None:
            return on_device(x)
        missed = jnp.where((slot < 0) & (shard == 0), ids, -1)
        if len(x) < FETCH_ROWS or self.host.route == "callback":
            return self.host.compute(x, missed, on_device)
        scratch = jnp.where(missed < 0, -1, (table < 0).cumsum()[missed] - 1)
        wanted = jnp.full(self.absent, -1).at[scratch].set(missed, mode="drop", wrap_negative_indices=False)
        each, fetched = self.host.fetch(x, wanted, on_device)
        return jnp.where(missed[..., None] < 0, each, kernels.experts(x, scratch, fetched, rows))
