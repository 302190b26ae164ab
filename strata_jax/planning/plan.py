"""The finished memory plan, and the one-line errors for a model that does not fit."""

import contextlib
import dataclasses
import hashlib
import json
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import jax

from strata_jax.base.display import format_size, table
from strata_jax.base.errors import StrataError
from strata_jax.config import Config
from strata_jax.models.state import Capacity
from strata_jax.planning.startup import FRACTION

_KINDS = ("dense", "kv", "recurrent", "scratch", "buffers", "drafter", "experts")  # of a stage's bytes
IN_RAM = ("kv", "recurrent", "scratch", "buffers")  # of a stage on the CPU; the rest is mapped


@dataclasses.dataclass(frozen=True, kw_only=True)
class StagePlan:
    """One stage's layers, and the memory that they take."""

    layers: range
    budget: int | None  # of each of its devices; None on a CPU that reads the mapped file
    bytes: dict[str, int]  # on each of its devices, by kind
    resident: tuple[tuple[int, ...], ...]  # each layer's experts, in slot order
    experts: int
    host_kv_bytes: int = 0  # of pinned RAM, for its sparse layers' KV

    @property
    def total(self) -> int:
        return sum(self.bytes.values())

    @property
    def resident_experts(self) -> int:
        return sum(map(len, self.resident))


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Which layers and experts each stage holds, and the memory that they take. Printing it gives a table."""

    stages: tuple[StagePlan, ...]
    capacity: Capacity
    page_bytes: int  # in all the stages together
    slot_bytes: int

    @property
    def slots(self) -> int:
        return self.capacity.slots

    @property
    def kv_tokens(self) -> int:
        """How many tokens the KV pages hold, for all the sequences together."""
        return self.capacity.pages * self.capacity.page

    @property
    def kv_resident(self) -> int | Literal["all"]:
        """How many positions of a sparse layer's KV stay on its device."""
        return self.capacity.resident or "all"

    @property
    def host_kv_bytes(self) -> int:
        """The pinned RAM that holds the sparse layers' KV, in all the stages together."""
        return sum(stage.host_kv_bytes for stage in self.stages)

    @property
    def split(self) -> list[int]:
        return [stage.layers.start for stage in self.stages[1:]]

    @property
    def experts(self) -> int:
        return sum(stage.experts for stage in self.stages)

    @property
    def resident_experts(self) -> int:
        return sum(stage.resident_experts for stage in self.stages)

    @property
    def resident_hash(self) -> str:
        """A hash that is equal for two plans exactly when the same experts are resident."""
        layers = [sorted(layer) for stage in self.stages for layer in stage.resident]
        return hashlib.sha256(json.dumps(layers).encode()).hexdigest()[:16]

    def to_dict(self) -> dict[str, Any]:
        stages = [
            {
                "layers": [stage.layers.start, stage.layers.stop],
                "budget": stage.budget,
                "total": stage.total,
                "bytes": stage.bytes,
                "host_kv_bytes": stage.host_kv_bytes,
                "resident_experts": stage.resident_experts,
                "experts": stage.experts,
            }
            for stage in self.stages
        ]
        return {
            "split": self.split,
            "slots": self.slots,
            "kv_tokens": self.kv_tokens,
            "kv_resident": self.kv_resident,
            "host_kv_bytes": self.host_kv_bytes,
            "resident_experts": self.resident_experts,
            "experts": self.experts,
            "resident_hash": self.resident_hash,
            "stages": stages,
        }

    def plot(self, ax: Any = None) -> Any:
        """Draw each stage's memory as a stacked bar, on `ax` if given, and return the Matplotlib figure."""
        from strata_jax.base import plots

        return plots.stacked_bars(
            [f"layers {stage.layers[0]}-{stage.layers[-1]}" for stage in self.stages],
            {kind: [stage.bytes[kind] / 2**30 for stage in self.stages] for kind in _KINDS},
            [stage.budget and stage.budget / 2**30 for stage in self.stages],
            ax,
        )

    def _rows(self) -> list[list[str]]:
        columns = [
            [
                f"stage {i}",
                f"{stage.layers[0]}-{stage.layers[-1]}",
                *(format_size(stage.bytes[kind]) for kind in _KINDS),
                format_size(stage.total),
                "mapped" if stage.budget is None else format_size(stage.budget),
                f"{stage.resident_experts} of {stage.experts}",
            ]
            for i, stage in enumerate(self.stages)
        ]
        names = ["", "layers", *_KINDS, "total", "budget", "resident"]
        rows = [list(row) for row in zip(names, *columns, strict=True)]
        if self.host_kv_bytes:
            rows.append(["kv in RAM", *(format_size(stage.host_kv_bytes) for stage in self.stages)])
        return rows

    def __repr__(self) -> str:
        lines = [f"{name:<10}" + "".join(f"{cell:>16}" for cell in cells) for name, *cells in self._rows()]
        summary = f"{self.resident_experts} of {self.experts} experts are resident (set {self.resident_hash})"
        pages = f"{self.slots} slot(s) share pages for {self.kv_tokens} tokens"
        if self.host_kv_bytes:
            pages += f", of which a sparse layer keeps {self.kv_resident} on its GPU"
        return "\n".join([*lines, pages, summary])

    def _repr_html_(self) -> str:
        return table(self._rows())


