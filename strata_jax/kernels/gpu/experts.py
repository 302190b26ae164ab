"""Experts on a card, in the arithmetic of `reference/expert.py`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels import expert_matmul, matvec, mixture
from pallas_kernels.launch import Tuning
from pallas_kernels.mailbox import Mailbox
from pallas_kernels.products import Activations
from pallas_kernels.rounding import round_rows
from pallas_kernels.work import GROUP, LiveRows, Slots, SortedSlots
from strata_jax.kernels.gpu.operands import epilogue_of, groups_of, inputs_for, live_rows, stack_of
from strata_jax.kernels.reference.linear import GLU, group_by_expert, look_up
from strata_jax.kernels.rows import Rows

Table = Int[Array, " E"] | None  # each expert's place in the stack, or -1; None if e is in place e

_TENSOR_SLOTS = 4  # of an expert, on average. With fewer, the tensor cores would multiply mostly padding


class Computed(NamedTuple):
    """The results of a layer's slots. Those whose place is negative are not written."""

    each: Float[Array, "slots d"] | None  # None if there is no stack
    places: Int[Array, " slots"]
    misses: Int[Array, " 1"] | None = None  # that were posted


def run_network(
    x: Activations, glu: GLU, work: LiveRows | Slots, tuning: Tuning
) -> Float[Array, "outputs d"]:
    """Run one network or a stack of them, in two launches."""
    (gate, up, down), (*inward, outward) = map(stack_of, glu), map(epilogue_of, glu.affines, glu)
    group = None if down.format.is_float else down.format.group
    hidden = matvec.glu(
        x, gate, up, inward, work, activation=glu.activation.numbers, group=group, tuning=tuning
    )
    return matvec.matvec(hidden, [down], work.onward, outward, tuning=tuning)[0]


def _on_tensor_cores(
    x: Activations, glu: GLU, slots: Slots, rows: Rows, tuning: Tuning
) -> Float[Array, "slots d"]:
    (gate, up, down), (*inward, outward) = map(stack_of, glu), map(epilogue_of, glu.affines, glu)
    gated, lifted = (
        expert_matmul.matmul(x.rounded_for(stack), stack, epilogue, slots, tuning=tuning)
        for stack, epilogue in zip((gate, up), inward, strict=True)
    )
    live, activation = LiveRows(slots.used * rows.count[None], slots.outputs), glu.activation.numbers
    (hidden,) = round_rows(
        gated, live, lifted, groups=groups_of([glu.down]), activation=activation, tuning=tuning
    )
    return expert_matmul.matmul(hidden, down, outward, slots.onward, tuning=tuning)


def of_chunk(
    x: Float[Array, "T d"], ids: Int[Array, "T k"], table: Table, stack: GLU, rows: Rows, tuning: Tuning
) -> Computed:
    places, experts = look_up(table, ids), stack.gate.shape[0] if table is None else len(table)
    are_blocks = not any(weight.format.is_float for weight in stack)
    tensor_cores = tuning.tensor_cores and are_blocks and ids.size >= _TENSOR_SLOTS * experts
    groups = group_by_expert(jnp.where(places < 0, -1, ids), experts, None if tensor_cores else GROUP)
    most, size = groups.members.shape
    order = jnp.zeros(most * size, jnp.int32).at[groups.place.ravel()].set(jnp.arange(ids.size), mode="drop")
    count = jnp.stack([(groups.expert >= 0).sum(), most])
    sorted_slots = SortedSlots(
        count, look_up(table, groups.expert), size * jnp.arange(most), groups.sizes, order
    )
    slots = Slots(sorted_slots, ids.size, ids.shape[1], size, programs=most)
    inputs = inputs_for(x, [stack.gate, stack.up], live_rows(rows), tuning)
    if tensor_cores:
        return Computed(_on_tensor_cores(inputs, stack, slots, rows, tuning), places.ravel())
    return Computed(run_network(inputs, stack, slots, tuning), places.ravel())


def of_window(
    x: Float[Array, "T d"],
    ids: Int[Array, "T k"],
    table: Table,
    stack: GLU | None,
    rows: Rows,
    tuning: Tuning,
    mailbox: Mailbox | None = None,
) -> Computed:
    """Compute the experts that the stack has. The others are posted first, if there is a mailbox."""
    inward = [stack.gate, stack.up] if stack else []
    slots, rounded, places, misses = mixture.dispatch(
        x, ids, table, live_rows(rows), mailbox, groups=groups_of(inward), tuning=tuning
    )
    inputs = Activations(x if any(weight.format.is_float for weight in inward) else None, rounded)
    return Computed(run_network(inputs, stack, slots, tuning) if stack else None, places, misses)
