"""Products of many rows with dense matrices, on the tensor cores: F16 operands, summed in F32."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.launch import Tuning, launch
from pallas_kernels.quant.decoders import RUN
from pallas_kernels.rounding import LEAST_SCALE
from pallas_kernels.stack import Stack, kernel_name
from pallas_kernels.work import Groups, of_any_length

_COLUMNS = 128  # of one step: a run for each of the four threads that feed a row to the tensor cores
_FEWEST_ROWS = 32  # of a matrix, for one program: eight for each warp
# A matrix with few rows would leave most of a card idle, so its steps are shared out and the parts added afterwards.
_PROGRAMS, _FEWEST_STEPS = 256, 4
_USUAL_GROUPS = 8  # a chunk with fewer is split as if it had these, so that it needs no kernel of its own


class Halves(NamedTuple):
    """Rows in F16, each divided by its largest value so that none overflows, and padded to whole steps."""

    values: Any  # (T, K)
    scales: Any  # (T,)

    @classmethod
    def of(cls, x: Float[Array, "T K"]) -> Self:
        scales = jnp.maximum(jnp.abs(x).max(axis=1), LEAST_SCALE)
        values = (x / scales[:, None]).astype(jnp.float16)
        return cls(jnp.pad(values, [(0, 0), (0, -x.shape[1] % _COLUMNS)]), scales)


@functools.partial(jax.jit, static_argnames="tuning")
def matmul(x: Halves, stack: Stack, groups: Groups, *, tuning: Tuning) -> Float[Array, "members N"]:
    """Multiply each group of rows by its matrix. Rows past a group's size, and unused groups, are unspecified."""
    size, unit = groups.members.shape[1], min(stack.unit, RUN)
    units, in_row = _COLUMNS // unit, stack.width // unit
    rows = min(tuning.matmul_rows, max(_FEWEST_ROWS, pl.next_power_of_2(stack.height)))
    blocks, steps = pl.cdiv(stack.height, rows), pl.cdiv(in_row, units)
    parts = max(1, min(_PROGRAMS // (max(groups.busy, _USUAL_GROUPS) * blocks), steps // _FEWEST_STEPS))

    def kernel(x: Halves, stack: Stack, groups: Groups, out: Any) -> None:
        group, first, part = pl.program_id(0), pl.program_id(1) * rows, pl.program_id(2)
        member = groups.members[group, :]
        row = first + lax.broadcasted_iota(jnp.int32, (1, rows), 1)
        tile = stack.tile(groups.ids[group], row)

        def step(i: Array, total: Array) -> Array:
            unit = jnp.minimum(i * units + lax.broadcasted_iota(jnp.int32, (units, 1), 0), in_row - 1)
            weights = jnp.stack(tile.floats(unit), axis=1).astype(jnp.float16).reshape(_COLUMNS, rows)
            inputs = x.values[
                member[:, None], i * _COLUMNS + lax.broadcasted_iota(jnp.int32, (1, _COLUMNS), 1)
            ]
            return total + jnp.dot(inputs, weights, preferred_element_type=jnp.float32)

        @pl.when(groups.sizes[group] > 0)
        def _() -> None:
            begin, end = (lax.div(each * steps, parts) for each in (part, part + 1))
            total = lax.fori_loop(begin, end, step, jnp.zeros((size, rows), jnp.float32))
            out[pl.ds(group * size, size), part, pl.ds(first, rows)] = total * x.scales[member][:, None]

    out = launch(
        kernel,
        *(x, stack, of_any_length(groups)),
        name=kernel_name("matmul", [stack]),
        grid=(groups.programs, blocks, parts),
        out_shape=jax.ShapeDtypeStruct((groups.outputs, parts, blocks * rows), jnp.float32),
        tuning=tuning,
        any_length=True,
    )
    return functools.reduce(jnp.add, jnp.unstack(out[..., : stack.height], axis=1))
