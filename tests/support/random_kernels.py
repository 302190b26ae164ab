"""Random small kernels, each a chain of steps on one int32 value. Floats are small integers, so results are exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import intrinsics
from pallas_kernels.launch import Tuning, interpreter, launch

PROGRAMS, ROWS, COLUMNS = 2, 24, 80  # of the operands
MOST_BITS = 10  # of a value's size
EDGES = [0, 1, -1, 2, 4, 8, 16, 31, 32, 33, 255, -8, 3, 2**31 - 1, -(2**31)]
DTYPES = [np.int32, np.int8, np.uint8, np.uint16, np.float16, np.float32]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.minimum, jnp.maximum, lax.div, lax.rem),
    *(jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor, jnp.left_shift, jnp.right_shift),
]
DOTS = [(16, 16, 8), (16, 64, 16), (32, 16, 32), (64, 32, 16), (4, 32, 8), (1, 16, 16)]
COMPARISONS = [jnp.equal, jnp.not_equal, jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal]


def flat_iota(shape):
    return lax.iota(jnp.int32, int(np.prod(shape))).reshape(shape)


class Steps:
    """Each public method takes a value and gives another. One seed gives one kernel, however often it is traced."""

    def __init__(self, seed, program, tables, board, depth=0):
        self.rng, self.tables, self.board = np.random.default_rng(seed), tables, board
        self.program, self.depth = program, depth

    def _one_of(self, items):
        return items[self.rng.integers(len(items))]

    def _shape(self, bits, rank=None):
        cuts = np.sort(self.rng.integers(0, bits + 1, (rank or self.rng.integers(1, 4)) - 1))
        return tuple(2 ** int(each) for each in np.diff([0, *cuts, bits]))

    def _fit(self, x, shape):
        """Every element of `x` still counts."""
        size = int(np.prod(shape))
        if x.size > size:
            return x.reshape(-1, size).sum(axis=0).reshape(shape)
        return jnp.broadcast_to(x.reshape(-1), (size // x.size, x.size)).reshape(shape) + flat_iota(shape)

    def _edge(self):
        """Zero is loaded, since XLA's compiler crashes on some divisions by a constant zero."""
        edge = self._one_of(EDGES)
        return jnp.int32(edge) if edge else self.tables[0][ROWS - 1, 0]

    def _other(self, x):
        kind = self.rng.integers(4)
        if kind == 0:
            return self._edge()
        if kind == 1:
            return lax.broadcasted_iota(jnp.int32, x.shape, int(self.rng.integers(x.ndim))) - 3
        return self._gather(x.shape) >> self._one_of([0, 26])

    def _gather(self, shape):
        """By index arithmetic of the kinds that decide whether loads can be wide."""
        index = flat_iota(shape) * self._one_of([1, 1, 1, 2, 3]) + self.program * self._one_of([1, 4, 16])
        index = (index + self._one_of([0, 0, 1, -4, 8])) >> self._one_of([0, 0, 1, 3])
        loaded = self._one_of(self.tables)[(index >> 6) & 15, (index & 63) + self._one_of([0, 0, 2, 16])]
        return loaded.astype(jnp.int32)

    def _chain(self, x, count):
        self.depth += 1
        names = [name for name in vars(Steps) if name[0] != "_"]
        for _ in range(count):
            x = getattr(
                self, self._one_of([n for n in names if self.depth < 3 or n not in ("branch", "loop")])
            )(x)
        self.depth -= 1
        return x

    def arithmetic(self, x):
        pair = jnp.broadcast_arrays(x, self._other(x))
        return x ^ self._one_of(BINARY)(*pair[:: self._one_of([1, 1, -1])])

    def indices(self, x):
        index = flat_iota(x.shape) * self._one_of([1, 4, -2]) + (x.sum() & -16) + self._one_of([0, -5, 17])
        for _ in range(3):
            index = self._one_of(BINARY)(index, self._edge())
            x += index
        return x

    def instructions(self, x):
        other = self._other(x)
        return intrinsics.dp4a(x, other, intrinsics.permute(x, other, x >> 7)) + lax.population_count(~x)

    def choose(self, x):
        test = self._one_of(COMPARISONS)(x >> 29, self._other(x))
        return jnp.where(~test ^ (x < 0), -x, x >> 8 & 255)

    def convert(self, x):
        first, second = self._one_of(DTYPES), self._one_of(DTYPES)
        return x + (x >> self._one_of([0, 14, 22])).astype(first).astype(second).astype(jnp.int32)

    def floats(self, x):
        a = jnp.where(x & 63 == 0, jnp.nan, (x >> 24).astype(jnp.float32))
        b = (self._other(x) & 15).astype(jnp.float32)
        y = self._one_of([jnp.add, jnp.subtract, jnp.multiply, jnp.minimum, jnp.maximum])(a, b)
        y = intrinsics.fma(jnp.abs(jnp.floor(y / 4)), b, y)
        reduce = self._one_of([jnp.max, jnp.min, jnp.sum, jnp.argmax])
        y = reduce(y, axis=int(self.rng.integers(x.ndim)), keepdims=True)
        return x + jnp.where(y != y, 77, y.astype(jnp.int32))

    def reduce(self, x):
        axes = tuple(axis for axis in range(x.ndim) if self.rng.random() < 0.6)
        y = self._one_of([jnp.sum, jnp.max, jnp.min])(x, axis=axes, keepdims=True)
        return self._one_of([x - y, y])

    def running_sum(self, x):
        return x.reshape(-1).cumsum().reshape(x.shape)

    def resize(self, x):
        return self._fit(x, self._shape(self.rng.integers(3, MOST_BITS + 1)))

    def transpose(self, x):
        x = x.reshape(self._shape(x.size.bit_length() - 1))
        return x.transpose(self.rng.permutation(x.ndim).tolist())

    def stack(self, x):
        parts = jnp.unstack(self._fit(x, (4, 4, 8)), axis=self._one_of([0, 1]))
        return jnp.stack([part * (i + 1) for i, part in enumerate(parts)], axis=int(self.rng.integers(3)))

    def slices(self, x):
        rows, columns = self._one_of([1, 4, 8]), self._one_of([2, 16, 32])
        first = (x.sum() & 3) * self._one_of([1, 4])
        tile = self._one_of(self.tables)[pl.ds(first, rows), pl.ds(first, columns, self._one_of([1, 2]))]
        return x + self._fit(tile.astype(jnp.int32), x.shape)

    def dot(self, x):
        dtype, (m, k, n) = self._one_of([np.float16, np.float32]), self._one_of(DOTS)
        a, b = self._fit(x, (m, k)) >> 28, self._gather((k, n)) & 7
        precision, is_turned = self._one_of([None, None, "highest"]), int(self.rng.integers(2))
        axes = ((1,), (is_turned,)), ((), ())
        b = b.T if is_turned else b
        y = lax.dot_general(
            a.astype(dtype), b.astype(dtype), axes, precision, preferred_element_type=jnp.float32
        )
        if self.rng.random() < 0.5:
            y += (self._gather((1, n)) & 7).astype(jnp.float32)
        return x + self._fit(y.astype(jnp.int32), x.shape)

    def through_memory(self, x):
        """Other threads read what these wrote, and some elements are dropped past the end."""
        y, program = self._fit(x, (8, 32)), self.program
        row, column = (lax.broadcasted_iota(jnp.int32, y.shape, axis) for axis in (0, 1))
        self.board[program, row + self._one_of([0, 3]), column + self._one_of([0, 1, 4, 12])] = y
        return x + self._fit(self.board[program, column & 7, row * 4 + (column >> 3)], x.shape)

    def branch(self, x):
        seeds = self.rng.integers(2**32, size=3)
        return lax.switch(x.sum() & 3, [functools.partial(self._within, seed) for seed in seeds], x)

    def loop(self, x):
        seed, kind = self.rng.integers(2**32), self.rng.integers(3)

        def turn(i, pair):
            return pair[1], self._within(seed, pair[0] + i)  # they trade places

        count = x.sum() & 3 if kind == 0 else 3
        a, b = lax.fori_loop(0, count, turn, (x, ~x), unroll=True if kind == 1 else None)
        return a - 2 * b

    def _within(self, seed, x):
        inner = Steps(seed, self.program, self.tables, self.board, self.depth)
        return self._fit(inner._chain(x, 2), x.shape)


