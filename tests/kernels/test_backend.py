"""The CUDA back end, with its C++ run on the CPU. `test_generated.py` puts the product's kernels through it."""

import gc
import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backend import Unsupported
from pallas_kernels.backend.translate import Call, generalized, translate
from tests.support import generated, random_kernels

pytestmark = [pytest.mark.newest, pytest.mark.usefixtures("unoptimized")]

X = np.arange(256, dtype=np.float32)


def call_of(kernel, out=X, **settings):
    call = Call(kernel, "tried", (1,), jax.ShapeDtypeStruct(out.shape, out.dtype), 4, {}, tensor_cores=True)
    return call._replace(**settings)


def source_of(call, *inputs):
    return translate(*generalized(call, inputs))


def run(call, *inputs):
    return generated.run(call, source_of(call, *inputs), list(inputs))[0]


@pytest.mark.parametrize("seed", range(32))
def test_a_random_kernel_gives_the_interpreters_bits(seed):
    generated.ran.clear()
    random_kernels.check(seed, generated.on_cpu)
    assert generated.ran == ["random"]


def mapping(function):
    return call_of(lambda x, out: out.set(function(x)))


def writes_its_input(x, out):
    x[:] = out[:]


@pytest.mark.parametrize(
    ("call", "operand", "named"),
    [
        (mapping(lambda x: jnp.sin(x[:])), X, "the primitive sin: there is no rule"),
        (mapping(lambda x: x[:] + x[:24].sum()), X, r"the primitive get: it gives the shape \(24,\)"),
        (mapping(lambda x: x[:].astype(jnp.bfloat16).astype(jnp.float32)), X, "there is no type bfloat16"),
        (
            mapping(lambda x: (x[:] * x[:]).astype(jnp.float32)),
            X.astype(np.float16),
            "mul: it takes no float16",
        ),
        (mapping(lambda x: lax.cumsum(x[:], reverse=True)), X, "cumsum: it only runs forward"),
        (mapping(lambda x: lax.scan(lambda c, y: (c, y + 1), 0, x[:])[1]), X, "scan: it can carry values"),
        (mapping(lambda x: x.at[pl.ds(0, 256)][pl.ds(0, 256)]), X, "get: .* a view of a view"),
        (
            mapping(lambda x: jnp.einsum("bk,bk->b", x[:, :], x[:, :])),
            np.ones((256, 2), np.float32),
            "no batch",
        ),
        (call_of(writes_its_input), X, "swap: it writes to an input"),
        (call_of(lambda x, out: out.set(jax.ref.swap(out, ..., x[:]))), X, "swap: its result is used"),
        (mapping(lambda x: x[:])._replace(grid=(1, 2**16)), X, r"the grid \(1, 65536\)"),
        (mapping(lambda x: x[:])._replace(warps=3), X, "3 warps"),
        (mapping(lambda x: x[:]), jax.ShapeDtypeStruct((2**31,), np.int8), r"shape \(2147483648,\)"),
        (mapping(lambda x: x[:]), X.astype(np.uint32), "an operand of uint32"),
    ],
)
def test_what_it_cannot_take_is_an_error_that_names_it(call, operand, named):
    with pytest.raises(Unsupported, match=f"in the kernel tried, .*{named}"):
        source_of(call, operand)
    assert gc.isenabled()


def test_a_long_chain_needs_no_deep_stack():
    def chain(x):
        y = x[:]
        for _ in range(1500):
            y = y + 1
        return y

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 400)
    try:
        np.testing.assert_array_equal(run(mapping(chain), X), X + 1500)
    finally:
        sys.setrecursionlimit(limit)


def test_a_negative_dividend_is_rounded_towards_zero():
    """Even where the translator knows that it is a multiple of four plus a little."""

    def divided(first):
        x = 4 * first[0] + lax.iota(jnp.int32, 256)
        return (1000 * lax.div(x, 8) + lax.rem(x, 8)).astype(jnp.float32)

    x = np.arange(256) - 100
    np.testing.assert_array_equal(
        run(mapping(divided), np.int32([-25])), 1000 * np.trunc(x / 8) + np.fmod(x, 8)
    )


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_the_end_of_the_largest_operand_is_reached(dtype):
    """The pages that are not touched take no memory. The index passes 2**31 on its way."""
    table = np.zeros(2**31 - 1, dtype)
    table[-256:] = np.arange(256) - 128

    def kernel(table, past, out):
        out[:] = table[pl.ds(past[0] - 300, 256)].astype(jnp.float32)

    np.testing.assert_array_equal(run(call_of(kernel), table, np.int32([-(2**31) + 43])), X - 128)


def test_a_store_waits_for_the_loads_before_it():
    def reverse(_, out):
        out[:] = out[255 - lax.iota(jnp.int32, 256)]

    np.testing.assert_array_equal(run(call_of(reverse, aliases={0: 0}), X), X[::-1])


def test_a_wide_store_stops_at_the_end_of_a_row():
    def first_row(_, out):
        out[0, lax.iota(jnp.int32, 512)] = jnp.ones(512, jnp.float32)

    zeros = np.zeros((2, 510), np.float32)
    assert run(call_of(first_row, zeros, aliases={0: 0}), zeros).sum(axis=1).tolist() == [510, 0]


def test_a_negative_constant_counts_from_the_end():
    np.testing.assert_array_equal(run(mapping(lambda x: x[:] + x[-2]), X), X + 254)


def test_an_access_out_of_bounds_fails_on_the_cpu():
    with pytest.raises(AssertionError, match="1 accesses that are out of bounds"):
        run(mapping(lambda x: x[lax.iota(jnp.int32, 256) + 1]), X)


def test_neighbours_move_in_one_access():
    source = source_of(
        call_of(lambda x, out: out.set(x[...]), out=np.zeros(512, np.float32)), np.zeros(512, np.float32)
    )
    assert source.count("AT(") == source.count("AT(Words<4>") == 2


def test_launches_of_any_length_share_their_source():
    def kernel(x, out):
        out[pl.program_id(0), :] = x[pl.program_id(0), :]

    def source(rows, any_length):
        x = np.zeros((rows, 32), np.float32)
        return source_of(call_of(kernel, x, grid=(rows,), any_length=any_length), x)

    assert source(3, True) == source(700, True) and source(3, False) != source(700, False)
