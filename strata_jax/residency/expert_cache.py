"""Counting a stage's hits and misses, and swapping hot experts into its slots."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from strata_jax.base import jax_settings
from strata_jax.base.notices import Notices
from strata_jax.kernels.experts import Experts
from strata_jax.kernels.quantized import is_quantized
from strata_jax.models.model import ModelSlice
from strata_jax.residency.placement import expert_layers, heat_to_beat, with_experts

_DECAY = 0.995  # for each row: a count halves in about 140 tokens
_PERIOD = 8  # rows between two rounds of swaps
_SWAPS = 2  # in one layer and round


class _Swap(NamedTuple):
    layer: int
    evicted: int
    admitted: int


@functools.cache
def _writer(shardings: tuple[Any, ...]) -> Any:
    def write(
        stacks: tuple[jax.Array, ...], expert: tuple[jax.Array, ...], slot: jax.Array
    ) -> tuple[jax.Array, ...]:
        return tuple(
            jax.lax.dynamic_update_index_in_dim(s, e, slot, 0) for s, e in zip(stacks, expert, strict=True)
        )

    return jax.jit(write, donate_argnums=0, out_shardings=shardings)


class ExpertCache:
    """A stage's expert slots. Only its thread calls it, between programs, so none reads a slot that it writes.

    With `async`, another thread uploads the newcomers, and they take their slots once they have arrived.
    """

    def __init__(self, host: ModelSlice, placed: ModelSlice, adapt: str, notes: Notices) -> None:
        self._host, self._notes = expert_layers(host), notes
        layers = expert_layers(placed).items()
        self._forms = {i: type(layer.resident.gate) for i, layer in layers if layer.resident}
        self._tables = {i: np.array(layer.slots) for i, layer in layers if layer.slots is not None}
        self._heat = {
            i: np.zeros(len(table))
            for i, table in self._tables.items()
            if table.max() >= 0 and adapt != "off"
        }
        self._uploader = (
            ThreadPoolExecutor(1, "strata-upload", jax_settings.pin_thread) if adapt == "async" else None
        )
        self._pending: Future[list[tuple[_Swap, Any]]] | None = None
        self._rows = 0  # since the last round of swaps
        self.swaps = 0

    @property
    def is_partial(self) -> bool:
        return bool(self._tables)

    def observe(self, chosen: Int[np.ndarray, "layers T k"]) -> Int[np.ndarray, " T"]:
        """Note the experts of some live rows. Returns each row's misses."""
        misses = np.zeros(chosen.shape[1], int)
        for layer, ids in zip(self._host, chosen, strict=True):
            if layer in self._tables:
                misses += (self._tables[layer][ids] < 0).sum(axis=1)
            if (heat := self._heat.get(layer)) is not None:
                heat *= _DECAY ** len(ids)
                np.add.at(heat, ids, _DECAY ** np.arange(len(ids))[::-1, None])
        self._rows += chosen.shape[1]
        return misses

    def _choose(self) -> list[_Swap]:
        swaps = []
        for layer, heat in self._heat.items():
            order = np.argsort(heat, kind="stable")
            held = self._tables[layer][order] >= 0
            for cold, hot in zip(order[held][:_SWAPS], order[~held][::-1], strict=False):
                if heat[hot] > heat_to_beat(heat[cold]):
                    swaps.append(_Swap(layer, int(cold), int(hot)))
        return swaps

    def _as_placed(self, layer: int, expert: int) -> tuple[np.ndarray, ...]:
        stack = self._host[layer].resident
        assert stack
        leaves = jax.tree.leaves(stack.take(expert), is_leaf=is_quantized)
        return tuple(jax.tree.leaves([self._forms[layer].of(x) if is_quantized(x) else x for x in leaves]))

    def _upload(self, swaps: list[_Swap], where: Any) -> list[tuple[_Swap, Any]]:
        """Upload the newcomers. A failure only drops these swaps, since no request needs them."""
        try:
            experts = [self._as_placed(swap.layer, swap.admitted) for swap in swaps]
            return list(zip(swaps, jax.block_until_ready(jax.device_put(experts, where)), strict=True))
        except Exception as error:
            self._notes.mention(f"an upload of experts failed, so some swaps were left out: {error!s:.200}")
            return []

    def _swapped(self, experts: Experts, swap: _Swap, newcomer: Any, where: Any) -> Experts:
        """Return the experts with one swap made. The old slots are donated last, so an earlier failure is harmless."""
        table = self._tables[swap.layer].copy()
        old, structure = jax.tree.flatten(experts.resident)
        slot = table[swap.evicted]
        table[swap.evicted] = -1
        table[swap.admitted] = slot
        slots = jax.device_put(table, where)
        stacks = _writer(tuple(stack.sharding for stack in old))(tuple(old), newcomer, slot)
        self._tables[swap.layer] = table
        return experts.replace(resident=jax.tree.unflatten(structure, stacks), slots=slots)

    def warm_up(self, part: ModelSlice, where: Any) -> ModelSlice:
        """Swap an expert of each layer with itself, so that a real swap compiles nothing."""
        layers = expert_layers(part)
        for layer in self._heat:
            expert = int(self._tables[layer].argmax())
            for swap, newcomer in self._upload([_Swap(layer, expert, expert)], where):
                layers[layer] = self._swapped(layers[layer], swap, newcomer, where)
        return with_experts(part, layers)

    def _arrived(self, where: Any) -> list[tuple[_Swap, Any]]:
        if pending := self._pending:
            if not pending.done():
                return []
            self._pending = None
            return pending.result()
        if not self._heat or self._rows < _PERIOD:
            return []
        self._rows = 0
        if not self._uploader:
            return self._upload(self._choose(), where)
        self._pending = self._uploader.submit(self._upload, self._choose(), where)
        return []

    def adapt(self, part: ModelSlice, where: Any, replace: Callable[[ModelSlice], None]) -> None:
        """Make the swaps that are due. They use up `part`, so `replace` gets the new one even if some fail."""
        if not (arrived := self._arrived(where)):
            return
        layers = expert_layers(part)
        try:
            for swap, newcomer in arrived:
                layers[swap.layer] = self._swapped(layers[swap.layer], swap, newcomer, where)
                self.swaps += 1
        finally:
            replace(with_experts(part, layers))

    def close(self) -> None:
        if self._uploader:
            self._uploader.shutdown()
