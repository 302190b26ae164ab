"""Products with quantized matrices, which are decoded in registers and never stored as floats.

Shapes: T input rows, K columns, S slots, E stacked matrices of N rows and W words.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int, Integer

from pallas_kernels.decoders import LANE
from pallas_kernels.formats import Format, decode_lanes
from pallas_kernels.launch import Tuning, launch

_MATVEC_LANES = 32  # a warp reads one K-quant block
_MATMUL_LANES = 16  # the shortest sum that the tensor cores take


class Stack(NamedTuple):
    """Matrices of one shape and type, in GGUF byte order."""

    format: Format
    words: Integer[Array, "E N W"]


def _operands(stacks: Sequence[Stack]) -> list[tuple[Array, Any]]:
    return [(stack.words, stack.format.codebook) for stack in stacks]


def _decode(
    format: Format, refs: Any, matrix: Array, first_row: Array, rows: int, lane: Array
) -> list[Array]:
    """A tile of weights. Rows past the matrix repeat its last one; the caller cuts them off."""
    words, codebook = refs
    row = jnp.minimum(first_row + lax.broadcasted_iota(jnp.int32, (rows, 1), 0), words.shape[1] - 1)
    return decode_lanes(format, lambda i: words[matrix, row, i], lambda i: codebook[i], lane)


def _lanes(step: Array, size: int) -> Array:
    return step * size + lax.broadcasted_iota(jnp.int32, (1, size), 1)


def _steps(matrix: Array, lanes: int, size: int) -> Array:
    """None for an empty slot. Triton gives the wrong type to a `where` between two constants."""
    return (matrix >= 0).astype(jnp.int32) * pl.cdiv(lanes, size)


def _name(kind: str, stacks: Sequence[Stack]) -> str:
    return "_".join([kind, *(stack.format.name.lower() for stack in stacks)])


def matvec(
    x: Float[Array, "T K"], ids: Int[Array, " S"], stacks: Sequence[Stack], *, swiglu: bool, tuning: Tuning
) -> list[Float[Array, "S N"]]:
    """Matrix `ids[s]` of each stack times row `s // (S / T)`, in one launch; zero for a negative id.

    With `swiglu`, the two stacks are gate and up, and the one result is `silu(gate) * up`.
    """
    tile, lanes, per_row = tuning.matvec_rows, x.shape[1] // LANE, len(ids) // len(x)
    heights = [stack.words.shape[1] for stack in stacks[: 1 if swiglu else None]]
    edges = [0, *itertools.accumulate(pl.cdiv(height, tile) for height in heights)]

    def kernel(x_ref: Any, ids_ref: Any, stack_refs: Any, out_ref: Any) -> None:
        slot, block = pl.program_id(1), pl.program_id(0)
        matrix = ids_ref[slot]

        def products(parts: Sequence[int]) -> list[Array]:
            def step(i: Array, totals: list[Array]) -> list[Array]:
                inside = _lanes(i, _MATVEC_LANES) < lanes
                lane = jnp.minimum(_lanes(i, _MATVEC_LANES), lanes - 1)
                xs = [
                    jnp.where(inside, x_ref[lax.div(slot, per_row), LANE * lane + j], 0) for j in range(LANE)
                ]
                first = (block - edges[parts[0]]) * tile
                tiles = [_decode(stacks[p].format, stack_refs[p], matrix, first, tile, lane) for p in parts]
                return [sum(map(jnp.multiply, w, xs), total) for w, total in zip(tiles, totals, strict=True)]

            steps = _steps(matrix, lanes, _MATVEC_LANES)
            zeros = [jnp.zeros((tile, _MATVEC_LANES), jnp.float32) for _ in parts]
            return [total.sum(axis=1) for total in lax.fori_loop(0, steps, step, zeros)]

        def write(part: int) -> None:
            out_ref[...] = products([part])[0]

        if swiglu:
            gate, up = products([0, 1])
            out_ref[...] = gate / (1 + jnp.exp(-gate)) * up
        else:
            for part, (begin, end) in enumerate(itertools.pairwise(edges)):
                pl.when((block >= begin) & (block < end))(functools.partial(write, part))

    out = launch(
        kernel,
        x,
        ids,
        _operands(stacks),
        name=_name("swiglu_matvec" if swiglu else "matvec", stacks),
        tuning=tuning,
        grid=(edges[-1], len(ids)),  # only a grid's first axis may exceed 65,535
        out_shape=jax.ShapeDtypeStruct((len(ids), edges[-1] * tile), jnp.float32),
        out_specs=pl.BlockSpec((None, tile), lambda block, slot: (slot, block)),
    )
    return [out[:, edge * tile : edge * tile + height] for edge, height in zip(edges, heights, strict=False)]


def grouped_matmul(
    x: Float[Array, "T K"],
    members: Int[Array, "groups M"],
    ids: Int[Array, " groups"],
    stack: Stack,
    *,
    tuning: Tuning,
) -> Float[Array, "groups*M N"]:
    """Matrix `ids[g]` times the rows `members[g]` of x, on the tensor cores; zero for a negative id."""
    (groups, size), height = members.shape, stack.words.shape[1]
    tile, lanes = tuning.matmul_rows, x.shape[1] // LANE
    # A decoder gives every eighth weight at once, so x is dealt into planes to match.
    planes = jnp.pad(
        x.reshape(len(x), lanes, LANE).transpose(2, 0, 1), [(0, 0), (0, 0), (0, -lanes % _MATMUL_LANES)]
    )

    def kernel(planes_ref: Any, members_ref: Any, ids_ref: Any, stack_refs: Any, out_ref: Any) -> None:
        block, group = pl.program_id(0), pl.program_id(1)
        matrix, member = ids_ref[group], members_ref[group, :][:, None]

        def step(i: Array, total: Array) -> Array:
            lane = _lanes(i, _MATMUL_LANES)
            weights = _decode(
                stack.format, stack_refs[0], matrix, block * tile, tile, jnp.minimum(lane, lanes - 1)
            )
            for j, plane in enumerate(weights):
                total += lax.dot_general(planes_ref[j, member, lane], plane, (((1,), (1,)), ((), ())))
            return total

        steps = _steps(matrix, lanes, _MATMUL_LANES)
        out_ref[...] = lax.fori_loop(0, steps, step, jnp.zeros((size, tile), jnp.float32))

    blocks = pl.cdiv(height, tile)
    return launch(
        kernel,
        planes,
        members,
        ids,
        _operands([stack]),
        name=_name("matmul", [stack]),
        tuning=tuning,
        grid=(blocks, groups),
        out_shape=jax.ShapeDtypeStruct((groups * size, blocks * tile), jnp.float32),
        out_specs=pl.BlockSpec((size, tile), lambda block, group: (group, block)),
    )[:, :height]
