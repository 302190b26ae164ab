"""The start-up check of the hand-over between a device and the host's experts."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats import FORMATS
from strata_jax.ops.host_experts import HostExperts, Route
from strata_jax.ops.linear import SwiGLU
from strata_jax.ops.native import NativeKernels
from strata_jax.ops.quantized import QuantizedArray


def hand_over_error(native: NativeKernels, route: Route) -> float:
    """Missed experts computed on the CPU, and copied to the device, against the same experts run directly."""
    rng, format = np.random.default_rng(0), FORMATS["F16"]
    gate, up, down = weights = rng.normal(0, 1 / 8, (3, 3, 64, 64)).astype(np.float16)
    stack = SwiGLU(*(QuantizedArray(weight.view(format.word), format) for weight in weights))
    x, ids = rng.standard_normal((8, 64), np.float32), rng.integers(-1, 3, (8, 2), np.int32)
    wanted = np.array([2, 0], np.int32)

    def run(host: HostExperts, x: Any, ids: Any, wanted: Any) -> Any:
        def on_device(x: Any) -> Any:
            return jnp.zeros((*ids.shape, 64)) * x[:, None]

        return host.compute(x, ids, on_device), host.fetch(x, wanted, on_device)[1]

    computed, fetched = jax.device_get(jax.jit(run)(HostExperts.of(stack, native, route), x, ids, wanted))
    if not all(np.array_equal(got.data, own.data[wanted]) for got, own in zip(fetched, stack, strict=True)):
        return math.inf
    gated, lifted = (np.einsum("td,tkfd->tkf", x, weight[ids]) for weight in (gate, up))
    want = (
        np.einsum("tkf,tkdf->tkd", gated / (1 + np.exp(-gated)) * lifted, down[ids]) * (ids >= 0)[..., None]
    )
    return float(np.abs(computed - want).max() / np.abs(want).max())
