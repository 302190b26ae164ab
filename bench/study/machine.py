"""The machine that a study runs on: its hardware, and its other GPU jobs. Linux only."""

import mmap
import os
import shutil
import subprocess
from typing import Any

from bench import measure
from strata_jax import StrataError
from strata_jax.base.machine import usable_cores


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
