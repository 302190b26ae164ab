"""The files and interpreters that a plan names, and those files' share of Linux's page cache."""

import ctypes
import hashlib
import mmap
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.study.plan import Plan
from strata_jax import ExpertProfile, StrataError
from strata_jax.base.files import user_path
from strata_jax.base.notices import say
from strata_jax.weights.locate import find_model, find_mtp
from strata_jax.weights.model_file import shard_names
from strata_jax.weights.outline import Found

_READ_BYTES = 1 << 24


def interpreters(plan: Plan) -> list[str]:
    pythons = [os.path.expanduser(keys["python"]) for keys in plan.arms.values() if "python" in keys]
    if missing := [python for python in pythons if not shutil.which(python)]:
        raise StrataError(f"there is no interpreter {missing[0]}")
    return pythons


def _find(key: str, name: str) -> Found:
    return find_mtp(name) if key == "mtp" else find_model(name)


def files_of(key: str, name: str) -> list[Path]:
    """What a config's `model`, `mtp` or `expert_profile` comes to on the disk."""
    path = user_path(name)
    if not path.is_file() or path.suffix.lower() in (".gguf", ".safetensors"):
        path = _find(key, name).open().path
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
    return [path.with_name(shard) for shard in shard_names(path.name)]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check(plan: Plan) -> None:
    """Raise unless all that the plan names exists. Of a model, only the headers are read."""
    interpreters(plan)
    for key, name in plan.files():
        if key == "expert_profile":
            ExpertProfile.read(name)
            continue
        for need in _find(key, name).outline().disk:
            say(f"{name} still needs {need.size / 1e9:.2f} GB for its {need.purpose}")


def _cached_pages(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    pages = np.zeros(-(-len(data) // mmap.PAGESIZE), np.uint8)
    if ctypes.CDLL(None, use_errno=True).mincore(data.ctypes, ctypes.c_size_t(len(data)), pages.ctypes):
        raise OSError(ctypes.get_errno(), f"cannot read the page cache of {path}")
    return pages & 1  # the other bits are undefined


def prepare_page_cache(paths: Sequence[Path], condition: str) -> float:
    """Read the files or drop them from memory. Returns the share of their pages that is then cached."""
    paths = [path for path in paths if path.stat().st_size]  # an empty file cannot be mapped
    for path in paths:
        with path.open("rb", buffering=0) as file:
            if condition == "cold":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            elif condition == "warm":
                while file.read(_READ_BYTES):
                    pass
    cached = np.concatenate([_cached_pages(path) for path in paths])
    return round(float(cached.mean()), 3)
