"""The start-up check of the hand-over between a device and the host's experts."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.formats import FORMATS
from strata_jax.ops.host_experts import HostExperts, Ids, Route, Slots
from strata_jax.ops.linear import GLU
from strata_jax.ops.native import NativeKernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import WINDOW

_EXPERTS, _USED, _WIDTH = 4, 3, 64


@jax.jit
def _hand_over(
    host: HostExperts, x: Float[Array, "T d"], missed: Ids, wanted: Int[Array, " places"]
) -> tuple[list[Slots], GLU | None]:
    """As a window does it, and as a prefill chunk does. The device's own experts give their input back."""

    def on_device(own: Ids) -> Slots:
        return own[..., None] * x[:, None]

    own = jnp.where(missed < 0, 1, 0)
    of_window = host.compute(x, missed, on_device, own)
    if host.route == "callback":  # which never fetches
        return [of_window], None
    of_chunk, fetched = host.compute_and_fetch(x, missed, wanted, on_device, own)
    return [of_window, of_chunk], fetched


def _error_on_random_experts(rng: np.random.Generator, native: NativeKernels, route: Route) -> float:
    def matrices(weights: np.ndarray) -> QuantizedArray:
        return QuantizedArray(weights.view(FORMATS["F16"].word), FORMATS["F16"])

    gate, up, down = rng.normal(0, _WIDTH**-0.5, (3, _EXPERTS, _WIDTH, _WIDTH)).astype(np.float16)
    stack = GLU(matrices(gate), matrices(up), matrices(down))
    x = rng.standard_normal((WINDOW, _WIDTH), np.float32)
    missed = rng.integers(-1, _EXPERTS, (WINDOW, _USED), np.int32)
    wanted = rng.permutation(_EXPERTS).astype(np.int32)

    results, fetched = jax.device_get(_hand_over(HostExperts.of(stack, native, route), x, missed, wanted))
    for got, weight in zip(fetched or (), stack, strict=False):
        if not np.array_equal(got.data, weight.data[wanted]):
            return math.inf
    gated, lifted = (np.einsum("td,tkfd->tkf", x, weight[missed]) for weight in (gate, up))
    computed = np.einsum("tkf,tkdf->tkd", gated / (1 + np.exp(-gated)) * lifted, down[missed])
    want = np.where(missed[..., None] < 0, x[:, None], computed)
    return float(np.abs(np.stack(results) - want).max() / np.abs(want).max())


def hand_over_error(native: NativeKernels, route: Route) -> float:
    """The relative error of missed experts that the CPU computes; infinite if a fetched one differs at all.

    There are two rounds, so that what the first leaves in the staging buffers is wrong for the second.
    """
    rng = np.random.default_rng(0)
    return float(np.max([_error_on_random_experts(rng, native, route) for _ in range(2)]))