def results(seed, target, tensor_cores):
    """Of the kernel of this seed: its last value, and the memory that it wrote."""
    rng = np.random.default_rng(seed)
    words = rng.integers(-(2**31), 2**31, (ROWS, COLUMNS)).astype(np.int32)
    words[-1, 0] = 0
    tables = [words, words, words.astype(np.int8), words.astype(np.uint16), (words >> 22).astype(np.float16)]
    board = np.zeros((PROGRAMS, 9, 36), np.int32)

    def kernel(_, tables, outs):
        steps = Steps(seed, pl.program_id(0), tables, outs[0])
        x = steps._gather(steps._shape(steps.rng.integers(3, MOST_BITS + 1)))
        outs[1][pl.program_id(0), :] = steps._fit(steps._chain(x, 5), (256,))

    def run(board, tables):
        return launch(
            kernel,
            *(board, tables),
            name="random",
            grid=(PROGRAMS,),
            out_shape=(
                jax.ShapeDtypeStruct(board.shape, np.int32),
                jax.ShapeDtypeStruct((PROGRAMS, 256), np.int32),
            ),
            tuning=tuning,
            warps=warps,
            aliases={0: 0},
        )

    warps = 2 ** int(rng.integers(4))
    tuning = Tuning(target=target, tensor_cores=tensor_cores and bool(rng.integers(4)))
    return jax.device_get(jax.jit(run)(board, tables))


def check(seed, target, *, tensor_cores=True):
    """The target gives the very bits of Pallas's interpreter."""
    got = results(seed, target, tensor_cores)
    with jax.default_device(jax.devices("cpu")[0]):
        want = results(seed, interpreter, tensor_cores)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(a, b, f"seed {seed}")
