"""One stage: its layers on its devices, their state, and the programs that run them."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from pallas_kernels.backend import Unsupported
from strata_jax.base.errors import StrataError
from strata_jax.kernels import choice
from strata_jax.kernels.cache import device_key
from strata_jax.kernels.host_kv import KVCounts
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.mailbox import Mailbox
from strata_jax.kernels.native import library
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.reference.sampling import Draw
from strata_jax.kernels.rows import Rows
from strata_jax.models.layers.block import LayerEdit, Residual
from strata_jax.models.model import ModelSlice, Output
from strata_jax.models.state import Layer, LayerStates
from strata_jax.planning.devices import Device, sharding
from strata_jax.residency.expert_cache import ExpertCache
from strata_jax.residency.placement import shard_specs
from strata_jax.runtime.draws import DrawOperands, HostDraw
from strata_jax.runtime.programs import Flat, jit_for
from strata_jax.runtime.readback import CardReader
from strata_jax.runtime.state import DeviceState
from strata_jax.scheduling.batch import Edits


def run_slice(
    kernels: Kernels,
    part: ModelSlice,
    state: LayerStates,
    x: Residual | QuantizedArray,
    ngrams: QuantizedArray | None,
    rows: Rows,
    draw: Draw | None = None,
    edits: LayerEdit | None = None,
    keep: tuple[int, ...] = (),
    *,
    routes: bool = True,
) -> tuple[Output, LayerStates]:
    """Run a stage's layers and, given draws, sample from their logits. A window has a routing only with `routes`."""
    output, state = part(x, ngrams, state, rows, kernels, keep, edits)
    if not (routes or rows.prefill):
        output = output._replace(routing=None)
    if draw is None:
        return output, state
    assert output.logits is not None
    with jax.named_scope("sampler"):
        return output._replace(drawn=kernels.sample_each(output.logits, output.logits, draw)), state


@functools.cache
def program(kernels: Kernels, mesh: Any = None, keep: tuple[int, ...] = (), *, routes: bool = False) -> Any:
    """Return a stage's one function. It is compiled for each width of a window, and of a prefill chunk.

    Those with edits are programs of their own, so that other requests pay nothing for them.
    """

    def stage(weights: Flat[ModelSlice], state: Flat[LayerStates], *operands: Any) -> Any:
        run: Any = functools.partial(run_slice, kernels, keep=keep, routes=routes)
        if mesh is not None:
            specs = shard_specs(weights.tree), jax.P(), *[jax.P()] * len(operands)
            run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False)
        output, after = run(weights.tree, state.tree, *operands)
        return output, Flat.of(after)

    return jit_for(kernels, stage, donate_argnums=1)


@functools.cache
def _head_program(kernels: Kernels) -> Any:
    return jit_for(kernels, lambda head, hidden, rows: head(hidden, rows, kernels))


@functools.cache
def _sample_program(kernels: Kernels) -> Any:
    def sample(raw: Array, logits: Array, draw: Draw) -> Float[Array, "2 W"]:
        with jax.named_scope("sampler"):
            return kernels.sample(raw, logits, draw)

    return jit_for(kernels, sample)


def first_copy(tree: Any) -> Any:
    """Return the first device's copy of each replicated array."""
    return jax.tree.map(lambda x: x if len(x.sharding.device_set) == 1 else x.addressable_data(0), tree)


