"""Launching a kernel on a card, through XLA's call for PTX.

A kernel is known by its fingerprint, so one that was compiled before, here or by an earlier process, is not traced.
"""

import dataclasses
import functools
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from pallas_kernels.backend import nvrtc
from pallas_kernels.backend.translate import Call, generalized, translate
from pallas_kernels.fingerprint import fingerprint

# It is internal to XLA, so `tests/system/test_gpu_compile.py` holds it to each supported JAX.
_CALL = "__gpu$xla.gpu.ptx"

_compiled: dict[str, Future[str]] = {}
_translating = threading.Lock()  # so that two stages do not both translate a kernel that they share


class Cache(Protocol):
    """A store of compiled kernels that outlasts the process. It must forget all when their source changes."""

    def get(self, key: str) -> bytes | None: ...
    def put(self, key: str, value: bytes) -> None: ...


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "strata-nvrtc")


def _lower(
    context: Any,
    *operands: Any,
    name: str,
    ptx: Future[str],
    grid: Any,
    threads: int,
    aliases: Any,
    results: Any,
) -> Any:
    """XLA passes the operands and then the results."""
    sizes = {f"grid_{axis}": size for axis, size in zip("xyz", grid, strict=True)}
    sizes |= {"block_x": threads, "block_y": 1, "block_z": 1, "shared_mem_bytes": 0}
    settings = {key: np.int32(size) for key, size in sizes.items()}
    rule = jax.ffi.ffi_lowering(_CALL, operand_output_aliases=dict(aliases))
    return rule(context, *operands, name=name, kernel_type="ptx", kernel_data=ptx.result(), **settings)


# Tracing only starts NVRTC and lowering waits for it, so a program's kernels compile side by side.
ptx_call_p = Primitive("ptx_call")
ptx_call_p.multiple_results = True
ptx_call_p.def_abstract_eval(lambda *_, results, **__: [jax.core.ShapedArray(*each) for each in results])
mlir.register_lowering(ptx_call_p, _lower)


@dataclasses.dataclass(frozen=True)
class Card:
    """Runs kernels under `jit`, on whichever card the program is for."""

    cache: Cache | None = None

    def _compile(self, key: str, source: str, call: Call) -> str:
        ptx = nvrtc.to_ptx(source, tensor_cores=call.tensor_cores)
        if self.cache:
            self.cache.put(key, ptx.encode())
        return ptx

    def _ptx(self, call: Call, shapes: Sequence[Any]) -> Future[str]:
        key = fingerprint("kernel", call, shapes, nvrtc.version())
        with _translating:
            if key not in _compiled:
                if stored := self.cache and self.cache.get(key):
                    _compiled[key] = _compilers().submit(stored.decode)
                else:
                    _compiled[key] = _compilers().submit(self._compile, key, translate(call, shapes), call)
            return _compiled[key]

    def __call__(self, call: Call, args: Sequence[Any]) -> Any:
        results, structure = jax.tree.flatten(call.out_shape)
        outputs = ptx_call_p.bind(
            *jax.tree.leaves(args),
            name=call.name,
            ptx=self._ptx(*generalized(call, args)),
            grid=call.blocks,
            threads=call.threads,
            aliases=tuple(call.aliases.items()),
            results=tuple((result.shape, result.dtype) for result in results),
        )
        return jax.tree.unflatten(structure, outputs)
