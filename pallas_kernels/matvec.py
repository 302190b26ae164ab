"""Products of a few rows with quantized matrices, which are decoded in registers and never stored as floats."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.launch import Tuning, launch
from pallas_kernels.products import Activations, accumulate, choose_tiling
from pallas_kernels.quant.decoders import RUN, Index
from pallas_kernels.rounding import Rounded
from pallas_kernels.stack import Stack, kernel_name
from pallas_kernels.work import LiveRows, Share, Slots, Work, of_any_length, rows_of

_REGISTERS = 128  # of a thread; with more, a multiprocessor would hold fewer than 512 threads


class Epilogue(NamedTuple):
    """What follows the product with each matrix of a stack."""

    scale: Any  # (E,), or None
    bias: Any  # (E, N), or None

    def apply(
        self, y: Float[Array, " tile"], matrix: Index, row: Int[Array, " tile"]
    ) -> Float[Array, " tile"]:
        matrix = jnp.maximum(matrix, 0)  # an empty slot's result is not used
        if self.scale is not None:
            y *= self.scale[matrix]
        return y if self.bias is None else y + self.bias[matrix, jnp.minimum(row, self.bias.shape[1] - 1)]


def _each_result(share: Share, use: Callable[..., None], totals: list[list[Array]]) -> None:
    """Calls `use` with each live output row, and the sum of the lanes of each of its products."""

    def first_then_shift(i: Index, totals: list[list[Array]]) -> list[list[Array]]:
        use(share.output + i, *(total.sum(axis=0) for total in totals[0]))
        return totals[1:] + totals[-1:]

    if isinstance(share.live, int):
        first_then_shift(0, totals)
    else:  # one copy of the code adds the lanes, in one order, for every row
        lax.fori_loop(0, jnp.minimum(share.live, share.size), first_then_shift, totals)


@functools.partial(jax.jit, static_argnames=("silu_of", "tuning"))
def matvec(
    x: Activations, stacks: Sequence[Stack], work: Work, *, silu_of: float | None = None, tuning: Tuning
) -> list[Float[Array, "outputs N"]]:
    """Multiply by several stacks in one launch. With `silu_of`, the first product y becomes `silu(silu_of * y)`."""
    choose = functools.partial(choose_tiling, tuning=tuning, copies=work.busy)
    warps = choose(max(stacks, key=lambda stack: stack.format.row_bytes(stack.width) * stack.height)).warps
    tilings = [choose(stack, warps=warps) for stack in stacks]
    blocks = [pl.cdiv(stack.height, tiling.rows) for stack, tiling in zip(stacks, tilings, strict=True)]
    edges = [0, *itertools.accumulate(blocks)]

    def kernel(x: Activations, stacks: Sequence[Stack], work: Work, outs: Sequence[Any]) -> None:
        program, block = pl.program_id(0), pl.program_id(1)

        def run(part: int, share: Share) -> None:
            row = rows_of(block - edges[part], tilings[part].rows)

            def store(output: Index, result: Array) -> None:
                outs[part][output, row] = jax.nn.silu(silu_of * result) if silu_of and part == 0 else result

            _each_result(share, store, accumulate([stacks[part]], row, x, share, tilings[part]))

        # Any order gives the same results. In this one, ptxas fits a launch of four in its registers on Pascal.
        for part, (begin, end) in reversed(list(enumerate(itertools.pairwise(edges)))):
            own = functools.partial(work.each, program, functools.partial(run, part))
            pl.when((block >= begin) & (block < end))(own)

    shapes = [
        jax.ShapeDtypeStruct((work.outputs, count * tiling.rows), jnp.float32)
        for count, tiling in zip(blocks, tilings, strict=True)
    ]
    name, grid = kernel_name("matvec", stacks), (work.programs, edges[-1])
    outs = launch(
        kernel,
        *(x, stacks, of_any_length(work)),
        name=name,
        grid=grid,
        out_shape=shapes,
        tuning=tuning,
        warps=warps,
        registers=_REGISTERS,
        any_length=True,
    )
    return [out[:, : stack.height] for out, stack in zip(outs, stacks, strict=True)]


@functools.partial(jax.jit, static_argnames=("activation", "rounded", "tuning"))
def glu(
    x: Activations,
    gate: Stack,
    up: Stack,
    affines: Sequence[Epilogue],
    work: Work,
    *,
    activation: Callable[[Array, Array], Array],
    rounded: bool,
    tuning: Tuning,
) -> Activations:
    """Compute `activation(gate(x), up(x))`, as floats or as int8. Each program makes one run of 32 outputs."""
    tiling, runs = choose_tiling(gate, tuning, copies=work.busy, rows=RUN), pl.cdiv(gate.height, RUN)

    def kernel(
        x: Activations, gate: Stack, up: Stack, affines: Sequence[Epilogue], work: Work, out: Any
    ) -> None:
        run = pl.program_id(1)
        row = rows_of(run, RUN)

        def store(matrix: Index, output: Index, *products: Array) -> None:
            hidden = activation(
                *(affine.apply(y, matrix, row) for affine, y in zip(affines, products, strict=True))
            )
            if rounded:
                out.store(output, rows_of(run, 1), hidden[None])
            else:
                out[output, row] = hidden

        def both(share: Share) -> None:
            # One pass loads the rows once. For a single row, that saves less than its registers cost.
            passes = [[gate, up]] if gate.unit == up.unit and share.size > 1 else [[gate], [up]]
            totals = [accumulate(stacks, row, x, share, tiling) for stacks in passes]
            by_input = [list(itertools.chain(*each)) for each in zip(*totals, strict=True)]
            _each_result(share, functools.partial(store, share.matrix), by_input)

        work.each(pl.program_id(0), both)

    shape = work.outputs, runs * RUN
    out = launch(
        kernel,
        *(x, gate, up, affines, of_any_length(work)),
        name=kernel_name("glu", [gate, up]),
        grid=(work.programs, runs),
        out_shape=Rounded.shape(*shape) if rounded else jax.ShapeDtypeStruct(shape, jnp.float32),
        tuning=tuning,
        warps=tiling.warps,
        registers=_REGISTERS if isinstance(work, Slots) else None,  # eight rows of two matrices need more
        any_length=True,
    )
    return Activations(None, out) if rounded else Activations(out)


@functools.partial(jax.jit, static_argnames="tuning")
def gated_mean(
    x: Activations, gates: Stack, streams: Float[Array, "T C d"], work: LiveRows, *, tuning: Tuning
) -> Float[Array, "T d"]:
    """The mean over C of `sigmoid(gates(x)) * streams`. A program's tile has the same few channels of each stream."""
    rows, count, width = streams.shape
    tiling, channels = choose_tiling(gates, tuning, rows=RUN), RUN // count

    def kernel(x: Activations, gates: Stack, streams: Any, work: LiveRows, out: Any) -> None:
        block, index = pl.program_id(1), lax.iota(jnp.int32, RUN)
        row = lax.div(index, channels) * width + block * channels + lax.rem(index, channels)

        def store(output: Index, logits: Array) -> None:
            gated = jax.nn.sigmoid(logits) * streams[output, row]
            out[output, rows_of(block, channels)] = gated.reshape(count, channels).sum(axis=0) / count

        work.each(
            pl.program_id(0),
            lambda share: _each_result(share, store, accumulate([gates], row, x, share, tiling)),
        )

    return launch(
        kernel,
        *(x, gates, streams.reshape(rows, -1), work),
        name=kernel_name("gated_mean", [gates]),
        grid=(work.programs, width // channels),
        out_shape=jax.ShapeDtypeStruct((rows, width), jnp.float32),
        tuning=tuning,
        warps=tiling.warps,
    )
