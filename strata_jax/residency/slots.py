"""The slots that a stage's like layers share on its devices, and how an expert gets into one."""

import functools
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.backend import MAX_ELEMENTS
from strata_jax.kernels.experts import AXIS
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.reference.linear import GLU
from strata_jax.planning.devices import Device, sharding
from strata_jax.planning.footprint import nbytes, swaps_in_round
from strata_jax.residency.budget import BusBudget
from strata_jax.residency.policy import Swap

Table = Int[Array, " E"]  # each of a layer's experts' slot, or -1


class Pool(NamedTuple):
    """Layers whose experts have one shape and type, and so can take each other's slots."""

    layers: list[int]  # as the stage numbers them
    size: int


def pools_of(stacks: Mapping[int, GLU], resident: Sequence[Sequence[int]], kernels: Kernels) -> list[Pool]:
    """Group the layers between whose resident and other experts a swap is possible.

    Where XLA computes them, each keeps its own slots, since its scratch grows with the stack.
    """
    pools: list[Pool] = []
    latest: dict[Any, int] = {}  # by kind of expert
    for layer, stack in stacks.items():
        leaves, structure = jax.tree.flatten(stack)
        kind = (structure, *(leaf.shape for leaf in leaves)) if kernels.has_exact_experts(stack) else layer
        # Half of what a kernel can index leaves room for the padding of panels and shards.
        most = MAX_ELEMENTS // 2 // max(math.prod(leaf.shape[1:]) for leaf in leaves)
        if kind not in latest or pools[latest[kind]].size + len(resident[layer]) > most:
            latest[kind] = len(pools)
            pools.append(Pool([], 0))
        layers, size = pools[latest[kind]]
        pools[latest[kind]] = Pool([*layers, layer], size + len(resident[layer]))
    return [pool for pool in pools if 0 < pool.size < sum(stacks[i].gate.shape[0] for i in pool.layers)]


def _empty_slots(like: GLU, count: int, devices: Sequence[Device], kernels: Kernels) -> GLU:
    """Allocate room for this many experts of a stack's kind, which the devices share."""
    count += -count % len(devices)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape[1:]), leaf.dtype), like)
    arranged = jax.eval_shape(kernels.arrange, shapes)

    def empty_slots() -> GLU:
        return jax.tree.map(jnp.zeros_like, arranged)

    # Outside a program, they would be made on the default device first.
    return jax.jit(empty_slots, out_shardings=sharding(devices, AXIS))()


def write_expert(
    kernels: Kernels, slots: GLU, expert: GLU, tables: Sequence[Table], numbers: Int[Array, " 4"]
) -> tuple[GLU, list[Table]]:
    """Put an expert into a slot, and change the tables of the evicted and of the admitted.

    If those are one table, the second result stands for both.
    """
    slot, evicted, admitted, is_one_layer = jnp.unstack(numbers)
    written = jax.tree.map(
        lambda stack, one: lax.dynamic_update_index_in_dim(stack, one, slot, 0),
        slots,
        kernels.arrange(expert),
    )
    number = jnp.arange(len(tables[0]))
    losing = jnp.where(number == evicted, -1, tables[0])
    gaining = jnp.where(number == admitted, slot, jnp.where(is_one_layer, losing, tables[1]))
    return written, [losing, gaining]


@functools.cache
def _writer(kernels: Kernels, of_slots: Any, of_tables: Any) -> Any:
    return jax.jit(
        functools.partial(write_expert, kernels), donate_argnums=0, out_shardings=(of_slots, of_tables)
    )


