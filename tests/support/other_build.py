"""Runs pytest on some instruction sets, with the native libraries of a folder in place of the installed ones.

Usage: `python -m tests.support.other_build FOLDER "SET..." ARGUMENT...`.
"""

import sys
from pathlib import Path

import pytest

from strata_jax.kernels.native import library

if __name__ == "__main__":
    folder, sets, installed = Path(sys.argv[1]), sys.argv[2].split(), library._path
    library._path = lambda name: next(folder.glob(f"_{name}.so"), None) or installed(name)
    library.available = lambda: sets
    status = pytest.main(["-q", "-x", "-s", "-p", "no:cacheprovider", *sys.argv[3:]])
    mapped = Path("/proc/self/maps").read_text()
    assert all(str(built) in mapped for built in folder.glob("*.so")), "a library of the folder was not used"
    sys.exit(status)
