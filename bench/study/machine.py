"""The machine that a study runs on: its hardware, its other GPU jobs, and its model files. Linux only."""

import ctypes
import hashlib
import mmap
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench import measure
from strata_jax import StrataError
from strata_jax.base.paths import user_path
from strata_jax.cpu.machine import usable_cores
from strata_jax.weights.locate import open_model, open_mtp
from strata_jax.weights.model_file import shard_names


def _nvidia_smi(query: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    done = subprocess.run(["nvidia-smi", query, "--format=csv,noheader"], capture_output=True, text=True)
    return [] if done.returncode else [line.strip() for line in done.stdout.splitlines() if line.strip()]


def hardware() -> dict[str, Any]:
    return {
        "cpu": measure.processor(),
        "cores": usable_cores(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE / 2**30),
        "gpus": _nvidia_smi("--query-gpu=name,memory.total,driver_version"),
    }


def refuse_other_gpu_jobs() -> None:
    if jobs := _nvidia_smi("--query-compute-apps=pid,process_name"):
        raise StrataError(f"another job is using a GPU ({jobs[0]}); run this again when it has ended")


def files_of(key: str, name: str) -> list[Path]:
    """What a config's `model`, `mtp` or `expert_profile` comes to on the disk."""
    path = user_path(name)
    if not path.is_file() or path.suffix.lower() in (".gguf", ".safetensors"):
        path = (open_mtp(name) if key == "mtp" else open_model(name)).path
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
    return [path.with_name(shard) for shard in shard_names(path.name)]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _cached_pages(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    pages = np.zeros(-(-len(data) // mmap.PAGESIZE), np.uint8)
    if ctypes.CDLL(None, use_errno=True).mincore(data.ctypes, ctypes.c_size_t(len(data)), pages.ctypes):
        raise OSError(ctypes.get_errno(), f"cannot read the page cache of {path}")
    return pages & 1


def prepare_page_cache(paths: Sequence[Path], condition: str) -> float:
    """Read the files or drop them from memory. Returns the share of their pages that is then cached."""
    paths = [path for path in paths if path.stat().st_size]
    for path in paths:
        with path.open("rb", buffering=0) as file:
            if condition == "cold":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while condition == "warm" and file.read(1 << 24):
                pass
    return round(float(np.concatenate(list(map(_cached_pages, paths))).mean()), 3)
