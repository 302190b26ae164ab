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

from pallas_kernels import arithmetic
from pallas_kernels.arithmetic import Activation
from pallas_kernels.intrinsics import EXACT
from pallas_kernels.launch import Tuning, launch
from pallas_kernels.products import Activations, Tiling, accumulate, choose_tiling, expert_products
from pallas_kernels.quant.decoders import RUN, Index
from pallas_kernels.rounding import Rounded
from pallas_kernels.stack import Stack, kernel_name
from pallas_kernels.work import LiveRows, Share, Slots, Work, of_any_length, rows_of

_REGISTERS = 128  # of a thread; with more, a multiprocessor would hold fewer than 512 threads
_MORE_REGISTERS = 168  # for 384 threads: as experts, the types below would spill a few words with fewer
_CROWDED = ("Q2_0", "Q3_K", "Q6_K")


class Epilogue(NamedTuple):
    """What follows the product with each matrix of a stack."""

    scale: Any = None  # (E,)
    bias: Any = None  # (E, N)

    def apply(
        self, y: Float[Array, "tile *M"], matrix: Index, row: Int[Array, "tile ..."]
    ) -> Float[Array, "tile *M"]:
        if self.scale is not None:
            y *= self.scale[matrix]
        return y if self.bias is None else y + self.bias[matrix, jnp.minimum(row, self.bias.shape[1] - 1)]


def _registers(stacks: Sequence[Stack], work: Work) -> int:
    is_crowded = isinstance(work, Slots) and any(stack.format.name in _CROWDED for stack in stacks)
    return _MORE_REGISTERS if is_crowded else _REGISTERS


def _products(
    stacks: Sequence[Stack],
    row: Int[Array, " tile"],
    x: Activations,
    work: Work,
    share: Share,
    tiling: Tiling,
) -> list[list[Array]]:
    """For each input of the share, the lanes of its product with each stack."""
    if isinstance(work, Slots):
        return expert_products(stacks, row, x, share)
    # One pass loads the rows once.
    passes = [stacks] if len({stack.unit for stack in stacks}) == 1 else [[stack] for stack in stacks]
    totals = [accumulate(some, row, x, share, tiling) for some in passes]
    return [list(itertools.chain(*each)) for each in zip(*totals, strict=True)]


def _each_result(share: Share, use: Callable[..., None], totals: list[list[Array]]) -> None:
    """Calls `use` with each live output row, and the sum of the lanes of each of its products."""

    def first_then_shift(i: Index, totals: list[list[Array]]) -> list[list[Array]]:
        use(share.output(i), *(total.sum(axis=0) for total in totals[0]))
        return totals[1:] + totals[-1:]

    # One copy of the code adds the lanes, in one order, for every row.
    lax.fori_loop(0, jnp.minimum(share.live, share.size), first_then_shift, totals)


@functools.partial(jax.jit, static_argnames=("silu_of", "tuning"))
def matvec(
    x: Activations,
    stacks: Sequence[Stack],
    work: Work,
    epilogue: Epilogue | None = None,
    *,
    silu_of: float | None = None,
    tuning: Tuning,
) -> list[Float[Array, "outputs N"]]:
    """Multiply by several stacks in one launch. With `silu_of`, the first product y becomes `silu(silu_of * y)`."""
    choose = functools.partial(choose_tiling, work=work, tuning=tuning)
    warps = choose(max(stacks, key=lambda stack: stack.format.row_bytes(stack.width) * stack.height)).warps
    tilings = [choose(stack, warps=warps) for stack in stacks]
    blocks = [pl.cdiv(stack.height, tiling.rows) for stack, tiling in zip(stacks, tilings, strict=True)]
    edges = [0, *itertools.accumulate(blocks)]

    def kernel(
        x: Activations, stacks: Sequence[Stack], work: Work, epilogue: Epilogue, outs: Sequence[Any]
    ) -> None:
        program, block = pl.program_id(0), pl.program_id(1)

        def run(part: int, share: Share) -> None:
            row = rows_of(block - edges[part], tilings[part].rows)

            def store(output: Index, result: Array) -> None:
                result = epilogue.apply(result, share.matrix, row)
                outs[part][output, row] = jax.nn.silu(silu_of * result) if silu_of and part == 0 else result

            _each_result(share, store, _products([stacks[part]], row, x, work, share, tilings[part]))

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
        *(x, stacks, of_any_length(work), epilogue or Epilogue()),
        name=name,
        grid=grid,
        out_shape=shapes,
        tuning=tuning,
        warps=warps,
        registers=_registers(stacks, work),
        any_length=True,
    )
    return [out[:, : stack.height] for out, stack in zip(outs, stacks, strict=True)]


@functools.partial(jax.jit, static_argnames=("activation", "group", "tuning"))
def glu(
    x: Activations,
    gate: Stack,
    up: Stack,
    affines: Sequence[Epilogue],
    work: Work,
    *,
    activation: Activation,
    group: int | None,
    tuning: Tuning,
) -> Activations:
    """Compute `activation(gate(x), up(x))`: as floats, or as int8 in groups of this size, which a program has whole."""
    rows = max(RUN, group or 0)
    tiling, blocks = choose_tiling(gate, work, tuning, rows=rows), pl.cdiv(gate.height, rows)

    def kernel(
        x: Activations, gate: Stack, up: Stack, affines: Sequence[Epilogue], work: Work, out: Any
    ) -> None:
        block = pl.program_id(1)
        row = rows_of(block, rows)

        def store(matrix: Index, output: Index, *products: Array) -> None:
            both = (affine.apply(y, matrix, row) for affine, y in zip(affines, products, strict=True))
            hidden = arithmetic.activate(EXACT, activation, *both)
            if group:
                out.store(output, rows_of(block, rows // RUN), hidden.reshape(-1, RUN))
            else:
                out[output, row] = hidden

        def run(share: Share) -> None:
            products = _products([gate, up], row, x, work, share, tiling)
            _each_result(share, functools.partial(store, share.matrix), products)

        work.each(pl.program_id(0), run)

    shape = work.outputs, blocks * rows
    out = launch(
        kernel,
        *(x, gate, up, affines, of_any_length(work)),
        name=kernel_name("glu", [gate, up]),
        grid=(work.programs, blocks),
        out_shape=Rounded.shape(*shape, group) if group else jax.ShapeDtypeStruct(shape, jnp.float32),
        tuning=tuning,
        warps=tiling.warps,
        # In one pass, eight rows of two matrices need more.
        registers=_registers([gate, up], work) if isinstance(work, Slots) else None,
        any_length=True,
    )
    return Activations(None, [out]) if group else Activations(out)


@functools.partial(jax.jit, static_argnames="tuning")
def gated_mean(
    x: Activations, gates: Stack, streams: Float[Array, "T C d"], work: LiveRows, *, tuning: Tuning
) -> Float[Array, "T d"]:
    """The mean over C of `sigmoid(gates(x)) * streams`. A program's tile has the same few channels of each stream."""
    rows, count, width = streams.shape
    tiling, channels = choose_tiling(gates, work, tuning, rows=RUN), RUN // count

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
