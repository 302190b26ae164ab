"""XLA's real GPU compiler, with no GPU: for registers, spills, memory and launches, never for speed."""

import dataclasses
import functools
import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from jax.extend.mlir import ir

from pallas_kernels.backend import NEWEST_JAX_FOR_CUDA_12, OLDEST_FOR_CUDA_13
from pallas_kernels.quant.layouts import planes_shape
from strata_jax.base.errors import StrataError
from strata_jax.kernels.gpu.operands import Planes
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import QuantizedArray, is_quantized

# By compute capability: the card, its multiprocessors, their threads, and shared memory for a block.
CARDS = {
    61: ("Tesla P4", 20, 2048, 49152),
    75: ("Tesla T4", 40, 1024, 65536),
    80: ("NVIDIA A100", 108, 2048, 166912),
    86: ("NVIDIA GeForce RTX 3090", 82, 1536, 101376),
    89: ("NVIDIA GeForce RTX 4090", 128, 1536, 101376),
    90: ("NVIDIA H100 80GB HBM3", 132, 2048, 232448),
    120: ("NVIDIA GeForce RTX 5090", 170, 1536, 101376),
}


class Usage(NamedTuple):
    registers: int
    spilled: int  # bytes
    cubin: bytes


@dataclasses.dataclass(frozen=True)
class Compiled:
    executable: Any
    kernels: list[tuple[str, Usage]]
    thunks: list[str]  # the launch sequence; what is indented is inside a CUDA graph or a loop
    pallas_ptx: set[str]  # which it carries for the driver to compile


def cuda_version() -> int | None:
    """The CUDA version of JAX's plugin, if one is installed."""
    return next((n for n in (12, 13) if importlib.util.find_spec(f"jax_cuda{n}_plugin")), None)


def use_plugin_as_compiler() -> None:
    """Keep JAX to the CPU before it starts, or the plugin looks for a driver and fails to load."""
    if not cuda_version():
        cuda, tools = 12, "nvidia-cuda-nvcc-cu12 nvidia-cuda-nvrtc-cu12"
        if jax.__version_info__ > NEWEST_JAX_FOR_CUDA_12:
            cuda, tools = 13, "nvidia-cuda-nvcc nvidia-nvvm nvidia-cuda-nvrtc"
        raise StrataError(
            f"this needs XLA's GPU compiler: pip install --no-deps {tools} nvidia-cuda-nvdisasm "
            f"jax-cuda{cuda}-plugin=={jax.__version__} jax-cuda{cuda}-pjrt=={jax.__version__}"
        )
    jax.config.update("jax_platforms", "cpu")


def can_compile_for(capability: int) -> bool:
    return cuda_version() == 12 or capability >= OLDEST_FOR_CUDA_13


@functools.cache
def _stand_in(capability: int) -> Any:
    """A device to compile for, with no driver. Its bandwidth, clock, cache and memory are not the real card's."""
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
    topology = topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x1")
    return topology.devices[0]


def lower(capability: int, function: Any, *args: Any, **jit_options: Any) -> jax.stages.Lowered:
    """Lower a function for a card. The arguments need only shapes and dtypes."""
    mesh = jax.sharding.Mesh([_stand_in(capability)], "card")
    where = jax.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), args)
    return jax.jit(function, **jit_options).lower(*shapes)


def in_planes(tree: Any) -> Any:
    """The tree with the shapes that its matrices have on a card."""

    def shaped(weight: QuantizedArray) -> Planes:
        *lead, height, width = weight.shape
        words = jax.ShapeDtypeStruct((*lead, *planes_shape(weight.format, height, width)), "int32")
        return Planes(words, weight.format, height, width)

    return jax.tree.map(lambda leaf: shaped(leaf) if is_quantized(leaf) else leaf, tree, is_leaf=is_quantized)


def _tool(name: str) -> Path:
    import nvidia

    found = [path for root in nvidia.__path__ for path in Path(root).glob(f"*/bin/{name}")]
    return max(found, key=lambda path: "cuda_nvcc" in path.parts)  # CUDA 13's ptxas has dropped Pascal


def assemble(ptx: str, capability: int) -> dict[str, Usage]:
    """Assemble PTX as the driver does on that card. ptxas refuses any instruction that the card lacks."""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        source.write_text(ptx)
        target = f"sm_{capability}"
        if f".target {target}a" in ptx:  # it uses what only that very card has
            target += "a"
        done = subprocess.run(
            [_tool("ptxas"), "-v", "-arch", target, source, "-o", cubin], capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(done.stderr)
        found = re.findall(
            r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers",
            done.stderr,
            re.DOTALL,
        )
        return {
            name: Usage(int(registers), int(spilled), cubin.read_bytes())
            for name, spilled, registers in found
        }


def disassemble(usage: Usage) -> str:
    """The listing of a kernel for sm_75 or later."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(usage.cubin)
        cubin.flush()
        return subprocess.check_output([_tool("nvdisasm"), "-c", cubin.name], text=True)


def _pallas_ptx(lowered: jax.stages.Lowered) -> set[str]:
    texts = set()

    def visit(op: Any) -> Any:
        if "mhlo.backend_config" in op.attributes:
            settings = ir.DictAttr(op.attributes["mhlo.backend_config"])
            if "kernel_data" in settings:
                texts.add(ir.StringAttr(settings["kernel_data"]).value)
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    module.operation.walk(visit)
    return texts


def _compile_anew(lowered: jax.stages.Lowered, **options: Any) -> Any:
    cached = jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        return lowered.compile(dict(options))
    finally:
        jax.config.update("jax_enable_compilation_cache", cached)


def compile_for(
    capability: int, function: Callable[..., Any], *args: Any, inspect: bool = True, **jit_options: Any
) -> Compiled:
    """Compile for a card, from shapes and dtypes. Without `inspect`, there are no kernels or thunks to read."""
    if not can_compile_for(capability):
        raise StrataError(f"CUDA 13 cannot compile for sm_{capability}; use JAX's plugin for CUDA 12")
    lowered = lower(capability, lambda *args: function(*args), *args, **jit_options)
    pallas_ptx = _pallas_ptx(lowered)
    options = Kernels().compiler_options | {"xla_gpu_cuda_data_dir": str(_tool("ptxas").parents[1])}
    if not inspect:
        return Compiled(_compile_anew(lowered, **options), kernels=[], thunks=[], pallas_ptx=pallas_ptx)
    with tempfile.TemporaryDirectory() as dump:
        executable = _compile_anew(lowered, xla_dump_to=dump, xla_dump_emitter_re="ptx", **options)
        texts = {path.read_text() for path in Path(dump).glob("*.ptx")} | pallas_ptx
        thunks = max(Path(dump).glob("*thunk_sequence*.txt")).read_text().splitlines()
    kernels = [
        item for text in sorted(texts) if ".entry" in text for item in assemble(text, capability).items()
    ]
    return Compiled(executable, kernels, thunks, pallas_ptx)
