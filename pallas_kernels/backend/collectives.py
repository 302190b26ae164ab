"""The primitives in which threads work together: reductions, running sums and dots.

The order of a sum follows from the shapes and the number of warps alone, so it is the same on every card.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.backend import Unsupported
from pallas_kernels.backend.elementwise import EXPRESSIONS, operate, transposed
from pallas_kernels.backend.indices import LANES, Index, Layout, join, log2, mask, owned, put, split
from pallas_kernels.backend.statements import Lines, Term, held_as
from pallas_kernels.backend.values import INT32, Kernel, Value, best_layout

Fold = Callable[[Lines, Sequence[Index]], Term]  # of the elements that one thread holds

# The shape of the tensor cores' instruction, in bits. In a warp, four neighbouring lanes are a quad.
_TILE_ROWS, _TILE_COLUMNS, _TILE_DEPTH = 4, 3, 4
_IN_QUAD, _QUAD = LANES[:2], LANES[2:]


def _reduce(name: str, x: Value, axes: Sequence[int], in_thread: Fold | None = None) -> Value:
    """Reduce some axes: within a thread, then within a warp, then between warps."""
    if name not in EXPRESSIONS.get(x.dtype.name, ()):
        raise Unsupported(f"it takes no {x.dtype.name}")
    kernel, kind = x.kernel, held_as(x.dtype)
    block, layout = kernel.block(), kernel.layout_of(x)
    places = split(tuple(range(len(layout))), x.shape)
    gone = sorted(place for axis in axes for place in places[axis])
    kept = [place for place in range(len(layout)) if place not in gone]
    lanes = [bit for place in gone if (bit := layout[place]) in LANES]
    warps = [place for place in gone if layout[place] not in (None, *LANES)]

    # Two lanes can share out their elements as they add them, if they hold several: each takes over one half. A result
    # that is spread so must be exchanged before it is broadcast, which only pays after enough lanes.
    free = [place for place in reversed(kept) if layout[place] is None]
    halved = dict(zip(lanes, free, strict=False)) if warps or len(lanes) > 2 else {}
    spread = put(layout, list(halved.values()), list(halved))

    def fold(block: Lines, terms: Sequence[Term]) -> Term:
        return functools.reduce(functools.partial(operate, name, x.dtype, block), terms)

    @functools.cache
    def over_lanes(count: int, own: Layout) -> Term:
        """The total of a thread's elements and of the first `count` lanes."""
        if not count:
            return in_thread(block, owned(own)) if in_thread else fold(block, list(map(x.at, owned(own))))
        lane = lanes[count - 1]
        if lane in halved:
            low, high = (over_lanes(count - 1, put(own, [halved[lane]], [bit])) for bit in (0, 1))
            mine, given = (block.select(kind, lane, *pair) for pair in [(low, high), (high, low)])
        else:
            mine = given = over_lanes(count - 1, own)
        return fold(block, [mine, block.let(kind, f"EXCHANGE({given}, {mask(lane)})")])

    def in_warp(index: Index) -> Term:
        return over_lanes(len(lanes), put(layout, kept + warps, index))

    each_warp = Value(kernel, (), x.dtype, in_warp, tuple(spread[place] for place in kept + warps))
    partial, after = kernel.exchanged(each_warp), kernel.block()

    def element(index: Index) -> Term:
        return fold(after, list(map(partial.at, owned(index + (None,) * len(warps)))))

    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return Value(kernel, shape, x.dtype, element, tuple(spread[place] for place in kept))


def _reduction(name: str, kernel: Kernel, out: Any, x: Value, axes: Sequence[int], **_: Any) -> Value:
    return _reduce(name, x, axes)


def _plain_dot(a: Value, b: Value, axis: int) -> Value:
    """Contract `a`'s last axis with `b`'s `axis` by fused products. The threads follow `b`'s order in memory."""
    kernel, outer = a.kernel, len(a.shape) - 1
    shape = a.shape[:-1] + b.shape

    def factors(index: Index) -> list[str]:
        axes = split(index, shape)
        terms = a.at(join([*axes[:outer], axes[outer + axis]])), b.at(join(axes[outer:]))
        return [f"from_half({term})" if a.dtype == np.float16 else str(term) for term in terms]

    def in_thread(block: Lines, indices: Sequence[Index]) -> Term:
        total = block.let("float", str(products.at(indices[0])))
        for left, right in map(factors, indices[1:]):
            total = block.let("float", f"fmaf({left}, {right}, {total})")
        return total

    def product(index: Index) -> Term:
        return Term("({} * {})".format(*factors(index)))

    products = Value(kernel, shape, np.dtype(np.float32), product, best_layout([b], shape))
    return _reduce("add", products, [outer + axis], in_thread)


