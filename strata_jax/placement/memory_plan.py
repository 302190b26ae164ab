"""The finished plan: each stage's layers, bytes and resident experts."""

import dataclasses
import hashlib
import json
from typing import Any

from strata_jax.base.sizes import format_size
from strata_jax.models.state import Capacity

KINDS = ("dense", "kv", "recurrent", "scratch", "buffers", "drafter", "experts")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StagePlan:
    layers: range
    budget: int | None  # of each of its devices; None on a CPU that reads the mapped file
    bytes: dict[str, int]  # on each of its devices, by kind
    resident: tuple[tuple[int, ...], ...]  # each layer's experts, in slot order
    experts: int

    @property
    def total(self) -> int:
        return sum(self.bytes.values())

    @property
    def resident_experts(self) -> int:
        return sum(map(len, self.resident))


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Printing it gives a table."""

    stages: tuple[StagePlan, ...]
    capacity: Capacity
    page_bytes: int  # in all the stages together
    slot_bytes: int

    @property
    def slots(self) -> int:
        return self.capacity.slots

    @property
    def kv_tokens(self) -> int:
        """What the pages hold, for all the sequences together."""
        return self.capacity.pages * self.capacity.page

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
        """Equal for two plans exactly when the same experts are resident."""
        layers = [sorted(layer) for stage in self.stages for layer in stage.resident]
        return hashlib.sha256(json.dumps(layers).encode()).hexdigest()[:16]

    def to_dict(self) -> dict[str, Any]:
        stages = [
            {
                "layers": [stage.layers.start, stage.layers.stop],
                "budget": stage.budget,
                "total": stage.total,
                "bytes": stage.bytes,
                "resident_experts": stage.resident_experts,
                "experts": stage.experts,
            }
            for stage in self.stages
        ]
        return {
            "split": self.split,
            "slots": self.slots,
            "kv_tokens": self.kv_tokens,
            "resident_experts": self.resident_experts,
            "experts": self.experts,
            "resident_hash": self.resident_hash,
            "stages": stages,
        }

    def plot(self, ax: Any = None) -> Any:
        """Each stage's memory as a stacked bar, on `ax` if given. Returns the Matplotlib figure."""
        from strata_jax.base import plots

        return plots.stacked_bars(
            [f"layers {stage.layers[0]}-{stage.layers[-1]}" for stage in self.stages],
            {kind: [stage.bytes[kind] / 2**30 for stage in self.stages] for kind in KINDS},
            [stage.budget and stage.budget / 2**30 for stage in self.stages],
            ax,
        )

    def _rows(self) -> list[list[str]]:
        columns = [
            [
                f"stage {i}",
                f"{stage.layers[0]}-{stage.layers[-1]}",
                *(format_size(stage.bytes[kind]) for kind in KINDS),
                format_size(stage.total),
                "mapped" if stage.budget is None else format_size(stage.budget),
                f"{stage.resident_experts} of {stage.experts}",
            ]
            for i, stage in enumerate(self.stages)
        ]
        names = ["", "layers", *KINDS, "total", "budget", "resident"]
        return [list(row) for row in zip(names, *columns, strict=True)]

    def __repr__(self) -> str:
        lines = [f"{name:<10}" + "".join(f"{cell:>16}" for cell in cells) for name, *cells in self._rows()]
        summary = f"{self.resident_experts} of {self.experts} experts are resident (set {self.resident_hash})"
        return "\n".join([*lines, f"{self.slots} slot(s) share pages for {self.kv_tokens} tokens", summary])

    def _repr_html_(self) -> str:
        from strata_jax.base.display import table

        return table(self._rows())
