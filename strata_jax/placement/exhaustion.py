"""Running out of memory, as one line that names the setting to lower."""

import contextlib
import re
import traceback
from collections.abc import Iterator

import jax

from strata_jax.base.config import Config
from strata_jax.base.errors import StrataError
from strata_jax.base.sizes import format_size
from strata_jax.placement.memory_plan import Plan
from strata_jax.placement.startup import FRACTION

# XLA's status alone does not tell: RESOURCE_EXHAUSTED is also for a kernel with too much shared memory.
_PINNED = re.compile(r"failed to allocate .*pinned host", re.IGNORECASE)
_BESIDE_THE_POOL = re.compile(
    r"CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED|ran out of memory trying to instantiate"
)
_IN_THE_POOL = re.compile(r"out of memory|failed to allocate request", re.IGNORECASE)


def _remedy(config: Config, plan: Plan) -> str:
    """A smaller context is no help while `expert_cache: auto` gives the room to more experts."""
    if not plan.resident_experts or plan.stages[0].budget is None:
        return "lower context or prefill_chunk"
    if config.expert_cache != "auto":
        return "lower expert_cache, context or prefill_chunk"
    totals = ", ".join(format_size(stage.total) for stage in plan.stages)
    return f"lower device_memory below what was planned ({totals})"


def _explain(message: str, config: Config, plan: Plan) -> str | None:
    if _PINNED.search(message):
        return "the host ran out of pinned memory; lower prefill_chunk or repack, or free some RAM"
    if _BESIDE_THE_POOL.search(message):
        return f"CUDA ran out of memory beside JAX's pool; lower the variable {FRACTION}, to 0.85 say"
    if _IN_THE_POOL.search(message):
        return f"a device ran out of memory; {_remedy(config, plan)}"
    return None


@contextlib.contextmanager
def explained(config: Config, plan: Plan) -> Iterator[None]:
    try:
        yield
    except StrataError:
        raise
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)
        raise StrataError("the host ran out of memory; lower context, slots or prefill_chunk") from error
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # jaxlib's fast dispatch raises the second
        if (line := _explain(str(error), config, plan)) is None:
            raise
        # A notebook keeps the last traceback, and with it the arrays that a second try needs the room of.
        traceback.clear_frames(error.__traceback__)
        raise StrataError(line) from error
