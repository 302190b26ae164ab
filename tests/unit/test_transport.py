"""The messages between hosts, and the interface that they arrive on."""

import jax.numpy as jnp
import numpy as np
import pytest

from bench import hosts as bench
from strata_jax import StrataError
from strata_jax.distributed import transport
from strata_jax.runtime.pipeline import Broadcast
from strata_jax.scheduling.batch import Finish, Texts, Token
from strata_jax.scheduling.request import Summary, Update, Work

pytestmark = pytest.mark.newest


def round_trip(message, kind):
    return transport.decode(transport.encode(message).data, kind)


def test_the_engines_messages_come_back():
    token = Token(7, -float("inf"), ((7, -0.1),), Texts("é\n"), Finish("stop", None, Texts()), drafted=True)
    summary = Summary(0, 3, {"decode_s": 0.5}, {"windows": 1}, [Work(1, "window", 2, 1)], [], seed=2**64 - 1)
    sent = Broadcast(
        arrivals={1: "digest"}, updates=[(np.int32(1), Update(tokens=(token,), summary=summary))]
    )
    assert round_trip(sent, Broadcast) == sent


def test_an_error_comes_back_as_its_text():
    ours, other = round_trip([Update(error=StrataError("no room")), Update(error=KeyError(3))], list[Update])
    assert repr(ours.error) == "StrataError('no room')"
    assert repr(other.error) == "StrataError('another process failed: KeyError(3)')"


def test_arrays_come_back():
    dtypes = [bool, np.int8, jnp.bfloat16, jnp.float8_e5m2, jnp.int4, np.uint64, np.float64]
    grid = np.arange(6).reshape(2, 3)
    sent = [array.astype(dtype) for dtype in dtypes for array in (grid, grid.T, grid[:0], np.array(1))]
    sent += [grid[0, ::2], jnp.ones(3)]
    for got, want in zip(round_trip(sent, list), sent, strict=True):
        assert isinstance(got, np.ndarray) and got.flags.aligned and got.flags.writeable
        np.testing.assert_array_equal(got, np.asarray(want), strict=True)


@pytest.mark.parametrize("value", [object(), np.array([None]), np.ones(1, ">i2")])
def test_objects_are_refused(value):
    with pytest.raises(TypeError):
        transport.encode([value])


@pytest.mark.parametrize(
    ("setting", "host"),
    [
        ("", "127.0.0.1"),
        ("0.0.0.0:5", "127.0.0.1"),
        ("[::]:5", "127.0.0.1"),
        ("127.0.0.2:5", "127.0.0.2"),
        ("[::1]:0", "[::1]"),
    ],
)
def test_the_server_listens_on_one_interface(setting, host):
    assert transport.own_host(bench.free_address(), setting) == host
