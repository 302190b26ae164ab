"""A layer's experts, wherever they are: on the device, on several devices, or on the host."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from strata_jax.ops.host_experts import HostExperts, Ids, Slots
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.linear import GLU
from strata_jax.ops.rows import Rows

AXIS = "expert"
# From this many rows on, missed experts are copied to the device: each then serves enough rows to be
# worth its trip over the bus.
FETCH_ROWS = 256


class Experts(struct.PyTreeNode):
    resident: GLU | None  # the slots; under `shard_map`, this device's share of them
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
        if self.sharded:
            each = lax.psum(each, AXIS)  # exact: all terms but one are zero
        return kernels.weighted_sum(each, weights, rows)

    def _each(self, x: Float[Array, "T d"], ids: Ids, rows: Rows, kernels: Kernels) -> Slots:
        shard = lax.axis_index(AXIS) if self.sharded else 0
        slots = ids if self.slots is None else jnp.where(ids < 0, -1, jnp.asarray(self.slots)[ids])

        def on_device(slots: Ids) -> Slots:
            if self.resident is None:
                return jnp.zeros((*ids.shape, x.shape[1]), jnp.float32)
            held = self.resident.gate.shape[0]
            own = jnp.where(slots // held == shard, slots % held, -1) if self.sharded else slots
            return kernels.experts(x, own, self.resident, rows)

        if self.host is None or self.slots is None:
            return on_device(slots)
        missed = jnp.where((slots < 0) & (shard == 0), ids, -1)
        if len(x) < FETCH_ROWS or self.host.route == "callback":
            return self.host.compute(x, missed, on_device, slots)

        # The program holds both ways, and one of them has nothing to do. The planned rows decide, so that
        # a chunk that resumes after a cached prefix rounds as the whole one would have.
        is_long = rows.planned >= FETCH_ROWS
        computed = jnp.where(is_long, -1, missed[: FETCH_ROWS - 1])
        wanted, places = _distinct(jnp.where(is_long, missed, -1), len(self.slots), self.absent)
        each, fetched = self.host.compute_and_fetch(x, computed, wanted, on_device, slots)
        return jnp.where(places[..., None] < 0, each, kernels.experts(x, places, fetched, rows))


def _distinct(ids: Ids, experts: int, most: int) -> tuple[Int[Array, " most"], Ids]:
    """The experts that `ids` names, padded with -1, and each id's place among them."""
    named = jnp.zeros(experts, bool).at[ids].set(True, mode="drop", wrap_negative_indices=False)
    (distinct,) = jnp.nonzero(named, size=most, fill_value=-1)
    return distinct, jnp.where(ids < 0, -1, named.cumsum()[ids] - 1)
