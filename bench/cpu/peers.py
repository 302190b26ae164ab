"""ik_llama.cpp, through its `llama-bench`, which feeds it random tokens."""

import json
import shutil
import subprocess
from collections.abc import Sequence

from strata_jax import StrataError

# Each is tried with and without its run-time repacking.
SETTINGS = [
    ["-fa", "1"],
    ["-fa", "0"],
    ["-fa", "1", "-ctk", "q8_0", "-ctv", "q8_0"],
    ["-fa", "1", "-mqkv", "1", "-muge", "1"],
]


class CannotRun(StrataError):
    """It lacks the model's architecture, or fails with a setting."""


def find(program: str) -> str:
    path = shutil.which(program)
    if not path:
        raise StrataError(
            f"{program} is not a program; --ik_bench takes the path of ik_llama.cpp's llama-bench"
        )
    return path


def rates(
    program: str, model: str, flags: Sequence[str], *, threads: int, prompt: int, decode: int
) -> tuple[float, float]:
    """Prefill and decode in tok/s, after a short prompt that brings the weights in."""
    sizes = ["-t", str(threads), "-p", f"64,{prompt}", "-n", "0", "-gp", f"{prompt},{decode}", "-r", "1"]
    done = subprocess.run(
        [program, "-m", model, *sizes, *flags, "-o", "json"], capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise CannotRun(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
    try:
        start = done.stdout.index("[\n")  # repacking prints a line first
        _, prefill, decoding = json.loads(done.stdout[start:])
        return prefill["avg_ts"], decoding["avg_ts"]
    except (ValueError, KeyError, TypeError):
        raise StrataError(f"{program} did not answer as ik_llama.cpp's llama-bench does") from None
