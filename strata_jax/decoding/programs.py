"""How the programs of a stage are compiled."""

from collections.abc import Callable
from typing import Any

import jax

from strata_jax.ops.kernels import Kernels


def jit_for(kernels: Kernels, function: Callable[..., Any], donate_argnums: int | None = None) -> Any:
    options: dict[str, Any] = {"donate_argnums": donate_argnums, "compiler_options": kernels.compiler_options}
    if kernels.cache:
        from strata_jax.decoding.kept import KeptProgram  # here, so that a CPU run needs none of its imports

        return KeptProgram(kernels.cache, function, **options)
    return jax.jit(function, **options)
