"""A layer of random experts, of which some are resident and the rest are the host's."""

import jax
import numpy as np

from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels.experts import FETCH_ROWS, Experts, HostExperts
from strata_jax.kernels.native import library
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.rows import WINDOW, Rows, Run
from tests.support.native_sets import SETS

NATIVE = SETS[-1]
EXPERTS, HELD, USED, WIDTH = 8, 3, 3, 64
CHUNK = 2 * FETCH_ROWS


def random_stack(seed, hidden=WIDTH, width=WIDTH):
    rng, format = np.random.default_rng(seed), FORMATS["F16"]
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    floats = [rng.standard_normal((EXPERTS, *shape), np.float32) / 8 for shape in shapes]
    return GLU(*(QuantizedArray(f.astype(np.float16).view(format.word), format) for f in floats))


@jax.jit
def apply(experts, x, ids, rows):
    return experts(x, ids, np.ones(ids.shape, np.float32), rows, NATIVE)


class Layer:
    """Its first `HELD` experts are resident. Unless `is_exact`, a chunk uploads all its misses that have room."""

    def __init__(self, seed=0, route="driver", *, is_exact=False, room=EXPERTS - HELD):
        self.stack, self.rng = random_stack(seed), np.random.default_rng(seed)
        table = np.where(np.arange(EXPERTS) < HELD, np.arange(EXPERTS), -1).astype(np.int32)
        resident = GLU(*(weight[:HELD] for weight in self.stack))
        self.experts = Experts(
            resident, table, HostExperts.of(self.stack, NATIVE, route, is_exact=is_exact), room
        )

    def check(self, width, count, among=range(EXPERTS)):
        """Holds new rows to the bits of resident experts. Returns the misses, and what the CPU did."""
        x, ids = self.rng.standard_normal((width, WIDTH), np.float32), np.full((width, USED), -1, np.int32)
        ids[:count] = self.rng.choice(among, (count, USED))
        rows = Rows.of([Run(0, count, 0)], width, prefill=width > WINDOW)
        before = library.host_work()
        got, want = (np.asarray(apply(e, x, ids, rows))[:count] for e in (self.experts, Experts(self.stack)))
        np.testing.assert_array_equal(got, want)
        return int((ids >= HELD).sum()), *np.subtract(library.host_work(), before)
