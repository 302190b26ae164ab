"""How the programs of a stage are compiled."""

from collections.abc import Callable
from typing import Any

import jax

from strata_jax.ops.kernels import Kernels

# XLA's own threads would fight the native pool for the cores.
_CPU_OPTIONS = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
}
# XLA would time several kernels for each sum or product and keep the fastest, so two compiles could round differently.
# Untimed, cuBLAS chooses its tiles better than XLA's own products do.
_CARD_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def jit_for(kernels: Kernels, function: Callable[..., Any], **options: Any) -> Any:
    options["compiler_options"] = _CPU_OPTIONS if kernels.name == "native" else _CARD_OPTIONS
    if kernels.cache:
        from strata_jax.decoding.kept import KeptProgram  # here, so that a CPU run needs none of its imports

        return KeptProgram(kernels.cache, function, **options)
    return jax.jit(function, **options)