class DoesNotFit(StrataError):
    """A model does not fit. The message says what is short and then, after a semicolon, what to change."""

    @property
    def shortfall(self) -> str:
        return str(self).rpartition("; ")[0]


def check_ram(stages: Sequence[StagePlan], slots: int, available: int) -> None:
    """Refuse stages on this host's CPU whose state exceeds RAM. Their weights are mapped, and may exceed it.

    The system would grant too much, and end the process once it was used.
    """
    sizes = {kind: sum(stage.bytes[kind] for stage in stages) for kind in IN_RAM}
    if sum(sizes.values()) > available:
        setting = _largest(_savings(sizes, slots))
        needed = f"{format_size(sum(sizes.values()))} of RAM ({_itemized(sizes)})"
        raise DoesNotFit(f"the CPU needs {needed} but has {format_size(available)} free; lower {setting}")


def check_pinned(plan: Plan, available: int) -> None:
    """Refuse a plan whose KV on the host exceeds RAM. The system can neither page that out nor grant it lazily."""
    if plan.host_kv_bytes > available:
        raise DoesNotFit(
            f"KV on the host needs {format_size(plan.host_kv_bytes)} of pinned RAM "
            f"but has {format_size(available)} free; lower context"
        )


def stage_refusal(index: int, sizes: Mapping[str, int], budget: int, slots: int, staged: int) -> DoesNotFit:
    """The error for a stage that exceeds its budget, with the setting that could save the most."""
    total, savings = sum(sizes.values()), _savings(sizes, slots, staged)
    if sum(savings.values()) <= total - budget:
        advice = "add devices, change split or raise device_memory"
    elif savings["expert_cache"] >= total - budget:
        advice = "lower expert_cache"
    else:
        advice = f"lower {_largest(savings)}"
    return DoesNotFit(
        f"stage {index} needs {format_size(total)} ({_itemized(sizes)}) but has {format_size(budget)}; {advice}"
    )


def _savings(sizes: Mapping[str, int], slots: int, staged: int = 0) -> dict[str, int]:
    """The most bytes that lowering each setting could save. `staged` is the scratch for KV from the host."""
    return {
        "expert_cache": sizes.get("experts", 0),
        "context": sizes["kv"] + staged,
        "slots": sizes["recurrent"] - sizes["recurrent"] // slots,
        "prefill_chunk": sizes["scratch"] - staged + sizes["buffers"],
    }


def _largest(savings: Mapping[str, int]) -> str:
    return max(savings, key=savings.__getitem__)


def _itemized(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{kind} {format_size(size)}" for kind, size in sizes.items() if size)


# XLA's status alone does not tell: RESOURCE_EXHAUSTED is also for a kernel with too much shared memory.
_PINNED = re.compile(r"failed to allocate .*pinned host", re.IGNORECASE)
_BESIDE_THE_POOL = re.compile(
    r"CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED|ran out of memory trying to instantiate"
)
_IN_THE_POOL = re.compile(r"out of memory|failed to allocate request", re.IGNORECASE)


def _remedy(config: Config, plan: Plan) -> str:
    """Say what to lower. A smaller context is no help while `expert_cache: auto` gives the room to more experts."""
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
    """Turn running out of memory, on the host or a device, into one line that names what to lower."""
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
