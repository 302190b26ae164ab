"""The start-up checks of the ways in which a card's missed experts reach the CPU.

Each has two rounds, so that what the first leaves in the host's buffers is wrong for the second.
"""

import contextlib
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.kernels.checks import first_rows, normal, relative_error
from strata_jax.kernels.experts import Experts, HostExperts, Ids, Route, Slots
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.mailbox import Mailbox, door_to
from strata_jax.kernels.native.kernels import NativeKernels
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.rows import WINDOW

_EXPERTS, _USED, _WIDTH = 4, 3, 64
_ROUNDS = 2
_POLLS = 1 << 21  # each crosses the bus, so they take seconds


def _random_layer(
    seed: int,
) -> tuple[GLU, Float[np.ndarray, "T d"], Int[np.ndarray, "T k"], Float[np.ndarray, "T k d"]]:
    """Make experts, rows and their choices, and work out each slot's result."""
    rng = np.random.default_rng(seed)
    gate, up, down = rng.normal(0, _WIDTH**-0.5, (3, _EXPERTS, _WIDTH, _WIDTH)).astype(np.float16)
    stack = GLU(QuantizedArray.of_floats(gate), QuantizedArray.of_floats(up), QuantizedArray.of_floats(down))
    x, ids = normal(rng, WINDOW, _WIDTH), rng.integers(-1, _EXPERTS, (WINDOW, _USED), np.int32)
    gated, lifted = (np.einsum("td,tkfd->tkf", x, weight[ids]) for weight in (gate, up))
    each = np.einsum("tkf,tkdf->tkd", gated / (1 + np.exp(-gated)) * lifted, down[ids])
    return stack, x, ids, np.where(ids[..., None] < 0, 0, each)


@jax.jit
def _hand_over(host: HostExperts, x: Float[Array, "T d"], missed: Ids) -> tuple[Slots, GLU | None]:
    """Have the experts computed, and then uploaded. The device's own give their input back."""

    def on_device(own: Ids) -> Slots:
        return own[..., None] * x[:, None]

    own = jnp.where(missed < 0, 1, 0)
    computed = host.compute(x, missed, on_device, own)
    if host.route == "callback":  # which never fetches
        return computed, None
    _, fetched, table = host.compute_or_fetch(x, missed, on_device, own, experts=_EXPERTS, room=_EXPERTS)
    return computed, fetched.take(table)


def hand_over_error(native: NativeKernels, route: Route) -> float:
    """Return the relative error of missed experts that the CPU computes; infinite if a fetched one differs at all."""
    errors = []
    for stack, x, missed, each in map(_random_layer, range(_ROUNDS)):
        computed, fetched = jax.device_get(
            _hand_over(HostExperts.of(stack, native, route, is_exact=False), x, missed)
        )
        if fetched and not jax.tree.all(jax.tree.map(np.array_equal, fetched, stack)):
            return math.inf
        errors.append(relative_error(computed, np.where(missed[..., None] < 0, x[:, None], each)))
    return float(np.max(errors))


def mailbox_error(kernels: Kernels, native: NativeKernels, mailbox_of: Callable[[int], Mailbox]) -> float:
    """Return the relative error of a window that posts all its experts. `mailbox_of` opens one of so many words."""
    run = jax.jit(Experts.__call__, static_argnums=5)
    errors, weights = [], np.ones((WINDOW, _USED), np.float32)
    with contextlib.closing(mailbox_of(kernels.mailbox_words(WINDOW, _USED, _WIDTH))) as mailbox:
        for stack, x, ids, each in map(_random_layer, range(_ROUNDS)):
            host = HostExperts.of(stack, native, "driver").replace(mailbox=door_to(mailbox.memory, _POLLS))
            layer = Experts(None, np.full(_EXPERTS, -1, np.int32), host)
            got = np.asarray(run(layer, x, ids, weights, first_rows(WINDOW, WINDOW), kernels))
            errors.append(relative_error(got, each.sum(axis=1)))
    return float(np.max(errors))
