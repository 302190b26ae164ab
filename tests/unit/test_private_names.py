"""JAX's private names lie in one file, which fails soft; and importing the package changes nothing of JAX's."""

import ast
import re
import subprocess
import sys

import pytest

import strata_jax
from strata_jax import StrataError
from strata_jax.base import jax_private
from tests.support.common import ROOT

PRIVATE = re.compile(r"\bjax(lib)?(\.\w+)*(\.| import )_[a-z]|\bjaxlib\.|Py_(Inc|Dec)Ref|register_at_fork")
LIGHT = """
import sys, strata_jax, strata_jax.text.worker
from strata_jax.__main__ import main
assert {"Engine", "load"} <= set(dir(strata_jax)) and not hasattr(strata_jax, "lode")
main()
assert "jax" not in sys.modules
"""
WHOLE = """
import atexit, os, sys, jax
from jax._src import compilation_cache, xla_bridge

def state():
    owners = xla_bridge._backends, xla_bridge._backend_lock
    return jax.config.values, compilation_cache._cache, [sys.getrefcount(each) for each in owners]

def watched(function):
    def call(*args, **keys):
        callers.append(sys._getframe(1).f_globals["__name__"])
        return function(*args, **keys)
    return call

callers, (settings, *rest) = [], state()
os.register_at_fork, atexit.unregister = watched(os.register_at_fork), watched(atexit.unregister)
from strata_jax import *
assert settings.items() <= state()[0].items() and list(state()[1:]) == rest
assert not [name for name in callers if name.startswith(("strata_jax", "pallas_kernels"))], callers
jax.config.update("jax_num_cpu_devices", 3)  # it raises if a back end has started
"""


def test_one_file_has_the_private_names():
    files = [path for package in ("strata_jax", "pallas_kernels") for path in (ROOT / package).rglob("*.py")]
    assert [path.name for path in files if PRIVATE.search(path.read_text())] == ["jax_private.py"]


@pytest.mark.parametrize("program", [LIGHT, WHOLE], ids=["no JAX for the help", "JAX is left as it was"])
def test_importing_in_a_fresh_process(program):
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_type_checkers_see_the_names_that_are_imported_late():
    tree = ast.parse((ROOT / "strata_jax" / "__init__.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    typed = {name.asname: node.module for node in imports for name in node.names if name.asname}
    assert typed == {name: f"strata_jax.{module}" for name, module in strata_jax._MODULE_OF.items()}


@pytest.mark.newest
def test_this_jax_has_the_names_and_one_without_them_fails_soft(monkeypatch):
    import jax

    setting = {"jax_persistent_cache_min_compile_time_secs": 9.0}
    jax.devices()
    assert jax_private.thread_settings(setting) and jax_private.has_started()
    assert jax_private.coordinator() == (None, "")
    for module in ("config", "xla_bridge", "distributed"):
        monkeypatch.setitem(sys.modules, f"jax._src.{module}", None)
    assert jax_private.thread_settings(setting) == [] and not jax_private.has_started()
    with pytest.raises(StrataError, match="this version of JAX"):
        jax_private.coordinator()
