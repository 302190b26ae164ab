"""All that keeps an engine's weights in RAM: the read after a cold start, the experts' share, and repacked copies."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import jax
import numpy as np
from jaxtyping import Int

from strata_jax.base.notices import Notices
from strata_jax.config import Config
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.native import disk, paging
from strata_jax.kernels.native.kernels import NativeKernels
from strata_jax.kernels.quantized import QuantizedArray, is_quantized
from strata_jax.models.layers.mtp import Mtp
from strata_jax.models.model import Model
from strata_jax.planning.plan import StagePlan
from strata_jax.planning.profile import counts_by_layer
from strata_jax.residency import placement
from strata_jax.residency.expert_ram import NO_READS, ExpertRam, Wait, spare_memory
from strata_jax.residency.host import Usage, dense_matrices, host_weights
from strata_jax.residency.remembered import Remembered
from strata_jax.residency.repacking import Repacker
from strata_jax.residency.slots import Pool, pools_of


def is_exact(model: Model, layers: range, kernels: Kernels) -> bool:
    """Whether a stage's experts give the same bits wherever they run."""
    return all(map(kernels.has_exact_experts, placement.expert_stacks(model.part(layers)).values()))


def swapping_pools(config: Config, model: Model, plan: StagePlan, kernels: Kernels) -> list[Pool]:
    """List the pools within which a stage swaps experts. `adapt: auto` does wherever that can change no bit."""
    adapts = is_exact(model, plan.layers, kernels) if config.adapt == "auto" else config.adapt != "off"
    return (
        pools_of(placement.expert_stacks(model.part(plan.layers)), plan.resident, kernels) if adapts else []
    )


class HostMemory:
    """It is made before this process's stages are placed, and started after. Without native kernels it does nothing."""

    def __init__(
        self,
        config: Config,
        model: Model,
        stages: Sequence[tuple[StagePlan, Kernels]],
        native: NativeKernels | None,
        mtp: Mtp | None,
        notes: Notices,
    ) -> None:
        self.native, self._notes = native, notes
        # Not the config itself, whose drafter may refer to the engine.
        self._expert_ram, self._repack = config.expert_ram, config.repack
        self.counts = counts_by_layer(model, config.expert_profile)  # of each expert, as far as that is known
        self.ram: ExpertRam | None = None  # if the CPU computes any experts
        self.repacker: Repacker | None = None
        self._remembered: Remembered | None = None
        self._pager: paging.Pager | None = None
        self._all_fit = True
        if not native:
            return
        weights = host_weights(model, stages, config, mtp)
        if weights.layers:
            pinned = sum(plan.host_kv_bytes for plan, _ in stages)
            usage = Usage(weights.layers, self.counts)
            self.ram = ExpertRam(weights, usage, config.expert_ram, model.mapped, pinned)
            if model.expert_layers and (
                self.has_slots or any(swapping_pools(config, model, *stage) for stage in stages)
            ):
                self._remembered = Remembered(model, notes)
                # Where a swap can change the tokens, one run must not decide the next.
                if not config.expert_profile and all(
                    is_exact(model, plan.layers, own) for plan, own in stages
                ):
                    self.counts = self._remembered.counts()
                    usage.start_from(self.counts)
        self.repacker = Repacker(native, weights, self.ram, config.repack, model.mapped)
        # In the order of their use: all of them if they fit, and otherwise the dense ones.
        parts = [model.part(plan.layers) for plan, _ in stages], mtp
        every = list(filter(is_quantized, jax.tree.leaves((model.tokens, parts), is_leaf=is_quantized)))
        self._all_fit = not self.has_slots and sum(weight.nbytes for weight in every) <= spare_memory()
        self._pager = paging.Pager(every if self._all_fit else dense_matrices(parts))

    @property
    def has_slots(self) -> bool:
        """Whether experts are read from the disk again and again."""
        return bool(self.ram and self.ram.has_slots)

    @property
    def is_reading(self) -> bool:
        """Whether weights have lately been absent from RAM."""
        return self.ram is not None and self.ram.is_active

    def start(self) -> None:
        notes, repacker = self._notes, self.repacker
        if self._expert_ram != "auto" and not self.ram:
            notes.differs("expert_ram has no effect, since no native kernel computes experts")
        if self._repack not in ("auto", 0) and not (repacker and repacker.copies.sizes.any()):
            notes.differs("nothing is repacked, since no native kernel multiplies quantized weights")
        if repacker:
            repacker.start(notes)
        if self.ram:
            self.ram.follow_memory()
        if self.ram and not self._all_fit:
            self.ram.fill()

    def work_begins(self) -> None:
        """Leave the cores to the rows that are about to run."""
        if self.repacker:
            self.repacker.pause()

    def work_ends(self) -> None:
        if self.repacker:
            self.repacker.resume()

    def ask_for(self, table: QuantizedArray, rows: Int[np.ndarray, "..."]) -> None:
        """Start to read rows of a table that may be on the disk."""
        if self._pager:
            paging.ask_for_rows(table, rows)

    def step(self, *, prefill: bool) -> AbstractContextManager[Wait]:
        """Programs that compute experts run within this."""
        return self.ram.step(prefill=prefill) if self.ram else NO_READS

    def totals(self) -> dict[str, float]:
        """Count the work since the load, by the names that a result gives."""
        in_place, repacked = self.repacker.copies.products() if self.repacker else (0, 0)
        reads = self.ram.counts if self.ram else disk.Counts()
        return {
            "products_in_place": in_place,
            "products_repacked": repacked,
            "ram_hits": reads.hits,
            "ram_misses": reads.misses,
            "ram_evictions": reads.evictions,
            "disk_rereads": reads.rereads,
            "disk_bytes": reads.bytes,
            "disk_wait_s": reads.wait_ns / 1e9,
        }

    def effective(self) -> dict[str, int | str]:
        """The config's keys that change while the engine runs."""
        return {
            "repack": self.repacker.copies.nbytes if self.repacker else 0,
            "expert_ram": self.ram.limit_bytes if self.ram and self.has_slots else "all",
        }

    def close(self) -> None:
        """Call it once no program is running, and no stage swaps."""
        for part in (self._pager, self.repacker, self.ram):
            if part:
                part.close()
        if self.ram and self._remembered:
            self.ram.usage.remember(self._remembered)
