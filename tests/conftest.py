import functools
import gc
import os
import time
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin, on the other worker's core
# Runs, workers and subprocesses share one compile cache, apart from the user's.
os.environ.setdefault("STRATA_JAX_CACHE", str(Path(__file__).parents[1] / ".test_cache"))

import hypothesis
import jax
import pytest
from huggingface_hub import constants
from jax._src import compiler

import strata_jax
from strata_jax.kernels import choice
from strata_jax.residency import remembered
from tests.support import families, tiny
from tests.support.common import ROOT, SMALL
from tests.support.mock_hub import MockHub

# Tests patch code that is traced, which no key of a kept program covers; and JAX's own cache outlasts an edit of the
# source. The processes that tests start keep their programs, as a user's does.
choice.cpu_cache = lambda: None
jax.config.update("jax_num_cpu_devices", 4)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all that was imported as well."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled kernel is a few mappings, and XLA crashes once a process has Linux's limit of 65,530."""
    began, maps = time.monotonic(), Path("/proc/self/maps")
    yield
    may_have_compiled = time.monotonic() - began > 1
    if may_have_compiled and maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def remembered_folder(tmp_path_factory, monkeypatch):
    """Where an engine of this test leaves its hot experts, so that no test starts with another's."""
    folder = functools.cache(lambda: tmp_path_factory.mktemp("experts"))
    monkeypatch.setattr(remembered, "cache_folder", lambda _: folder())
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The path of a tiny model, by name."""
    folder = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name: tiny.build(folder / f"{name}.gguf", name))


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """The path of a tiny model with the template of one of `families`."""
    folder = tmp_path_factory.mktemp("talkers")

    @functools.cache
    def talker(family, name="granitemoe"):
        keys = families.keys(family) | {f"{name}.context_length": 2048}
        return tiny.build(folder / f"{name}-{family}.gguf", name, keys)

    return talker


@pytest.fixture
def load(model):
    """Loads a tiny model by name, or any path. The engines are closed after the test."""
    engines = []

    def load(name, **keys):
        engines.append(strata_jax.load(model(name) if name in tiny.SHAPES else name, **SMALL | keys))
        return engines[-1]

    yield load
    for engine in engines:
        engine.close()


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared" / "fixtures"
    if not folder.is_dir():
        pytest.skip("needs llama.cpp's fixtures in ../shared/fixtures")
    return folder


@pytest.fixture
def unoptimized(monkeypatch):
    """Makes XLA compile in a fraction of the time. For tests of arithmetic, and never of how a user's run rounds."""
    usual_options = compiler.get_compile_options

    def without_mlir_emitters(*args, **keys):
        options = usual_options(*args, **keys)
        options.env_option_overrides += [("xla_cpu_use_fusion_emitters", False)]
        return options

    if jax.__version_info__ < (0, 11):  # a later XLA has no other emitters
        monkeypatch.setattr(compiler, "get_compile_options", without_mlir_emitters)
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def compiles():
    """A list that gains an item for every program that is compiled or read from the cache."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def hub_at(tmp_path, monkeypatch):
    """Gives the test empty caches, offline. Calling it puts the hub at a port of loopback.

    A file whose tests may name the hub asks for it in `pytestmark`, so that none of them reaches the real one.
    """
    monkeypatch.setattr("strata_jax.weights.importer.cache.cache_folder", lambda name: tmp_path / name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def hub_at(port):
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )

    return hub_at


@pytest.fixture
def hub_server():
    with MockHub() as hub:
        yield hub


@pytest.fixture
def publish(hub_server, hub_at):
    """Calling it goes online, with a folder as org/repo. It returns the list of the files that are sent."""

    def publish(folder):
        hub_server.commit(folder)
        hub_at(hub_server.server_port)
        return hub_server.sent

    return publish