class _TensorDot:
    """(M, K) by (K, N) with `mma`, in F16 or TF32. The operands are computed in the threads that feed them to it.

    Which bits of K and N the instruction sees is ours to choose. It gets the highest, so that a thread holds
    neighbours. The warps share N (`_across`) and, if that is too short for all of them, K (`_along`). From the lowest
    bit, the three axes are then:

        M: the quad; the upper or lower half of a tile; the tile
        K: within a word (F16 alone); the first or second word; the step; the lane in its quad; the warps along
        N: a thread's own columns; the quad, or in a result its odd column and lane in the quad; the warps across
    """

    def __init__(self, a: Value, b: Value) -> None:
        self._kernel, self._a, self._b, self._is_half = a.kernel, a, b, a.dtype == np.float16
        self._m, k, n = map(log2, (*a.shape, b.shape[1]))
        warps = self._kernel.threads[len(LANES) :]
        self._across = warps[: n - _TILE_COLUMNS]
        self._along = warps[len(self._across) :][: k - _TILE_DEPTH]
        self._own_columns = n - _TILE_COLUMNS - len(self._across)
        # Of a thread's bits of K, the lowest are within a word and within one instruction. The rest count steps.
        self._steps = k - len(_IN_QUAD) - len(self._along) - 1 - self._is_half

    @staticmethod
    def fits(a: Value, b: Value) -> bool:
        least = (1 << _TILE_ROWS, 1 << _TILE_DEPTH, 1 << _TILE_COLUMNS)
        return len(a.shape) == len(b.shape) == 2 and all(np.greater_equal((*a.shape, b.shape[1]), least))

    def _word(self, block: Lines, x: Value, index: Callable[[Index], Index]) -> Term:
        """Pack one register of an operand. `index` gets the bit of K within the word, if there is one."""
        if self._is_half:
            return block.let("unsigned", f"pair({x.at(index((0,)))}, {x.at(index((1,)))})")
        return block.let("unsigned", f"__float_as_uint({x.at(index(()))})")

    def _fragments(self) -> Value:
        """The words of `a`, by register, lane, step and tile of rows.

        All the warps across N need the same ones. In F16, which is prefill, each makes a part and they share them.
        The left operands in TF32 are attention's, which are small or outlast the loop.
        """
        block, steps = self._kernel.block(), self._steps

        def word(index: Index) -> Term:
            (lower, second), lane, rest = index[:2], index[2:7], index[7:]
            step, tile = rest[:steps], rest[steps:]
            row = (*lane[2:], lower, *tile)
            return self._word(
                block, self._a, lambda low: (*low, second, *step, *lane[:2], *self._along, *row)
            )

        own = steps + self._m - _TILE_ROWS - len(self._across)
        if not self._is_half or self._along or own < 0:
            return Value(self._kernel, (), INT32, word)
        layout = (None, None, *LANES) + (None,) * own + self._across
        return self._kernel.exchanged(Value(self._kernel, (), INT32, word, layout))

    def value(self, start: Value | None = None) -> Value:
        """The product, plus `start`."""
        kernel, low, fragments = self._kernel, self._own_columns, self._fragments()
        block, shape = kernel.block(), (self._a.shape[0], self._b.shape[1])
        columns = _QUAD + self._across

        def right(column: Index, k: Index) -> Term:
            return self._word(block, self._b, lambda low: column + columns + low + k + _IN_QUAD + self._along)

        def result(tile: Index, column: Index, register: Index) -> Index:
            odd, lower = register
            return (*column, odd, *_IN_QUAD, *self._across, *_QUAD, lower, *tile)

        @functools.cache
        def sums(tile: Index, column: Index) -> str:
            registers = owned((None, None))
            steps = [
                [fragments.at(register + LANES + step + tile) for register in registers]
                + [right(column, (second, *step)) for second in (0, 1)]
                for step in owned((None,) * self._steps)
            ]
            places = (result(tile, column, register) for register in registers)
            first = [start.broadcast_at(index, shape) for index in places] if start else []
            name = block.declare("float", f"[4] = {{{', '.join(map(str, first))}}}")
            mma = "mma_f16" if self._is_half else "mma_tf32"
            block.lines += [f"{mma}({name}, {', '.join(map(str, words))});" for words in steps]
            return name

        def element(index: Index) -> Term:
            _, row, column = split(index, (2 ** len(self._along), *shape))
            return Term(f"{sums(row[_TILE_ROWS:], column[:low])}[{2 * row[_TILE_ROWS - 1] + column[low]}]")

        layout = (None,) * (low + 1) + _IN_QUAD + self._across + _QUAD + (None,) * (self._m - 3) + self._along
        parts = Value(kernel, (2 ** len(self._along), *shape), np.dtype(np.float32), element, layout)
        total = _reduce("add", parts, [0])
        if not (start or self._along):
            total.plus = self.value
        return total


