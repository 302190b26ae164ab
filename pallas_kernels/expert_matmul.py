"""A chunk's experts on the tensor cores: int8 by int8, with exact sums, and so with the bits of `matvec.py`.

The weights are the instruction's left side, so few slots need little padding. It wants a run spread over four threads,
each of which would decode the run's header. So a thread decodes whole runs, into shared memory.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels import arithmetic, intrinsics
from pallas_kernels.launch import Tuning, launch
from pallas_kernels.matvec import Epilogue
from pallas_kernels.quant.decoders import QUADS, RUN, Index
from pallas_kernels.rounding import Rounded
from pallas_kernels.stack import Stack, Tile, kernel_name
from pallas_kernels.work import Share, Slots, of_any_length, rows_of

_OUTPUTS = 2048  # of a program, where it can choose: sixteen for each thread
_FEWEST_ROWS = 64  # of a matrix: sixteen for each warp
_DECODED = 512  # runs of rows at one time: a run of four rows for each thread


def _scratch(stack: Stack) -> jax.ShapeDtypeStruct:
    """A line for each quad of a run, and then for each scale and offset.

    The padding puts the lines that neighbouring threads read eight banks apart.
    """
    return jax.ShapeDtypeStruct((QUADS + 4, _DECODED + (8 if stack.format.group < RUN else 4)), jnp.int32)


def _decode(tile: Tile, first: Array, decoded: Any) -> None:
    """Fill the scratch with the tile's runs from `first` on."""
    shape = _DECODED // tile.row.size, tile.row.size
    run = jnp.minimum(first + lax.broadcasted_iota(jnp.int32, (shape[0], 1), 0), tile.stack.width // RUN - 1)
    groups = tile.groups(run)
    floats = jax.tree.leaves([(group.scale, group.offset) for _, group in groups])
    for at, lines in [
        (0, [group.codes(j) for quads, group in groups for j in quads]),
        (QUADS, [lax.bitcast_convert_type(each, jnp.int32) for each in floats]),
    ]:
        decoded[pl.ds(at, len(lines)), pl.ds(0, _DECODED)] = jnp.stack(lines).reshape(len(lines), _DECODED)


def _add_unit(
    tile: Tile, decoded: Any, x: Rounded, member: Array, unit: Array, partial: Float[Array, "rows M"]
) -> Float[Array, "rows M"]:
    rows, first = len(partial), tile.runs(unit)[0]
    pl.when(first & (_DECODED // rows - 1) == 0)(lambda: _decode(tile, first, decoded))

    def words(line: Index, run: Array) -> Array:
        return decoded[line, rows_of(run & (_DECODED // rows - 1), rows)[:, None]]

    floats = (lax.bitcast_convert_type(words(line, first), jnp.float32) for line in itertools.count(QUADS))
    for parts, step in zip(tile.groups_of_unit(unit), x.steps(member[None], first), strict=True):
        sums = jnp.full(partial.shape, arithmetic.ROUNDER_BITS, jnp.int32)
        for run, quads, _ in parts:
            j = quads.start + lax.broadcasted_iota(jnp.int32, (1, len(quads)), 1)
            sums = intrinsics.dot_quads(words(j, run), x.quad(member[:, None], run, j), sums)
        scale, has_offset = next(floats), parts[0][2].offset is not None
        if has_offset:
            partial = intrinsics.fma(next(floats), step.total, partial)
        partial = intrinsics.fma(intrinsics.as_float(sums), scale * step.scale, partial)
    return partial


@functools.partial(jax.jit, static_argnames="tuning")
def matmul(
    x: Rounded, stack: Stack, epilogue: Epilogue, slots: Slots, *, tuning: Tuning
) -> Float[Array, "slots N"]:
    """Multiply each slot's row by its matrix, which is of a block type."""
    rows, units = max(_OUTPUTS // slots.size, _FEWEST_ROWS), stack.units
    stretch, blocks = pl.cdiv(units, arithmetic.stretches(stack.width)), pl.cdiv(stack.height, rows)

    def kernel(x: Rounded, stack: Stack, epilogue: Epilogue, slots: Slots, out: Any, decoded: Any) -> None:
        row = rows_of(pl.program_id(1), rows)[:, None]

        def run(share: Share) -> None:
            index = jnp.minimum(lax.iota(jnp.int32, share.size), share.live - 1)  # the rest repeat the last
            add = functools.partial(
                _add_unit, stack.tile(share.matrix, row.T), decoded, x, share.input(index)
            )
            zeros = jnp.zeros((rows, share.size), jnp.float32)

            def add_stretch(i: Array, total: Array) -> Array:
                return total + lax.fori_loop(i * stretch, jnp.minimum((i + 1) * stretch, units), add, zeros)

            total = lax.fori_loop(0, pl.cdiv(units, stretch), add_stretch, zeros)
            out[share.output(index)[None], row] = epilogue.apply(total, share.matrix, row)

        slots.each(pl.program_id(0), run)

    out = launch(
        kernel,
        *(x, stack, epilogue, of_any_length(slots)),
        name=kernel_name("expert_matmul", [stack]),
        grid=(slots.programs, blocks),
        out_shape=jax.ShapeDtypeStruct((slots.outputs, blocks * rows), jnp.float32),
        tuning=tuning,
        any_length=True,
        scratch=[_scratch(stack)],
    )
    return out[:, : stack.height]
