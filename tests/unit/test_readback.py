"""`CardReader` on a stand-in for the driver. Emulated cards run it too, where a missing wait gives wrong tokens."""

import ctypes
import gc
import types

import numpy as np
import pytest

from strata_jax.runtime.readback import CardReader

STREAM = 77


class Cuda:
    def __init__(self):
        self.calls, self.failing = [], None

    def __getattr__(self, name):
        def call(*args):
            self.calls.append(name.removeprefix("cu").removesuffix("_v2"))
            if name == "cuStreamCreate":
                args[0]._obj.value = STREAM
            if name == "cuMemcpyDtoHAsync_v2":
                ctypes.memmove(args[0], args[1].value, args[2].value)
            return name == self.failing

        return call


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    monkeypatch.setattr(ctypes, "CDLL", lambda _: cuda)
    return cuda


def on_card(values, cuda):
    class OnCard(np.ndarray):
        def __dlpack__(self, stream):
            cuda.calls.append(f"order {stream}")

        def unsafe_buffer_pointer(self):
            return self.ctypes.data

    return values.view(OnCard)


def test_one_wait_covers_every_array_and_the_stream_ends_with_the_reader(cuda):
    read, floats, ints = (
        CardReader(types.SimpleNamespace(local_hardware_id=0)),
        np.float32([[1, 2]]),
        np.int32([3]),
    )
    cuda.calls.clear()
    first, nothing, second = read((on_card(floats, cuda), None, on_card(ints, cuda)))
    assert (first.tolist(), nothing, second.tolist()) == ([[1, 2]], None, [3])
    inside = [*2 * [f"order {STREAM}"], "StreamSynchronize", *2 * ["MemcpyDtoHAsync"]]
    assert cuda.calls == ["CtxPushCurrent", *inside, "CtxPopCurrent"]
    del read
    gc.collect()
    assert cuda.calls[-2] == "StreamDestroy"


def test_after_a_fault_jax_gives_its_own_error(cuda, monkeypatch):
    def device_get(_):
        raise RuntimeError("an illegal address")

    monkeypatch.setattr("jax.device_get", device_get)
    read, cuda.failing = CardReader(types.SimpleNamespace(local_hardware_id=0)), "cuStreamSynchronize"
    with pytest.raises(RuntimeError, match="an illegal address"):
        read(on_card(np.ones(1), cuda))
    assert cuda.calls[-2:] == ["StreamSynchronize", "CtxPopCurrent"]