def _dot_general(
    kernel: Kernel, out: Any, a: Value, b: Value, dimension_numbers: Any, precision: Any, **_: Any
) -> Value:
    """Translate a dot for the tensor cores, unless there are none, it is too small, or it asks for a precision."""
    contracted, batch = dimension_numbers
    if any(batch) or len(contracted[0]) != 1:
        raise Unsupported("it takes one contracted axis and no batch")
    if a.dtype != b.dtype or a.dtype not in (np.float16, np.float32) or out.dtype != np.float32:
        raise Unsupported(f"it makes no {out.dtype.name} from {a.dtype.name} and {b.dtype.name}")
    (of_a,), (of_b,) = contracted
    a = transposed(a, [axis for axis in range(len(a.shape)) if axis != of_a] + [of_a])
    depth_first = transposed(b, [of_b] + [axis for axis in range(len(b.shape)) if axis != of_b])
    if kernel.tensor_cores and precision is None and _TensorDot.fits(a, depth_first):
        return _TensorDot(a, depth_first).value()
    return _plain_dot(a, b, of_b)


def _dot_quads(kernel: Kernel, out: Any, a: Value, b: Value, start: Value) -> Value:
    """(M, K) by (N, K) words of int8, with `mma`. The warps share M, and a thread holds neighbours of it.

    From the lowest bit, the three axes are:

        M: the upper or lower half of a tile; the tile; the quad; the warp
        K: with eight words, the first or second; the lane in its quad
        N: the quad, or in a result its odd column and lane in the quad; the tile
    """
    (m, k), n, warps = map(log2, a.shape), log2(b.shape[0]), kernel.threads[len(LANES) :]
    own_rows, block = m - len(_QUAD) - len(warps), kernel.block()
    if not kernel.tensor_cores or own_rows < 1 or n < _TILE_COLUMNS or a.shape[1] not in (4, 8):
        raise Unsupported("it takes tensor cores, 16 rows for each warp, 8 columns, and 4 or 8 words")
    depths = [second + _IN_QUAD for second in owned((None,) * (k - len(_IN_QUAD)))]

    def result(rows: Index, columns: Index, register: Index) -> Index:
        odd, lower = register
        return (odd, *_IN_QUAD, *columns, lower, *rows, *_QUAD, *warps)

    @functools.cache
    def sums(rows: Index, columns: Index) -> str:
        left = [a.at((*depth, lower, *rows, *_QUAD, *warps)) for depth in depths for lower in (0, 1)]
        right = [b.at(depth + _QUAD + columns) for depth in depths]
        first = [start.at(result(rows, columns, register)) for register in owned((None, None))]
        name = block.declare("unsigned", "[4]")
        block.lines.append(f"mma_s8({name}, {', '.join(map(str, left + right + first))});")
        return name

    def element(index: Index) -> Term:
        row, column = split(index, out.shape)
        return Term(f"{sums(row[1:own_rows], column[_TILE_COLUMNS:])}[{2 * row[0] + column[0]}]")

    layout = (None, *_IN_QUAD) + (None,) * (n - _TILE_COLUMNS + own_rows) + _QUAD + warps
    return kernel.exchanged(Value(kernel, out.shape, INT32, element, layout))


def cumsum(x: Array, axis: int, reverse: bool) -> Array:
    """Sum by doubling: for each bit of the index, the elements of an upper half gain the total of the lower one."""
    if x.ndim != 1 or reverse:
        raise Unsupported("it only runs forward along a vector")
    totals, is_upper = x, lax.broadcasted_iota(jnp.int32, (1, 2, 1), 1) == 1
    while totals.size > 1:
        pairs = totals.reshape(-1, 2, 1)
        lower, totals = jnp.where(is_upper, 0, pairs).sum(1, keepdims=True), pairs.sum(1)
        x = x.reshape(len(pairs), 2, -1) + jnp.where(is_upper, lower, 0)
    return x.reshape(-1)


def argmax(x: Array, axes: Sequence[int], **_: Any) -> Array:
    """Return the index of the first greatest element, or of the first NaN."""
    (axis,) = axes
    is_best = (x == x.max(axis, keepdims=True)) | (x != x)
    return jnp.where(is_best, lax.broadcasted_iota(jnp.int32, x.shape, axis), x.shape[axis]).min(axis)


RULES: dict[str, Callable[..., Any]] = {
    "reduce_sum": functools.partial(_reduction, "add"),
    "reduce_max": functools.partial(_reduction, "max"),
    "reduce_min": functools.partial(_reduction, "min"),
    "dot_general": _dot_general,
    "dot_quads": _dot_quads,
}
COMPOSITES: dict[str, Callable[..., Array]] = {"argmax": argmax, "cumsum": cumsum}