class Slots:
    """Where a stage's experts are. Each layer that routes has a line, and an expert is its line and its number.

    A swap's upload runs on JAX's own stream for those, beside the stage's programs. Only its last step, a copy within
    the device, is queued among them. That uses up the old `arrays`, so a program is launched with `lock` held.
    """

    def __init__(
        self,
        stacks: Mapping[int, GLU],
        resident: Sequence[Sequence[int]],
        pools: Sequence[Pool],
        counts: Float[np.ndarray, "lines E"],
        devices: Sequence[Device],
        kernels: Kernels,
        take: Callable[[GLU, int], GLU] = GLU.take,
    ) -> None:
        """Fill each pool with its most counted experts, and then with the `resident`. Other layers stay as they are.

        That takes the steps of a swap, so none compiles later, and the bus is measured. `take` reads an expert.
        """
        self._line_of = {layer: line for line, layer in enumerate(stacks)}
        self._stacks = list(stacks.values())
        self._devices, self._kernels, self._take = devices, kernels, take
        self.lock, self.budget = threading.Lock(), BusBudget()
        self.room = threading.Lock()  # on device and bus, for a round of swaps or for a chunk's uploads
        largest = max((nbytes(stack.take(0)) for stack in self._stacks), default=1)
        self.round = swaps_in_round(largest, sum(map(len, resident)))
        self.swaps = 0

        # The host's copy of the tables. Once they are filled, it is never changed in place.
        self.places = np.zeros(counts.shape, np.int32)
        for line, (layer, stack) in enumerate(stacks.items()):
            self.places[line, np.setdiff1d(np.arange(stack.gate.shape[0]), resident[layer])] = -1
        lines = [[self._line_of[layer] for layer in pool.layers] for pool in pools]
        flat, is_absent = np.arange(counts.size).reshape(counts.shape), self.places.ravel() < 0
        # As `best_swaps` takes them.
        self.pools = [flat[own, : self._stacks[own[0]].gate.shape[0]].ravel() for own in lines]
        self._pool_of = {line: number for number, own in enumerate(lines) for line in own}
        self._slots = [
            _empty_slots(self._stacks[own[0]], pool.size, devices, kernels)
            for own, pool in zip(lines, pools, strict=True)
        ]
        blank = {line: np.full(self._stacks[line].gate.shape[0], -1, np.int32) for line in self._pool_of}
        self._tables: dict[int, Table] = jax.device_put(blank, sharding(devices))
        self.arrays = self._arrays()

        for pool, members in zip(pools, self.pools, strict=True):
            self.places.flat[members] = -1
            hottest = members[np.lexsort((is_absent[members], -counts.ravel()[members]))][: pool.size]
            filling = [
                Swap((line, -1), (line, expert))
                for line, expert in np.transpose(divmod(hottest, counts.shape[1])).tolist()
            ]
            # They are dealt round the shards, so that each has its part of every layer and of the hottest.
            rank, shard = divmod(np.arange(pool.size), len(devices))
            slots = (shard * -(-pool.size // len(devices)) + rank).tolist()
            for first in range(0, pool.size, self.round):
                self._move_in(filling[first : first + self.round], slots[first:])
        self.swaps = 0
        self.budget.refill()

    def _arrays(self) -> tuple[Array, ...]:
        return tuple(jax.tree.leaves((self._slots, self._tables)))

    def of_layer(self, layer: int) -> tuple[GLU, Table] | None:
        """Return a layer's slots and table, if it is in a pool."""
        line = self._line_of[layer]
        return (self._slots[self._pool_of[line]], self._tables[line]) if line in self._pool_of else None

    def swap(self, swaps: Sequence[Swap]) -> None:
        """Make a round of swaps. If an upload fails, nothing has changed."""
        with self.room:
            self._move_in(swaps, [int(self.places[swap.evicted]) for swap in swaps])

    def _move_in(self, swaps: Sequence[Swap], slots: Sequence[int]) -> None:
        """Upload the newcomers together, since an upload may wait for a running window, and as the file has them."""
        experts = [self._take(self._stacks[line], expert) for _, (line, expert) in swaps]
        began = time.perf_counter()
        with jax.default_device(self._devices[0]):
            arrived = jax.block_until_ready(jax.device_put(experts, sharding(self._devices)))
            self.budget.spend(
                sum(leaf.nbytes for leaf in jax.tree.leaves(experts)), time.perf_counter() - began
            )
            for swap, slot, expert in zip(swaps, slots, arrived, strict=False):
                with self.lock:
                    self._write(swap, slot, expert)
        jax.block_until_ready(self._slots)  # or rounds would pile up on the device

    def _write(self, swap: Swap, slot: int, expert: GLU) -> None:
        lines, numbers = zip(*swap, strict=True)
        pool, tables = self._pool_of[lines[0]], [self._tables[line] for line in lines]
        write = _writer(self._kernels, sharding(self._devices, AXIS), sharding(self._devices))
        operands = expert, tables, np.array([slot, *numbers, lines[0] == lines[1]], np.int32)
        self._slots[pool], tables = write(self._slots[pool], *operands)
        self._tables.update(zip(lines, tables, strict=True))
        places = self.places.copy()
        if numbers[0] >= 0:
            places[swap.evicted] = -1
        places[swap.admitted] = slot
        self.places, self.arrays, self.swaps = places, self._arrays(), self.swaps + 1
