"""Which Pallas kernels a case launches."""

import jax

from bench.gpu_programs import grids


def launches(case, kernels):
    """The run that follows reuses this trace."""
    traced = jax.jit(case.function, static_argnums=0).trace(kernels, *case.operands(kernels))
    return [name for name, _ in grids(traced.jaxpr)]
