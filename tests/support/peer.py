"""One of the two processes of tests/system/test_peers.py. Usage: python -m tests.support.peer STORY ADDRESS RANK"""

import os
import resource
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.distributed import transport
from strata_jax.distributed.peers import FOLDER, Peers

TIMEOUT = 2
PROMPTLY = TIMEOUT / 2
CHUNK = np.arange(1_200_000, dtype=np.float32)  # a whole piece, and a short one


def seconds(call, *args):
    begin = time.monotonic()
    call(*args)
    return time.monotonic() - begin


def fails(text, call, *args):
    with pytest.raises(StrataError, match=text):
        call(*args)


def rows_take_the_data_path(other):
    peers = Peers()
    for name, sent, pulled in [
        ("control", np.arange(100), False),
        ("no rows", np.zeros((0, 8), np.float32), False),
        ("window", jnp.ones((2, 8), jnp.bfloat16), True),
        ("long", np.arange(10_000), True),
        ("chunk", CHUNK, True),
    ]:
        before = peers.bytes_pulled
        peers.send(f"ready for {name}", other, None)
        assert peers.receive(f"ready for {name}", other, None) is None
        peers.send(name, other, {"rows": sent})
        np.testing.assert_array_equal(peers.receive(name, other, dict)["rows"], np.asarray(sent), strict=True)
        if pulled:
            assert peers.bytes_pulled - before > sent.nbytes, name
        else:
            assert peers.bytes_pulled == before, name
    peers.close()


def threads_in_any_order(rank, other):
    peers, numbers = Peers(), range(24)
    with ThreadPoolExecutor(len(numbers) + 4) as pool:
        got = pool.map(lambda n: peers.receive(str(n), other, np.ndarray), numbers)
        list(pool.map(lambda n: peers.send(str(n), other, np.full(n, rank, "if"[n % 2])), numbers[::-1]))
        assert [rows.tolist() for rows in got] == [[other] * n for n in numbers]
    peers.close()


def idle_and_then_closed(rank):
    peers = Peers()
    with ThreadPoolExecutor() as pool:
        if rank == 0:
            waiting = pool.submit(fails, "the engine is closed", peers.receive, "never", 1, np.ndarray)
            used = time.process_time()
            time.sleep(TIMEOUT + 0.5)
            assert not waiting.done() and time.process_time() - used < 0.5
            peers.send("unwanted", 1, CHUNK)
            assert seconds(peers.close) + seconds(waiting.result) < PROMPTLY
            fails("the engine is closed", peers.send, "late", 1, None)
        else:
            fails("process 0 has closed", peers.receive, "never", 0, np.ndarray)
            peers.send("dropped", 0, CHUNK)
            assert seconds(peers.close) < PROMPTLY


def living(rank):
    other = 1 - rank
    rows_take_the_data_path(other)
    threads_in_any_order(rank, other)
    idle_and_then_closed(rank)
    peers = Peers()  # never closed: the process must still exit cleanly
    peers.send("all closed", other, None)
    peers.receive("all closed", other, None)
    assert all(key.startswith(f"{FOLDER}/3/") for key in transport.Store().keys(FOLDER))
    assert transport.data_path().address.startswith("127.0.0.1:")
    peers.send("all checked", other, None)
    peers.receive("all checked", other, None)


def dying(rank):
    """Process 1 is killed. Process 0 makes two `Peers` late: when 1 is closing, and when it is dead."""
    idle, unwatched, stalled, store = Peers(), Peers(), Peers(), transport.Store()
    if rank == 1:
        last_words, late, data = Peers(), Peers(), transport.data_path()
        late.send("rows", 0, CHUNK)
        with mock.patch.object(data, "offer", return_value=transport.PullToken(data.address, 1 << 40, 8)):
            stalled.send("rows", 0, CHUNK)  # a pull that never ends, as from a host that has lost power
        store.get("stalled", 60)
        last_words.send("rows", 0, CHUNK)
        last_words.close()
        os.kill(os.getpid(), signal.SIGKILL)
    fails("for 2 s at 127.0.0.1", stalled.receive, "rows", 1, np.ndarray)
    store.put("stalled", b"yes")
    time.sleep(0.3)
    np.testing.assert_array_equal(Peers().receive("rows", 1, np.ndarray), CHUNK)
    assert (
        seconds(fails, "process 1 has not answered for 2 s", idle.receive, "x", 1, np.ndarray)
        < TIMEOUT + PROMPTLY
    )
    assert seconds(fails, "has not answered", idle.receive, "y", 1, np.ndarray) < PROMPTLY
    fails("has not answered", idle.send, "y", 1, None)
    assert (
        seconds(fails, "connection to process 1 is lost", Peers().receive, "rows", 1, np.ndarray) < PROMPTLY
    )
    unwatched.send("rows", 1, CHUNK)
    assert seconds(unwatched.close) < TIMEOUT
    os._exit(0)  # JAX's own exit would wait for the dead


if __name__ == "__main__":
    story, address, rank = sys.argv[1:]
    os.environ["STRATA_JAX_PEER_TIMEOUT"] = str(TIMEOUT)
    if rank == "1":  # as in some containers: the two then send in buffers of different sizes
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, 64 << 10))
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    jax.devices()  # waits for both, so that neither's start counts as silence
    try:
        {"living": living, "dying": dying}[story](int(rank))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
