"""What does not fit, as one line that names the setting to lower."""

from collections.abc import Mapping, Sequence

from strata_jax.base.errors import StrataError
from strata_jax.base.sizes import format_size
from strata_jax.placement.memory_plan import StagePlan

IN_RAM = ("kv", "recurrent", "scratch", "buffers")  # of a stage on the CPU; the rest is mapped


class DoesNotFit(StrataError):
    """The message says what is short and then, after a semicolon, what to change."""

    @property
    def shortfall(self) -> str:
        return str(self).rpartition("; ")[0]


def check_ram(stages: Sequence[StagePlan], slots: int, available: int) -> None:
    """For stages on this host's CPU. Their weights are mapped, and may exceed RAM; their state may not.

    The system would grant too much, and end the process once it was used.
    """
    sizes = {kind: sum(stage.bytes[kind] for stage in stages) for kind in IN_RAM}
    if sum(sizes.values()) > available:
        setting = _largest(_savings(sizes, slots))
        needed = f"{format_size(sum(sizes.values()))} of RAM ({_itemized(sizes)})"
        raise DoesNotFit(f"the CPU needs {needed} but has {format_size(available)} free; lower {setting}")


def stage_refusal(index: int, sizes: Mapping[str, int], budget: int, slots: int) -> DoesNotFit:
    total, savings = sum(sizes.values()), _savings(sizes, slots)
    if sum(savings.values()) <= total - budget:
        advice = "add devices, change split or raise device_memory"
    elif savings["expert_cache"] >= total - budget:
        advice = "lower expert_cache"
    else:
        advice = f"lower {_largest(savings)}"
    return DoesNotFit(
        f"stage {index} needs {format_size(total)} ({_itemized(sizes)}) but has {format_size(budget)}; {advice}"
    )


def _savings(sizes: Mapping[str, int], slots: int) -> dict[str, int]:
    """The most bytes that lowering each setting could save."""
    return {
        "expert_cache": sizes.get("experts", 0),
        "context": sizes["kv"],
        "slots": sizes["recurrent"] - sizes["recurrent"] // slots,
        "prefill_chunk": sizes["scratch"] + sizes["buffers"],
    }


def _largest(savings: Mapping[str, int]) -> str:
    return max(savings, key=savings.__getitem__)


def _itemized(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{kind} {format_size(size)}" for kind, size in sizes.items() if size)
