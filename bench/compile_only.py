"""XLA's real GPU compiler, with no GPU: for registers, spills, memory and launches, never for speed.

It needs, installed with --no-deps: jax-cuda12-plugin and jax-cuda12-pjrt of JAX's own version, and
nvidia-cuda-nvcc-cu12. Set JAX_PLATFORMS=cpu, so that the plugin is loaded as a compiler only.
"""

import dataclasses
import functools
import importlib
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

# By compute capability: the card, its multiprocessors, their threads, and shared memory for a block.
CARDS = {
    61: ("Tesla P4", 20, 2048, 49152),
    80: ("NVIDIA A100", 108, 2048, 166912),
    86: ("NVIDIA GeForce RTX 3090", 82, 1536, 101376),
    89: ("NVIDIA GeForce RTX 4090", 128, 1536, 101376),
    90: ("NVIDIA H100 80GB HBM3", 132, 2048, 232448),
    120: ("NVIDIA GeForce RTX 5090", 170, 1536, 101376),
}


@dataclasses.dataclass(frozen=True)
class Compiled:
    executable: Any
    kernels: dict[str, tuple[int, int]]  # registers, and bytes spilled
    thunks: list[str]  # the launch sequence; what is indented is inside a CUDA graph or a loop

    @property
    def memory(self) -> tuple[int, int]:
        """Bytes in all, and of temporaries."""
        m = self.executable.memory_analysis()
        return (
            m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes + m.temp_size_in_bytes,
            m.temp_size_in_bytes,
        )


@functools.cache
def device(capability: int) -> Any:
    """Its bandwidth, clock, cache and memory size are stand-ins."""
    name, cores, threads, shared = CARDS[capability]
    features = "ACCELERATED_FEATURES" if capability >= 90 else "NONE"
    description = f"""
      platform_name: "CUDA"  device_description_str: "{name}"
      dnn_version_info {{ major: 9 minor: 10 }}  runtime_version {{ major: 12 minor: 9 }}
      gpu_device_info {{
        cuda_compute_capability {{ major: {capability // 10} minor: {capability % 10} feature_extension: {features} }}
        driver_version: "12.9.0"  runtime_version: "12.9.0"
        core_count: {cores}  fpus_per_core: 128  threads_per_core_limit: {threads}
        threads_per_warp: 32  threads_per_block_limit: 1024  shared_memory_per_block: 49152
        shared_memory_per_block_optin: {shared}  shared_memory_per_core: {shared + 1024}
        registers_per_core_limit: 65536  registers_per_block_limit: 65536
        block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        memory_bandwidth: 900000000000  clock_rate_ghz: 1.7
        l2_cache_size: 6291456  device_memory_size: 25769803776
      }}"""
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x1").devices[
        0
    ]


def _assemble(ptx: Path) -> dict[str, tuple[int, int]]:
    if not (
        target := re.search(r"\.target (sm_\w+)", ptx.read_text())
    ):  # JAX 0.10 also dumps an empty module
        return {}
    ptxas = Path(next(iter(importlib.import_module("nvidia.cuda_nvcc").__path__))) / "bin" / "ptxas"
    command = [str(part) for part in (ptxas, "-v", "-arch", target[1], ptx, "-o", ptx.with_suffix(".cubin"))]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    found = re.findall(
        r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", log, re.DOTALL
    )
    return {name: (int(registers), int(spilled)) for name, spilled, registers in found}


def compile_for(
    capability: int, function: Callable[..., Any], *args: Any, inspect: bool = True, **jit_options: Any
) -> Compiled:
    """The arguments need only shapes and dtypes. Without `inspect`, there are no kernels or thunks to read."""
    where = jax.NamedSharding(jax.sharding.Mesh([device(capability)], "gpu"), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), args)
    cached = jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        with jax.default_device(device(capability)), tempfile.TemporaryDirectory() as dump:  # Pallas's target
            lowered = jax.jit(lambda *args: function(*args), **jit_options).lower(*shapes)
            executable = lowered.compile(
                {"xla_dump_to": dump, "xla_dump_emitter_re": "ptx"} if inspect else {}
            )
            kernels = {name: use for ptx in Path(dump).glob("*.ptx") for name, use in _assemble(ptx).items()}
            thunks = max(Path(dump).glob("*thunk_sequence*.txt"), default=None)
            return Compiled(executable, kernels, thunks.read_text().splitlines() if thunks else [])
    finally:
        jax.config.update("jax_enable_compilation_cache", cached)
