"""Experts of any storage type and activation on rows of every kind, with the bits that they must give."""

import numpy as np

from pallas_kernels import WIDE_WINDOW
from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels.checks import Case, normal, random_weights
from strata_jax.kernels.reference import expert
from strata_jax.kernels.reference.linear import GLU, Affine, Affines
from strata_jax.kernels.rows import WINDOW, Rows, Run
from strata_jax.kernels.specs import GELU, SILU
from tests.support.rare_specs import CLAMPED

ACTIVATIONS = {"SiLU": SILU, "GELU": GELU, "clamped": CLAMPED}
EXPERTS, USED = 3, 2
# A width, its live rows, and whether it is a chunk. In the last two, an expert's rows fill more than one group.
PROGRAMS = {"window": (WINDOW, 8, False), "wide": (WIDE_WINDOW, 21, False), "chunk": (40, 37, True)}
# The hidden values of a tiny row are denormal, or too small to round. A huge row's are near F32's end, or past it.
SIZES = [1, 0, 1e-19, 1e-29, 1e-40, 1e18, 1e30, 40]


def rows_of_every_kind(rng, count, width):
    x = normal(rng, count, width) * np.resize(np.float32(SIZES), count)[:, None]
    x[len(SIZES) :: 5, :64] = np.tile(np.float32([127, 0.5, 1.5, -2.5]), 16)[
        : min(width, 64)
    ]  # ties in rounding
    x[len(SIZES) + 1 :: 11, 3] = np.inf
    x[len(SIZES) + 2 :: 11, 5] = np.nan
    return x


def random_stack(rng, names, activation, width, hidden):
    """`names` is one storage type, or those of gate, up and down. Only the clamped activation has affines."""
    gate, up, down = (FORMATS[name] for name in (3 * names.split())[:3])
    shapes = {"gate": (gate, hidden, width), "up": (up, hidden, width), "down": (down, width, hidden)}
    matrices = [random_weights(rng, format, EXPERTS, *shape) for format, *shape in shapes.values()]
    affines = [
        Affine(2 + normal(rng, EXPERTS), normal(rng, EXPERTS, height)) for _, height, _ in shapes.values()
    ]
    return GLU(*matrices, Affines(*affines) if activation is CLAMPED else Affines(), activation)


def sizes_for(names):
    """No row is a whole number of stretches, and a float type's first is two that end within a vector."""
    block = max(FORMATS[name].block_size for name in names.split())
    return {1: (1064, 44), 32: (608, 160), 64: (704, 192), 256: (1280, 256)}[block]


def _experts(kernels, x, ids, rows, stack):
    return kernels.experts(x, ids, stack, rows)


def case_of(names, activation, program, *, fetched=False, sizes=None):
    rng, (size, count, prefill) = np.random.default_rng(0), PROGRAMS.get(program, program)
    width, hidden = sizes or sizes_for(names)
    stack = random_stack(rng, names, ACTIVATIONS[activation], width, hidden)
    x, ids = rows_of_every_kind(rng, size, width), np.full((size, USED), -1, np.int32)
    ids[:count] = rng.permuted(np.tile(np.arange(EXPERTS), (count, 1)), axis=1)[:, :USED]
    ids[count - 1, 0] = -1
    args, want = (x, ids, Rows.of([Run(0, count, 0)], size, prefill=prefill)), expert.experts(x, ids, stack)
    if fetched:
        return Case(_experts, args, count, want, fetched=(stack,))
    return Case(_experts, (*args, stack), count, want)


def assert_bits(case, kernels):
    """Equal in every bit, the sign of a zero too, but for which NaN a NaN is."""
    got, want = (
        np.where(np.isnan(y), -1, y.view(np.int32)) for y in (case.run(kernels), case.want[: case.live])
    )
    assert (got == want).all(), (
        f"{(got != want).mean():.2%} differ, in rows {set(np.nonzero(got != want)[0].tolist())}"
    )
