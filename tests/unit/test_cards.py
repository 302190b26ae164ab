"""What a real card would do, on mock ones."""

import configparser
import ctypes
import dataclasses
import os
import sys
import types
import weakref

import jax
import pytest
from jax._src import compilation_cache, xla_bridge
from jaxlib import xla_client
from packaging.requirements import Requirement

from pallas_kernels import backend
from strata_jax import Config, StrataError
from strata_jax.base import cuda_driver, jax_settings
from strata_jax.base.notices import Notices
from strata_jax.planning import devices as card_devices
from strata_jax.planning import startup
from strata_jax.planning.devices import choose_devices
from strata_jax.planning.planner import lay_out, read_weights
from strata_jax.residency import placement
from strata_jax.runtime.runner import Runner
from strata_jax.runtime.stage import Stage
from tests.support import tiny
from tests.support.common import ROOT

pytestmark = pytest.mark.newest

MIB, GIB = 1 << 20, 1 << 30
POOL = int(0.92 * 8 * GIB)


@dataclasses.dataclass(eq=False)
class Card:
    """An 8 GiB card. Like XLA's, its pool is empty until the first allocation."""

    id: int = 0
    device_kind: str = "Tesla P4"
    compute_capability: str = "6.1"
    limit: int | None = POOL
    pool: int = POOL
    used: int = 0
    untaken: int | None = None  # as the driver says
    touched: bool = False
    platform, process_index = "gpu", 0

    @property
    def local_hardware_id(self):
        return self.id

    def memory_stats(self):
        stats = {"bytes_limit": self.limit, "pool_bytes": self.pool * self.touched, "bytes_in_use": self.used}
        return stats if self.limit else None


@pytest.fixture
def plan_on(model, monkeypatch):
    """Lays a tiny model out on mock cards, and gives each stage's budget in MiB, and the notes."""
    _, granite = read_weights(Config(model=model("granitemoe")))
    startup.start(cpu_devices=4)

    def plan_on(*cards, **keys):
        monkeypatch.setattr(jax, "devices", lambda *_: list(cards))
        monkeypatch.setattr(jax, "local_devices", lambda **_: list(cards))
        monkeypatch.setattr(card_devices, "_touch", lambda card: setattr(card, "touched", True))
        monkeypatch.setattr(card_devices.gc, "collect", lambda: 0)  # slow, among so many tests' objects
        monkeypatch.setattr(cuda_driver, "free_bytes", lambda ordinal: cards[ordinal].untaken)
        notes = Notices(False)
        plan = lay_out(Config(context=64, **keys), granite, notes).plan
        return [stage.budget / MIB for stage in plan.stages], " ".join(notes.lines)

    return plan_on


@pytest.mark.parametrize(
    ("card", "preallocate", "budget", "noted"),
    [
        ({}, "", 7488, False),
        ({"used": 3 * MIB}, "", 7488, False),  # stray arrays change nothing
        ({"used": 2 * GIB}, "", 5440, True),
        ({"pool": int(0.9 * POOL), "untaken": 900 * MIB}, "", 6720, True),  # a desktop has a tenth
        ({"pool": 2 * MIB, "untaken": 5000 * MIB}, "false", 4352, True),
        ({"pool": 2 * MIB, "untaken": 5100 * MIB}, "false", 4352, True),
        ({"pool": 2 * MIB, "untaken": 8100 * MIB, "limit": 4 * GIB}, "false", 4096, False),
        ({"pool": 2 * MIB}, "false", 7488, False),
        ({"limit": None, "untaken": 5000 * MIB}, "", 4352, False),
    ],
)
def test_the_plan_is_for_what_is_free(plan_on, monkeypatch, card, preallocate, budget, noted):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", preallocate)
    budgets, notes = plan_on(Card(**card))
    assert budgets == [budget] and ("partly in use" in notes) == noted


