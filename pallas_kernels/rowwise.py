"""The small steps of a window, each in one launch and on the live rows alone."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.attention import Cached
from pallas_kernels.intrinsics import fma
from pallas_kernels.launch import Tuning, launch
from pallas_kernels.quant.decoders import RUN
from pallas_kernels.rounding import Rounded, to_int8
from pallas_kernels.stack import static
from pallas_kernels.work import LiveRows, rows_of


class Pairing(NamedTuple):
    """Channel c becomes `cos * x[c] + sign[c] * sin * x[partner[c]]` at the angle of `pair[c]`, if it has a sign."""

    partner: Any
    pair: Any
    sign: Any

    @classmethod
    def of(cls, pairs: int, width: int, *, adjacent: bool) -> "Pairing":
        partner, pair, sign = np.zeros((3, width), np.int32)
        each = np.arange(pairs)
        u, v = (2 * each, 2 * each + 1) if adjacent else (each, each + pairs)
        partner[u], partner[v] = v, u
        pair[u], pair[v] = each, each
        sign[u], sign[v] = -1, 1
        return cls(partner, pair, sign)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadNorm:
    weight: Any  # (D,)
    epsilon: float = static()

    def factor(self, x: Float[Array, "*heads D"]) -> Float[Array, "*heads 1"]:
        return lax.rsqrt((x * x).sum(axis=-1, keepdims=True) / x.shape[-1] + self.epsilon)


@functools.partial(jax.jit, static_argnames=("epsilon", "tuning"))
def sum_products(
    a: Float[Array, "T C d"],
    b: Float[Array, "T C d"] | None,
    weight: Float[Array, "streams d"] | None,
    rows: LiveRows,
    *,
    epsilon: float = 0.0,
    tuning: Tuning,
) -> Float[Array, "T C ..."]:
    """Return the inner products of `a` and `b`, or else the RMS norm of `a`. XLA's sums would depend on T."""
    width = a.shape[2]
    size = pl.next_power_of_2(width)

    def kernel(a: Any, b: Any, weight: Any, rows: LiveRows, out: Any) -> None:
        stream, wanted = pl.program_id(1), lax.iota(jnp.int32, size)
        # Whole quads are held inside, so that a thread still loads four at once.
        is_in_quads = width % 4 == 0
        column = (
            jnp.minimum(wanted >> 2, width // 4 - 1) * 4 + (wanted & 3)
            if is_in_quads
            else jnp.minimum(wanted, width - 1)
        )

        @rows.each_row()
        def _(row: Array) -> None:
            own = a[row, stream, column]
            total = jnp.where(wanted < width, own * (own if b is None else b[row, stream, column]), 0).sum()
            if weight is None:
                out[row, stream] = total
            else:
                scale = lax.rsqrt(total / width + epsilon)
                out[row, stream, wanted] = own * scale * weight[lax.rem(stream, len(weight)), column]

    return launch(
        kernel,
        *(a, b, weight, rows),
        name="inner_rows" if weight is None else "norm_rows",
        grid=(rows.programs, a.shape[1]),
        out_shape=jax.ShapeDtypeStruct(a.shape[:2] if weight is None else a.shape, jnp.float32),
        tuning=tuning,
        warps=min(max(size // 512, 1), 8),
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RopeInput:
    x: Any  # (T, heads, D)
    norm: HeadNorm | None
    cos: Any  # (T, pairs)
    sin: Any
    scale: float = static()


@functools.partial(jax.jit, static_argnames="tuning")
def norm_and_rotate(
    parts: list[RopeInput], pairing: Pairing, rows: LiveRows, *, tuning: Tuning
) -> list[Float[Array, "T heads D"]]:
    edges = [0, *itertools.accumulate(part.x.shape[1] for part in parts)]

    def kernel(parts: list[RopeInput], pairing: Pairing, rows: LiveRows, outs: list[Any]) -> None:
        program, each_row = pl.program_id(1), rows.each_row()
        partner, pair, sign = (ref[:] for ref in pairing)

        def turn(part: RopeInput, out: Any, head: Array) -> None:
            norm = part.norm
            weights = norm and (norm.weight[:], norm.weight[partner])

            @each_row
            def _(row: Array) -> None:
                own, other = part.x[row, head, :], part.x[row, head, partner]
                if norm and weights:
                    factor = norm.factor(own)
                    own, other = own * factor * weights[0], other * factor * weights[1]
                sin = sign.astype(jnp.float32) * part.sin[row, pair]
                turned = fma(own, part.cos[row, pair], other * sin)
                out[row, head, :] = jnp.where(sign == 0, own, turned) * part.scale

        for part, out, (begin, end) in zip(parts, outs, itertools.pairwise(edges), strict=True):
            pl.when((program >= begin) & (program < end))(functools.partial(turn, part, out, program - begin))

    shapes = [jax.ShapeDtypeStruct(part.x.shape, jnp.float32) for part in parts]
    grid = rows.programs, edges[-1]
    return launch(
        kernel, parts, pairing, rows, name="norm_and_rotate", grid=grid, out_shape=shapes, tuning=tuning
    )


@functools.partial(jax.jit, static_argnames="tuning")
def store(
    caches: list[Cached],
    xs: list[Float[Array, "T G _width"]],
    pages: Int[Array, "B pages"],
    sequence: Int[Array, " T"],
    position: Int[Array, " T"],
    rows: LiveRows,
    *,
    tuning: Tuning,
) -> list[Cached]:
    """Quantize keys and values into their int8 caches, in place. A row past the page table's end is dropped."""
    size = caches[0].items.shape[2]

    def kernel(
        aliased: Any, xs: Any, pages: Any, sequence: Any, position: Any, rows: LiveRows, outs: list[Cached]
    ) -> None:
        head = pl.program_id(1)

        @rows.each_row()
        def _(row: Array) -> None:
            index, offset = lax.div(position[row], size), lax.rem(position[row], size)

            @pl.when(index < pages.shape[1])
            def _() -> None:
                page = pages[sequence[row], index]
                for x, out in zip(xs, outs, strict=True):
                    groups, each = out.scales.shape[3], x.shape[2] // out.scales.shape[3]
                    group = jnp.minimum(lax.iota(jnp.int32, pl.next_power_of_2(groups)), groups - 1)
                    channel = group[:, None] * each + lax.broadcasted_iota(jnp.int32, (1, each), 1)
                    codes, out.scales[page, head, offset, group] = to_int8(x[row, head, channel])
                    out.items[page, head, offset, channel] = codes.astype(jnp.int8)

    return launch(
        kernel,
        *(caches, xs, pages, sequence, position, rows),
        name="store_rows",
        grid=(rows.programs, xs[0].shape[1]),
        out_shape=jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), caches),
        tuning=tuning,
        warps=1,
        aliases={i: i for i in range(2 * len(caches))},
    )


@functools.partial(jax.jit, static_argnames=("silu", "group", "tuning"))
def gate_and_round(
    x: Float[Array, "T heads D"],
    gate: Float[Array, "T heads D"],
    norm: HeadNorm | None,
    rows: LiveRows,
    *,
    silu: bool,
    group: int,
    tuning: Tuning,
) -> Rounded:
    """Norm each head if there is a norm, multiply it by the sigmoid or SiLU of its gate, and round it to int8."""
    count, heads, width = x.shape
    together = pl.cdiv(max(RUN, group), width)  # heads of one program, which rounds whole runs and groups

    def kernel(x: Any, gate: Any, norm: HeadNorm | None, rows: LiveRows, out: Rounded) -> None:
        program = pl.program_id(1)
        head = pl.ds(program * together, together)

        @rows.each_row()
        def _(row: Array) -> None:
            own, logit = x[row, head, :], gate[row, head, :]
            if norm:
                own = own * norm.factor(own) * norm.weight[:][None]
            own *= jax.nn.silu(logit) if silu else jax.nn.sigmoid(logit)
            out.store(row, rows_of(program, together * width // RUN), own.reshape(-1, RUN))

    return launch(
        kernel,
        *(x, gate, norm, rows),
        name="gate_and_round",
        grid=(rows.programs, heads // together),
        out_shape=Rounded.shape(count, heads * width, group),
        tuning=tuning,
        warps=1,
    )
