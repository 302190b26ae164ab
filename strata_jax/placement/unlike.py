"""Cards of several kinds in one process. In places, JAX and XLA take the first card to stand for them all."""

from collections.abc import Sequence

import jax
import numpy as np

from pallas_kernels.backend import NEWEST_JAX
from strata_jax.base import compile_cache
from strata_jax.base.errors import StrataError
from strata_jax.placement.devices import Device

# From this JAX on, as far as we have tried, XLA compiles every program for the first card.
_FOR_THE_FIRST_CARD = (0, 11)
_WAY_OUT = "give each kind of card a process of its own, with CUDA_VISIBLE_DEVICES (docs/configuration.md)"


def _computes(device: Device) -> bool:
    """Whether XLA compiles for this card a program that it can run."""
    values = np.arange(256, dtype=np.float32)
    try:
        return np.array_equal(jax.jit(lambda x: 2 * x + 1)(jax.device_put(values, device)), 2 * values + 1)
    except jax.errors.JaxRuntimeError:
        return False


def _pair(device: Device, first: Device) -> str:
    return f"GPU {device.id} ({device.device_kind}) is unlike the first card ({first.device_kind})"


def check_shards(stages: Sequence[Sequence[Device]]) -> None:
    for stage in stages:
        if len(kinds := sorted({device.device_kind for device in stage})) > 1:
            raise StrataError(
                f"the shards of a stage must be cards of one kind, not {' and '.join(kinds)}; "
                "change devices or expert_shards"
            )


def check_generation(device: Device, first: Device) -> None:
    """Refuses a card for which this JAX would compile as for its process's first."""
    is_other_generation = device.compute_capability != first.compute_capability
    if is_other_generation and _FOR_THE_FIRST_CARD <= jax.__version_info__ <= NEWEST_JAX:
        raise StrataError(
            f"{_pair(device, first)}, for which jax {jax.__version__} would compile its programs; "
            f"install jax 0.10.2, or {_WAY_OUT}"
        )


def admit(stages: Sequence[Sequence[Device]]) -> None:
    """Prepare for the cards that are unlike this process's first, or refuse them. Call it before any compile."""
    check_shards(stages)
    if stages[0][0].platform == "cpu":
        return
    local = jax.local_devices(backend="gpu")
    first = local[0]
    others = [stage[0] for stage in stages if stage[0] in local and stage[0].device_kind != first.device_kind]
    for device in others:
        check_generation(device, first)
        # JAX's keys describe the first card, whichever card a program is for. Ours do not, so stages are still kept.
        compile_cache.turn_off()
        if not _computes(device):
            raise StrataError(f"{_pair(device, first)}, and XLA's programs fail on it; {_WAY_OUT}")
