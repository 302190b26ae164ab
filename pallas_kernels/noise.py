"""The noise of `jax.random.gumbel`, for single elements. Words are int32, which is all that the back end has."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_MANTISSA = 23  # bits
_ONE = int(np.float32(1).view(np.int32))


def _top_bits(word: Array, count: int) -> Array:
    return (word >> (32 - count)) & ((1 << count) - 1)


class Key(NamedTuple):
    high: Array
    low: Array

    def fold_in(self, number: Array) -> "Key":
        """Threefry-2x32 with 20 rounds, of the words 0 and `number`."""
        schedule = self.high, self.low, self.high ^ self.low ^ _PARITY
        a, b = self.high, self.low + number
        for turn in range(1, 6):
            for bits in _ROTATIONS[(turn - 1) % 2]:
                a = a + b
                b = a ^ ((b << bits) | _top_bits(b, bits))
            a, b = a + schedule[turn % 3], b + schedule[(turn + 1) % 3] + turn
        return Key(a, b)

    def gumbel(self, index: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
        high, low = self.fold_in(index)
        uniform = lax.bitcast_convert_type(_top_bits(high ^ low, _MANTISSA) | _ONE, jnp.float32) - 1
        return -jnp.log(-jnp.log(jnp.maximum(uniform, np.finfo(np.float32).tiny)))
