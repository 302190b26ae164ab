"""Which kernels a card gets, on mock cards."""

import contextlib
import dataclasses
import sys
import types

import jax
import numpy as np
import pytest

from pallas_kernels.backend import nvrtc
from strata_jax import StrataError
from strata_jax.base import cuda_driver
from strata_jax.base.notices import Notices
from strata_jax.kernels import cache, cases, checks, choice
from strata_jax.kernels.checks import first_rows
from strata_jax.kernels.gpu.kernels import PallasKernels
from strata_jax.kernels.gpu.operands import Planes
from strata_jax.kernels.interface import Kernels, Needs
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.specs import GateSpec, RouterSpec
from tests.support import tiny
from tests.support.launches import launches

pytestmark = [pytest.mark.newest, pytest.mark.usefixtures("unoptimized")]

NOTHING = Needs(weights=[], kv="int8", specs=[])
ROUTING = Needs(weights=[], kv="int8", specs=[RouterSpec(used=2, scale=1.0)])


def card(capability="8.6", kind="Some card", cuda="cuda 13000"):
    client = types.SimpleNamespace(platform_version=f"PJRT C API\n{cuda}")
    return types.SimpleNamespace(
        platform="gpu", device_kind=kind, compute_capability=capability, core_count=20, client=client
    )


def choose(device, needs, asked="auto"):
    notes = Notices(False)
    return choice.choose(asked, device, None, needs, notes), notes.lines


@pytest.fixture(autouse=True)
def new_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("STRATA_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_measured", {})
    monkeypatch.setattr(cache, "_build", lambda: "build")
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 9))
    monkeypatch.setattr(jax, "default_device", lambda _: contextlib.nullcontext())


@dataclasses.dataclass(frozen=True)
class Faulty(PallasKernels):
    """XLA, but for its faults."""

    def dense(self, x, weights, rows):
        if weights[0].format.name == "F16":
            raise RuntimeError("ptxas exited\nwith more lines")
        factor = 1.1 if weights[0].format.name == "BF16" else 1
        return [y * factor for y in Kernels().dense(x, weights, rows)]

    def route(self, spec, logits, *args):
        return Kernels().route(spec, -logits, *args)

    experts, gated_dense = Kernels.experts, Kernels.gated_dense

    def mix_streams(self, *args):
        return Kernels().mix_streams(*args)


def test_a_kernel_that_fails_its_start_up_check_is_turned_off(monkeypatch):
    tuning = choice.pallas_kernels(None).tuning
    monkeypatch.setattr(choice, "pallas_kernels", lambda *_, **__: Faulty(tuning))
    weights = [tiny.random_blocks(name) for name in ("F16", "BF16", "F32")]
    specs = [RouterSpec(used=2, scale=1.0), GateSpec(width=64)]
    faulty, lines = choose(card(), Needs(weights=weights, kv="int8", specs=specs))
    kernels = PallasKernels(tuning, faulty.failed)
    assert kernels.failed == {"BF16", "F16", "routing"}
    assert len(lines) == 3 and "relative error 0.1" in lines[0] and "(ptxas exited)" in lines[1]
    assert [isinstance(weight, Planes) for weight in kernels.arrange(weights)] == [False, False, True]
    assert not any(isinstance(weight, Planes) for weight in kernels.arrange(GLU(*weights)))
    assert not launches(next(cases.routing_cases()), kernels)
    args = np.ones((1, 512), np.float32), weights, first_rows(1, 1)
    mixed = checks.Case(lambda kernels, *args: kernels.dense(*args), args, 1)
    assert launches(mixed, kernels) == ["matvec_f32"] and mixed.error(kernels) < 5e-6


@pytest.mark.parametrize(
    ("capability", "asked", "name"),
    [
        ("6.0", "auto", "xla"),
        ("6.1", "auto", "ptx"),
        ("7.5", "pallas", "ptx"),
        ("8.0", "auto", "pallas"),
        ("12.0", "auto", "pallas"),
        ("9.0", "ptx", "ptx"),
    ],
)
def test_each_card_gets_its_kernels_after_a_check(monkeypatch, capability, asked, name):
    checked = []
    monkeypatch.setattr(choice, "failures", lambda kernels, *_: checked.append(kernels.name) or {})
    kernels, lines = choose(card(capability), NOTHING, asked)
    assert kernels.name == name and checked == ([] if name == "xla" else [name])
    assert ("Some card runs on XLA" in "".join(lines)) == (name == "xla")
    with pytest.raises(StrataError, match="runs on the CPU"):
        choose(card(capability), NOTHING, "native")


def test_a_check_runs_once_for_each_kind_of_card_driver_and_version(monkeypatch):
    outcomes = [RuntimeError("out of memory"), 0.5, 0.0, 0.0, 0.0, 0.0]

    def worst_error(*_):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    def failed(device, asked="auto"):
        cache._measured.clear()  # as in a new process
        return choose(device, ROUTING, asked)[0].failed

    monkeypatch.setattr(checks, "worst_error", worst_error)
    assert [failed(card()) for _ in range(3)] == [{"routing"}] * 3 and len(outcomes) == 4
    assert not failed(card(kind="Another card")) and not failed(card(), "ptx")
    monkeypatch.setattr(cuda_driver, "version", lambda: (13000, "a new release"))
    assert not failed(card())
    monkeypatch.setattr(cache, "_build", lambda: "another build")
    assert not failed(card()) and not failed(card()) and not outcomes


@pytest.mark.parametrize(
    ("cuda", "advice"), [("cuda 13000", "'jax[cuda13]==0.12.2'"), ("cuda 12090", "'jax[cuda12]==0.12.1'")]
)
@pytest.mark.parametrize("fault", ["import", "trace"])
def test_a_later_jax_that_breaks_the_back_end_is_one_line(monkeypatch, fault, cuda, advice):
    monkeypatch.setattr(jax, "__version_info__", (0, 13, 0))
    if fault == "import":
        monkeypatch.setitem(sys.modules, "pallas_kernels.backend.card", None)
    else:
        monkeypatch.delattr(jax.experimental.pallas, "pallas_call")
    needs = dataclasses.replace(ROUTING, weights=[tiny.random_blocks("Q8_0")])
    kernels, (line,) = choose(card(cuda=cuda), needs)
    assert kernels.name == "xla" if fault == "import" else kernels.failed == {"Q8_0", "routing"}
    assert line.endswith(f"pip install {advice}")


def test_a_card_with_no_nvrtc_is_told_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia", None)
    monkeypatch.setattr(nvrtc, "version", nvrtc._library.__wrapped__)
    kernels, (line,) = choose(card(), ROUTING)
    assert kernels.name == "xla" and "pip install 'nvidia-cuda-nvrtc-cu12>=12.9'" in line