@pytest.mark.parametrize(
    ("card", "keys", "message"),
    [
        ({"limit": None}, {}, "how much of GPU 0 is free; set device_memory"),
        ({"used": POOL - MIB}, {}, "only 1.0 MiB free"),
        ({}, {"device_memory": "8GiB"}, "8.00 GiB of GPU 0, but .* 7.36 GiB free; lower it to 7488MiB"),
        ({}, {"devices": "0,0,0", "device_memory": "3GiB"}, "9.00 GiB of GPU 0 for 3 stages.* 2496MiB"),
    ],
)
def test_memory_that_is_not_there_is_refused(plan_on, card, keys, message):
    with pytest.raises(StrataError, match=message):
        plan_on(Card(**card), **keys)


def test_a_given_size_is_kept(plan_on):
    assert plan_on(Card(), device_memory="7.35GiB")[0] == [pytest.approx(7.35 * 1024)]
    assert plan_on(Card(limit=None), device_memory="8GiB")[0] == [8192]


def test_stages_divide_a_card(plan_on):
    assert plan_on(Card(0), Card(1), devices="0,1,0")[0] == [3712, 7488, 3712]
    assert plan_on(Card(0), Card(1), devices="0,1,0", device_memory="1GiB,7GiB,6GiB")[0] == [1024, 7168, 6144]


def test_stages_on_one_device_give_the_same_tokens(load):
    prompt, options = tiny.PROMPT[:21], {"max_tokens": 12, "ignore_eos": True}
    got = load("granitemoe", devices=[0, 0, 0], device_memory="1GiB").generate(prompt, **options)
    assert (got.effective.devices, got.effective.notes, len(got.effective.split)) == ([0, 0, 0], [], 2)
    assert got.token_ids == load("granitemoe").generate(prompt, **options).token_ids


def test_an_idle_engine_keeps_the_room_for_its_temporaries(load, monkeypatch):
    device = jax.devices()[3]
    monkeypatch.setattr(type(device), "memory_stats", lambda _: {"bytes_limit": GIB, "pool_bytes": GIB})
    monkeypatch.setattr(card_devices, "_reserved", weakref.WeakKeyDictionary())
    with load("llama", devices=[3]) as engine:
        sizes = engine.plan.stages[0].bytes
        assert card_devices.card_memory(device).free == GIB - sizes["scratch"] - sizes["buffers"]
    assert card_devices.card_memory(device).free == GIB


@pytest.mark.parametrize("failing", [None, "cuDeviceGet", "cuCtxPushCurrent_v2", "cuMemGetInfo_v2"])
def test_the_driver_is_left_as_it_was_found(monkeypatch, failing):
    done = []

    class Cuda:
        def __getattr__(self, name):
            def call(*args):
                if name == "cuMemGetInfo_v2":
                    args[0]._obj.value, args[1]._obj.value = 5 * GIB, 8 * GIB
                if name != failing:
                    done.append(name)
                return name == failing

            return call

    monkeypatch.setattr(ctypes, "CDLL", lambda _: Cuda())
    assert cuda_driver.free_bytes(0) == (None if failing else 5 * GIB)
    assert done.count("cuCtxPushCurrent_v2") == done.count("cuCtxPopCurrent_v2")
    assert done.count("cuDevicePrimaryCtxRetain") == done.count("cuDevicePrimaryCtxRelease_v2")


FULL = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 3.10GiB.\nBufferAssignment OOM Debugging."


def raising(message, kind=jax.errors.JaxRuntimeError):
    def fail(*_, **__):
        raise kind(message)

    return fail


@pytest.mark.parametrize(
    ("keys", "message", "advice"),
    [
        ({}, FULL, "lower context or prefill_chunk$"),
        ({"device_memory": "1GiB"}, FULL, r"lower device_memory below what was planned \(\d.* MiB\)$"),
        ({"device_memory": "1GiB", "expert_cache": 4}, FULL, "lower expert_cache"),
        ({}, "INTERNAL: Failed to load PTX text: CUDA_ERROR_OUT_OF_MEMORY: out of memory", startup.FRACTION),
        ({}, "RESOURCE_EXHAUSTED: Failed to allocate a 64-byte pinned host staging buffer", "pinned memory"),
    ],
)
def test_running_out_at_load_names_the_setting(load, monkeypatch, keys, message, advice):
    uploaded = weakref.WeakSet()

    def place(*_):
        uploaded.add(weights_so_far := Card())  # noqa: F841
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr(placement, "place_part", place)
    with pytest.raises(StrataError, match=advice) as caught:
        load("granitemoe", **keys)
    assert "\n" not in str(caught.value) and not uploaded


