"""Pallas kernels for the cards that Triton refuses.

A kernel is compiled for a stand-in of sm_80 and retargeted, and the driver compiles that PTX for whichever card it
finds. Only this file uses XLA's dumps, its client and its internal call for PTX; `tests/test_gpu_compile.py` holds
them to each supported JAX.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.backend import get_compile_options
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.xla_client import DeviceList

from pallas_kernels import cards
from pallas_kernels.retarget import Refusal, retarget

OLDEST_FOR_TRITON = 80
_SHARED_BYTES = 48 << 10  # the most that Pascal gives to a program
_CACHE_VERSION = 2


class Kernel(NamedTuple):
    """As compiled for sm_80."""

    text: str
    shared_bytes: int


def _compile(lowered: jax.stages.Lowered, name: str, parameters: int) -> Kernel:
    with tempfile.TemporaryDirectory() as dump:
        # `lowered.compile()` might find it in JAX's cache and dump nothing, or hand it to the real card's client.
        stand_in = cards.device(OLDEST_FOR_TRITON)
        flags = {"xla_dump_to": dump, "xla_dump_emitter_re": "ptx"}
        options = get_compile_options(num_replicas=1, num_partitions=1, env_options_overrides=flags)
        stand_in.client.compile(
            lowered.compiler_ir(), executable_devices=DeviceList((stand_in,)), compile_options=options
        )
        texts = [path.read_text() for path in Path(dump).glob("*.ptx")]
        thunks = max(Path(dump).glob("*thunk_sequence*.txt")).read_text()
    (text,) = (text for text in texts if f".entry {name}" in text)
    shared_bytes = max(map(int, re.findall(r"(?:shmem_bytes=|shared_memory: )(\d+)", thunks)))
    if shared_bytes > _SHARED_BYTES:
        raise Refusal(f"{name} needs {shared_bytes} bytes of shared memory")
    if len(set(re.findall(rf"\b{name}\w*_param_\d+", text))) != parameters:
        raise Refusal(f"{name} does not take exactly its {parameters} buffers")
    return Kernel(text, shared_bytes)


def _digest(text: str, shared_bytes: int) -> str:
    return hashlib.sha256(f"{shared_bytes!r} {text!r}".encode()).hexdigest()


def _store(kernel: Kernel, path: Path) -> None:
    """In place, so that nothing is left beside it. What a full disk or a kill cuts short is a miss for `_stored`."""
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([*kernel, _digest(*kernel)]))


def _stored(path: Path) -> Kernel | None:
    with contextlib.suppress(OSError, ValueError, TypeError):  # absent, or damaged
        text, shared_bytes, digest = json.loads(path.read_text())
        if digest == _digest(text, shared_bytes):
            return Kernel(text, shared_bytes)
    return None


def _cached(call: Callable[..., Any], args: Sequence[Any], cache: Path | None) -> Kernel:
    lowered = cards.lower(OLDEST_FOR_TRITON, call, *args, keep_unused=True)
    # The call's settings hold Triton's IR, in which stacks that differ only in length look the same.
    (settings,) = re.findall(r"backend_config = (\{.*?num_warps = \d+)", lowered.as_text())
    key = hashlib.sha256(f"{_CACHE_VERSION} {jax.__version__} {settings}".encode()).hexdigest()
    kernel = _stored(cache / key) if cache else None
    if kernel:
        return kernel
    name = re.findall(r'\bname = "(\w+)"', settings)[-1]
    kernel = _compile(lowered, name, len(jax.tree.leaves((args, lowered.out_info))))
    if cache:
        _store(kernel, cache / key)
    return kernel


@functools.cache
def _compilers(prepare_thread: Callable[[], None] | None) -> ThreadPoolExecutor:
    """Their threads are also outside the caller's trace, mesh and default device."""
    return ThreadPoolExecutor(os.cpu_count(), "strata-ptx", prepare_thread)


def _call_ptx(
    *operands: Array, kernel: Future[Kernel], results: Any, grid: Any, warps: int, aliases: Any
) -> Any:
    """XLA passes the operands and then the results, as it does to a Triton kernel."""
    text, shared_bytes = kernel.result()
    x, y, z = (*grid, 1, 1)[:3]
    sizes = {
        "grid_x": x,
        "grid_y": y,
        "grid_z": z,
        "block_x": 32 * warps,
        "block_y": 1,
        "block_z": 1,
        "shared_mem_bytes": shared_bytes,
    }
    return jax.ffi.ffi_call("__gpu$xla.gpu.ptx", results, input_output_aliases=dict(aliases))(
        *operands,
        name=re.findall(r"\.entry (\w+)", text)[0],
        kernel_type="ptx",
        kernel_data=retarget(text, writes_inputs=bool(aliases)),
        **{key: np.int32(size) for key, size in sizes.items()},
    )


# Tracing only starts a kernel's compile and lowering waits for it, so a program's kernels compile side by side.
_launch_p = Primitive("ptx_call")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(
    lambda *_, results, **__: [jax.core.ShapedArray(r.shape, r.dtype) for r in results]
)
mlir.register_lowering(_launch_p, mlir.lower_fun(_call_ptx, multiple_results=True))


def launch(
    call: Callable[..., Any],
    args: Sequence[Any],
    out_shape: Any,
    *,
    grid: tuple[int, ...],
    warps: int,
    aliases: Mapping[int, int],
    cache: Path | None,
    prepare_thread: Callable[[], None] | None,
) -> Any:
    """In place of a `pallas_call` with these settings, under `jit`."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tuple(args))
    results, structure = jax.tree.flatten(out_shape)
    outputs = _launch_p.bind(
        *jax.tree.leaves(args),
        kernel=_compilers(prepare_thread).submit(_cached, call, shapes, cache),
        results=tuple(results),
        grid=grid,
        warps=warps,
        aliases=tuple(aliases.items()),
    )
    return jax.tree.unflatten(structure, outputs)
