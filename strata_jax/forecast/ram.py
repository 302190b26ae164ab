"""What a plan leaves to the host's RAM."""

from typing import NamedTuple, Self

from strata_jax.forecast.hardware import Hardware
from strata_jax.forecast.usage import Usage
from strata_jax.placement.memory_plan import Plan
from strata_jax.placement.refusals import IN_RAM

_PROGRAM = 1 << 30  # Python, JAX and the compiled programs, roughly


class Ram(NamedTuple):
    """Bytes. Weights and tables are mapped: what RAM cannot hold of them is read from the disk again and again."""

    program: int
    state: int  # this and `dense` only where the CPU runs the stages
    dense: int
    experts: int
    tables: int
    free: int

    @classmethod
    def of(cls, usage: Usage, plan: Plan, hardware: Hardware, free: int) -> Self:
        if hardware.gpus:
            offloaded = int(usage.expert[~usage.resident(plan)].sum())
            return cls(_PROGRAM, state=0, dense=0, experts=offloaded, tables=usage.tables, free=free)
        return cls(
            _PROGRAM,
            state=sum(stage.bytes[kind] for stage in plan.stages for kind in IN_RAM),
            dense=int(usage.dense.sum()) + plan.stages[-1].bytes["drafter"],
            experts=int(usage.expert.sum()),
            tables=usage.tables - usage.tied,
            free=free,
        )

    @property
    def needed(self) -> int:
        """For no weight to be read from the disk twice. The tables can stay there at little cost."""
        return self.program + self.state + self.dense + self.experts

    @property
    def short(self) -> int:
        return max(0, self.needed - self.free)

    @property
    def for_weights(self) -> int:
        return max(0, self.free - self.program - self.state)