def test_an_engine_goes_on_after_running_out(load, monkeypatch):
    engine, prompt = load("granitemoe", devices=[0, 0, 0], device_memory="1GiB"), tiny.PROMPT[:21]
    want = load("granitemoe").generate(prompt, max_tokens=3).token_ids
    for owner, name, kind in [(Runner, "warm_up", jax.errors.JaxRuntimeError), (Stage, "run", ValueError)]:
        with monkeypatch.context() as patch, pytest.raises(StrataError, match="lower device_memory"):
            patch.setattr(owner, name, raising(FULL, kind))
            engine.generate(prompt, max_tokens=3)
        assert engine.generate(prompt, max_tokens=3).token_ids == want
    monkeypatch.setattr(Stage, "run", raising("RESOURCE_EXHAUSTED: Shared memory size limit exceeded"))
    with pytest.raises(jax.errors.JaxRuntimeError):
        engine.generate(prompt)


@pytest.fixture
def start_with(monkeypatch):
    """Chooses devices as in a new process, with a CUDA plugin whose `initialize` is given. Returns the notes."""
    cpus, platforms = jax.devices("cpu"), jax.config.jax_platforms
    for name in (startup.FRACTION, startup._OLDER_FRACTION, "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def start_with(initialize, **keys):
        def devices(platform=None):
            if platform == "gpu":
                raise RuntimeError("Unknown backend: 'gpu' requested")
            if platform is None:
                xla_bridge.discover_pjrt_plugins()
            return cpus

        class Plugins(list):
            names = frozenset({"xla_cuda12"})

        plugins = Plugins([types.SimpleNamespace(value="mock_cuda_plugin")])
        monkeypatch.setitem(sys.modules, plugins[0].value, types.SimpleNamespace(initialize=initialize))
        monkeypatch.setattr("importlib.metadata.entry_points", lambda group: plugins)
        monkeypatch.setattr(xla_bridge, "jax_plugins", None)
        monkeypatch.setattr(jax, "devices", devices)
        monkeypatch.setattr(startup, "_start_back_ends", startup._start_back_ends.__wrapped__)
        notes = Notices(False)
        choose_devices(Config(**keys), notes)
        return " ".join(notes.lines)

    jax.config.update("jax_platforms", "")
    yield start_with
    jax.config.update("jax_platforms", platforms)


@pytest.mark.parametrize("name", [None, startup.FRACTION, startup._OLDER_FRACTION])
def test_either_name_of_the_memory_fraction_is_obeyed(start_with, monkeypatch, name):
    if name:
        monkeypatch.setenv(name, "0.5")
    before, options = dict(os.environ), {}
    start_with(lambda: options.update(xla_client.generate_pjrt_gpu_plugin_options()))
    assert options["memory_fraction"] == (0.5 if name else 0.92) and dict(os.environ) == before


@pytest.mark.parametrize(("platform", "noted"), [("auto", True), ("gpu", True), ("cpu", False)])
def test_a_plugin_that_failed_is_reported_with_its_cause(start_with, platform, noted):
    notes = start_with(raising("Outdated cuDNN\ninstallation found", RuntimeError), platform=platform)
    note = "JAX's CUDA plugin failed to start, so this runs on the CPU: Outdated cuDNN installation found"
    assert notes == (note if noted else "")


@pytest.mark.parametrize(
    ("kind", "message"),
    [(RuntimeError, "no device to run on: Unable"), (AssertionError, "none was found; unset it")],
)
def test_a_jax_with_no_device_at_all_is_one_line(monkeypatch, kind, message):
    monkeypatch.setattr(jax, "devices", raising("Unable to initialize backend 'cuda'", kind))
    monkeypatch.setattr(startup, "_start_back_ends", startup._start_back_ends.__wrapped__)
    with pytest.raises(StrataError, match=message):
        choose_devices(Config(), Notices(False))


def test_cards_that_the_user_hid_are_no_failure(start_with, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    notes = start_with(raising("CUDA_ERROR_NO_DEVICE", RuntimeError), platform="gpu")
    assert notes.startswith("no GPU was found")


@pytest.fixture
def caching(monkeypatch):
    """Whether JAX would use its compile cache now. Mock cards pass the trial program."""
    monkeypatch.setattr(card_devices, "_computes", lambda _: True)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    monkeypatch.setattr(jax_settings, "_turned_off_by_us", False)
    client = jax.devices()[0].client
    startup.start(cpu_devices=4)
    compilation_cache.reset_cache()
    yield lambda: compilation_cache.is_cache_used(client)
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()


MIXED = Card(0), Card(1, "NVIDIA GeForce RTX 3090", "8.6"), Card(2, "Tesla P40"), Card(3)


@pytest.mark.parametrize("devices", ["0,1", "[1]", "0,2"])
def test_unlike_cards_do_not_share_jaxs_cache(plan_on, caching, devices):
    assert plan_on(*MIXED, devices="0,3")[1] == "" and caching()
    assert plan_on(*MIXED, devices=devices)[1] == "" and not caching()
    assert jax_settings.is_wanted()  # ours tells the cards apart


def test_a_host_that_wants_no_cache_gets_none_on_unlike_cards(plan_on, caching):
    jax.config.update("jax_enable_compilation_cache", False)
    plan_on(*MIXED, devices="0,1")
    assert not jax_settings.is_wanted()


def test_unlike_cards_that_cannot_work_are_refused(plan_on, caching, monkeypatch):
    with pytest.raises(StrataError, match="one kind, not Tesla P4 and Tesla P40"):
        plan_on(*MIXED, devices="0,2", expert_shards=2)
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    with pytest.raises(
        StrataError, match=r"RTX 3090\) is unlike .* install jax 0.10.2, or .*CUDA_VISIBLE_DEVICES"
    ):
        plan_on(*MIXED, devices="[1]")
    assert len(plan_on(*MIXED, devices="0,2")[0]) == 2  # a P40 is of the P4's generation
    monkeypatch.setattr(card_devices, "_computes", lambda _: False)
    with pytest.raises(StrataError, match=r"programs fail on it; .*CUDA_VISIBLE_DEVICES"):
        plan_on(*MIXED, devices="0,2")


def test_the_trial_program_notices_a_card_that_cannot_run_it(monkeypatch):
    assert card_devices._computes(jax.devices()[1])
    monkeypatch.setattr(jax, "jit", lambda _: raising("INTERNAL: CUDA_ERROR_NO_BINARY_FOR_GPU"))
    assert not card_devices._computes(jax.devices()[1])


def test_only_the_extra_for_old_cards_caps_jax():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")

    def allowed(lines, name, versions):
        (requirement,) = (r for r in map(Requirement, filter(None, lines.splitlines())) if r.name == name)
        return list(requirement.specifier.filter(versions))

    versions, pascal = ["0.10.2", "0.12.1", "0.12.2", "1.0"], setup["options.extras_require"]["pascal"]
    assert allowed(setup["options"]["install_requires"], "jax", versions) == versions
    assert allowed(pascal, "jax", versions) == ["0.10.2", ".".join(map(str, backend.NEWEST_JAX_FOR_CUDA_12))]
    assert allowed(pascal, "nvidia-cudnn-cu12", ["9.10.2.21", "9.11.0.98"]) == ["9.10.2.21"]
    assert allowed(pascal, "nvidia-cuda-nvrtc-cu12", ["12.8.93", "12.9.86"]) == ["12.9.86"]