class Stage:
    """Consecutive layers on their devices, with their state. One thread at a time uses it."""

    def __init__(
        self,
        layers: range,
        part: ModelSlice,
        devices: list[Device],
        kernels: Kernels,
        cache: ExpertCache,
        mailbox: Mailbox | None = None,
    ) -> None:
        self.layers, self.kernels, self.cache, self.device = layers, kernels, cache, devices[0]
        self.sharding = sharding(devices)
        self._mesh = self.sharding.mesh if len(devices) > 1 else None  # for `shard_map`
        self._has_pool = bool(library.available())
        self.weights, self._slots = Flat.sharing(part), cache.slots.arrays  # the second are among the first
        self.head, self._mailbox = part.head, mailbox
        named = {f"layer{layer}": block for layer, block in zip(layers, self.part.blocks, strict=True)}
        self.state = DeviceState(named, devices, kernels)
        self._states = [self.state]
        self._read = CardReader(self.device, mailbox) if choice.capability_of(self.device) else None
        self.takes_ngrams = any(block.ple for block in part.blocks)
        self.samples = kernels.fuses_sampling and part.head is not None and self._mesh is None
        self._placed_edits: dict[str, LayerEdit] = {}  # the latest alone, by their digest
        self._draws = DrawOperands(part.head.output.shape[0], self.device) if part.head else None
        # The experts that each row chooses.
        self._chosen = sum(block.ffn.used for block in part.blocks if block.ffn.experts)

    @property
    def part(self) -> ModelSlice:
        return self.weights.tree

    def add_state(self, layers: Mapping[str, Layer]) -> DeviceState:
        """Make the state of further layers, which run on this stage's first device."""
        self._states.append(DeviceState(layers, [self.device], self.kernels))
        return self._states[-1]

    def kv_counts(self) -> KVCounts:
        """Count the KV blocks that windows have moved since the load. Any thread may, and it takes no transfer."""
        return KVCounts.total(state.pinned.counts() for state in self._states if state.pinned)

    @functools.cached_property
    def _warm_key(self) -> str:
        return device_key(
            self.device, "warm", self.kernels, self.weights.form.digest, self.state.arrays.form.digest
        )

    def was_warm(self) -> bool:
        """Say whether an earlier start compiled a stage like this one, whose programs then need only loading."""
        return bool(self.kernels.cache and self.kernels.cache.get(self._warm_key))

    def note_warm(self) -> None:
        if self.kernels.cache and not self.was_warm():
            self.kernels.cache.put(self._warm_key, b"warm")

    @contextlib.contextmanager
    def running(self) -> Any:
        """Make this stage's device the default, and take a core from the pool.

        A GPU's stage takes a core too, to launch kernels, compute host experts and spin on its stream.
        """
        on_cpu = library.taking_a_core() if self._has_pool else contextlib.nullcontext()
        with jax.default_device(self.device), on_cpu:
            try:
                yield
            except Unsupported as cause:  # of a shape that the start-up check did not have
                raise StrataError(
                    f"{cause}; {choice.tested_jax(self.device) or 'set kernels: xla'}"
                ) from None
            except Exception:
                for state in self._states:
                    state.drop_if_failed()
                raise

    def run(
        self,
        x: Residual | QuantizedArray,
        ngrams: QuantizedArray | None,
        rows: Rows,
        keep: tuple[int, ...],
        draws: Sequence[HostDraw] = (),
        edits: Edits | None = None,
    ) -> Output:
        """Run the layers on some rows, and wait for that. `keep` numbers layers as the whole model does.

        A stage that `samples` takes the draws, and `drawn` has a line for each.
        """
        if not isinstance(x, QuantizedArray):
            x = jax.device_put(x, self.sharding)
        own = tuple(layer - self.layers.start for layer in keep if layer in self.layers)
        output: Output
        operands = x, ngrams, rows, self._draw(draws, rows), self._placed(edits) if edits else None
        is_partial = self.cache.is_partial
        run = program(self.kernels, self._mesh, own, routes=is_partial)
        with self.cache.steady(prefill=rows.prefill):
            if (slots := self.cache.slots.arrays) is not self._slots:
                self.weights, self._slots = self.weights.replacing(self._slots, slots), slots
            output, self.state.arrays = run(self.weights, self.state.arrays, *operands)
            if rows.prefill:
                output.hidden.block_until_ready()
        routing = None if rows.prefill else output.routing
        if not (draws or routing):
            output.hidden.block_until_ready()
            return output._replace(drawn=None)
        drawn, experts = self.fetch((output.drawn if draws else None, routing.experts if routing else None))
        return output._replace(
            drawn=drawn,
            routing=routing and routing._replace(experts=experts),
        )

    def _draw(self, draws: Sequence[HostDraw], rows: Rows) -> Draw | None:
        """The operand with which the program samples. All windows have one, so that they share the program."""
        if rows.prefill or not (self.samples and self._draws):
            return None
        return self._draws.stacked(draws, rows.width)

    def fetch(self, tree: Any) -> Any:
        """Read small results of a window's programs into NumPy arrays."""
        tree = self.own_copy(tree)
        return self._read(tree) if self._read else jax.tree.map(np.asarray, tree)

    def own_copy(self, tree: Any) -> Any:
        """Do what `first_copy` does for this stage's results, at no cost if it has one device."""
        return tree if self._mesh is None else first_copy(tree)

    def _placed(self, edits: Edits) -> LayerEdit:
        """Put a request's edits on the devices, where they stay from one window to the next."""
        if edits.digest not in self._placed_edits:
            self._placed_edits = {
                edits.digest: jax.device_put(LayerEdit(*edits.for_layers(self.layers)), self.sharding)
            }
        return self._placed_edits[edits.digest]

    def count_experts(self, output: Output, count: int, prefill_s: float) -> tuple[int, Sequence[int], int]:
        """Count the experts that a row chooses, each live row's misses, and the swaps since the last call.

        `prefill_s` is the time that the rows took, or 0 for a window.
        """
        if output.routing is None or not self.cache.is_partial:
            return self._chosen, (), 0
        misses = self.cache.observe(np.asarray(output.routing.experts)[:, :count], prefill_s)
        return self._chosen, misses.tolist(), self.cache.take_swaps()

    def logits(self, hidden: Residual, rows: Rows) -> Float[Array, "T V"]:
        return _head_program(self.kernels)(*first_copy((self.head, hidden)), rows)

    def sample(
        self, raw: Float[Array, "W V"], logits: Float[Array, "W V"], draw: HostDraw
    ) -> Float[np.ndarray, "2 W"]:
        """Sample for a draw that the stage's own program did not take."""
        assert self._draws
        return self.fetch(_sample_program(self.kernels)(raw, logits, self._draws.one(draw)))

    def close(self) -> None:
        """End the stage's threads. Its mailbox is answered, and its pinned KV kept, until no program is running."""
        self.cache.close()
        for state in self._states:
            if self._mailbox or state.pinned:
                state.drop_if_failed()  # which waits
        if self._mailbox:
            self._mailbox.close()
