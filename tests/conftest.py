import functools
import gc
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
# Workers and subprocesses share one compile cache, apart from the user's.
if "STRATA_JAX_CACHE" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory(prefix="strata-jax-tests-")
    os.environ["STRATA_JAX_CACHE"] = _CACHE.name

import hypothesis
import jax
import pytest
from huggingface_hub import constants

import strata_jax
from tests import families, tiny
from tests.mock_hub import MockHub

jax.config.update("jax_num_cpu_devices", 4)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
SMALL = {"context": 128, "prefill_chunk": 16}
EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled kernel is a few mappings, and XLA crashes once a process has Linux's limit of 65,530."""
    began, maps = time.monotonic(), Path("/proc/self/maps")
    yield
    may_have_compiled = time.monotonic() - began > 1
    if may_have_compiled and maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.collect()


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
def unoptimized():
    """For tests of the reference's arithmetic, and not of its rounding: LLVM's passes take half their time."""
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
    monkeypatch.setattr("strata_jax.weights.import_cache.cache_folder", lambda name: tmp_path / name)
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


def allocates_under(limit, call):
    """A second try settles it, since the count takes in Python's own tables, which grow now and then."""

    def peak():
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return peak() < limit or peak() < limit


def loop_of(engine):
    return engine._runtime.loop


def runner_of(engine):
    return loop_of(engine).runner


def stages_of(engine):
    return [post.stage for post in runner_of(engine).pipeline.posts]


def command(module, *args, stdin=b"", **options):
    done = subprocess.run(
        [sys.executable, "-m", module, *map(str, args)],
        input=stdin,
        capture_output=True,
        cwd=ROOT,
        timeout=600,
        **options,
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def scripted(tokens, start):
    """A logits processor that makes the model say `tokens`, from position `start` on."""

    def process(so_far, logits):
        return logits.at[tokens[min(len(so_far) - start, len(tokens) - 1)]].add(1e4)

    return process
