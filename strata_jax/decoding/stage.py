"""One stage: its layers on its devices, their state, and the programs that run them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from pallas_kernels.retarget import Refusal
from strata_jax.base.errors import StrataError
from strata_jax.cpu import library
from strata_jax.decoding.flat import Flat
from strata_jax.models import state as states
from strata_jax.models.block import BlockState, Residual
from strata_jax.models.delta_net import DeltaState
from strata_jax.models.model import Output, Part
from strata_jax.ops.experts import AXIS
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows
from strata_jax.ops.sampling import Choices, Draw, Settings
from strata_jax.placement.devices import Device, sharding
from strata_jax.placement.expert_cache import ExpertCache
from strata_jax.placement.weights import expert_layers, with_experts

# XLA's own threads would fight the native pool for the cores.
_CPU_OPTIONS = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
}


def jit_for(kernels: Kernels, function: Callable[..., Any], **options: Any) -> Any:
    return jax.jit(function, compiler_options=_CPU_OPTIONS if kernels.name == "native" else None, **options)


def _specs(part: Part) -> Any:
    """Slots are sharded, and everything else is replicated."""
    specs = jax.tree.map(lambda _: jax.P(), part)
    layers = expert_layers(specs).items()
    return with_experts(
        specs, {i: e.replace(resident=jax.tree.map(lambda _: jax.P(AXIS), e.resident)) for i, e in layers}
    )


@functools.cache
def program(kernels: Kernels, mesh: Any = None, keep: tuple[int, ...] = ()) -> Any:
    """A stage's one function. It is compiled for a window, and for each width of a prefill chunk."""

    def stage(
        flat: Flat[Part],
        state: Flat[list[BlockState]],
        x: Any,
        ngrams: Any,
        rows: Rows,
        draw: Draw | None = None,
    ) -> Any:
        def run(part: Part, state: list[BlockState], x: Any, ngrams: Any, rows: Rows) -> Any:
            return part(x, ngrams, state, rows, kernels, keep)

        if mesh is not None:
            run = jax.shard_map(
                run,
                mesh=mesh,
                in_specs=(_specs(flat.tree), *[jax.P()] * 4),
                out_specs=jax.P(),
                check_vma=False,
            )
        output, after = run(flat.tree, state.tree, x, ngrams, rows)
        if draw is not None:
            output = output._replace(choices=kernels.sample(output.logits, output.logits, draw))
        return output, Flat.of(after)

    return jit_for(kernels, stage, donate_argnames="state")


@functools.cache
def _commit_program(kernels: Kernels, mesh: Any) -> Any:
    def commit(state: DeltaState, length: Array) -> DeltaState:
        return state.commit(0 * length, length, kernels)

    mapped = (
        jax.shard_map(commit, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        if mesh
        else commit
    )
    return jit_for(kernels, mapped, donate_argnums=0)


@functools.cache
def _head_program(kernels: Kernels) -> Any:
    return jit_for(kernels, lambda head, hidden, rows: head(hidden, rows, kernels))


@functools.cache
def _sample_program(kernels: Kernels) -> Any:
    return jit_for(kernels, kernels.sample)


def first_copy(tree: Any) -> Any:
    """Of replicated arrays, the copies on the first device."""
    return jax.tree.map(lambda x: x if len(x.sharding.device_set) == 1 else x.addressable_data(0), tree)


def zeros(shapes: Any, where: jax.sharding.Sharding) -> Any:
    """Buffers of the device's own, which can be donated, made without compiling a program for each."""
    return _zeros_program(*_hashable(shapes), where)()


def _hashable(tree: Any) -> tuple[Any, tuple[Any, ...]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


@functools.cache
def _zeros_program(structure: Any, leaves: tuple[Any, ...], where: jax.sharding.Sharding) -> Any:
    return jax.jit(lambda: structure.unflatten([jnp.zeros(*leaf) for leaf in leaves]), out_shardings=where)


class Stage:
    """One thread at a time uses a stage."""

    def __init__(
        self, layers: range, part: Part, devices: list[Device], kernels: Kernels, cache: ExpertCache
    ) -> None:
        self.layers, self.kernels, self.cache, self.device = layers, kernels, cache, devices[0]
        self.sharding = sharding(devices)
        self._mesh = getattr(self.sharding, "mesh", None)
        self._has_pool = bool(library.available())
        with self.running():  # the default device is part of a compiled program's key
            self.weights = Flat.sharing(cache.warm_up(part, self.sharding))
        self.state: Flat[list[BlockState]] = Flat.of([])
        self.takes_ngrams = any(block.ple for block in part.blocks)
        # XLA's sampler is a loop, which inside a stage's program would end its CUDA graph.
        self.samples = kernels.name == "native" and part.head is not None and self._mesh is None
        self._no_draw = None
        if self.samples and part.head:
            seen = jax.device_put(np.zeros(part.head.output.shape[0], np.int32), self.device)
            self._no_draw = Draw.of(Settings(), seen, seed=0, first=0, start=0, window=())

    @property
    def part(self) -> Part:
        return self.weights.tree

    @contextlib.contextmanager
    def running(self) -> Any:
        """A GPU's stage takes a core too, to launch kernels, compute host experts and spin on its stream."""
        on_cpu = library.taking_a_core() if self._has_pool else contextlib.nullcontext()
        with jax.default_device(self.device), on_cpu:  # Pallas compiles for the default device
            try:
                yield
            except Refusal as refusal:  # of a shape that the start-up check did not have
                raise StrataError(
                    f"a kernel cannot be made for this card ({refusal}); set kernels: xla"
                ) from None

    def allocate(self, capacity: states.Capacity) -> None:
        self.state = Flat.of([])
        self.state = Flat.of(
            zeros(jax.eval_shape(functools.partial(self.part.new_state, capacity)), self.sharding)
        )

    def run(
        self,
        x: Residual | QuantizedArray,
        ngrams: QuantizedArray | None,
        rows: Rows,
        keep: tuple[int, ...],
        draw: Draw | None = None,
    ) -> Output:
        """Returns once the program has run. `keep` has layers of the whole model."""
        if not isinstance(x, QuantizedArray):
            x = jax.device_put(x, self.sharding)
        own = tuple(layer - self.layers.start for layer in keep if layer in self.layers)
        output: Output
        unasked = None if rows.prefill else self._no_draw  # so that all windows share one program
        operands = x, ngrams, rows, draw or unasked
        output, self.state = program(self.kernels, self._mesh, own)(self.weights, self.state, *operands)
        output.hidden.block_until_ready()
        return output if draw else output._replace(choices=None)

    def count_experts(self, output: Output, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The hits and misses of each live row. Swaps that are due are made now."""
        misses = np.zeros(count, int)
        if output.routing is None:
            return misses, misses
        layers, _, used = output.routing.experts.shape
        if self.cache.is_partial:
            misses = self.cache.observe(np.asarray(output.routing.experts)[:, :count])
            if (part := self.cache.adapt(self.part, self.sharding)) is not self.part:
                self.weights = Flat.sharing(part)
        return layers * used - misses, misses

    def logits(self, hidden: Residual, rows: Rows) -> Float[Array, "T V"]:
        return _head_program(self.kernels)(*first_copy((self.part.head, hidden)), rows)

    def sample(self, raw: Float[Array, "W V"], logits: Float[Array, "W V"], draw: Draw) -> Choices:
        return _sample_program(self.kernels)(raw, logits, draw)

    def commit(self, length: int) -> None:
        """Fold the pending rows before `length` into the state. Windows do this as they go."""
        layers = list(self.state.tree)
        for i, state in enumerate(layers):
            if isinstance(state.mixer, DeltaState):
                mixer = _commit_program(self.kernels, self._mesh)(state.mixer, np.array([length], np.int32))
                layers[i] = state._replace(mixer=mixer)
        self.state = Flat.of(layers)

    def save(self, since: int, length: int) -> states.Saved:
        self.commit(length)
        layers = zip(self.layers, self.state.tree, strict=True)
        return {
            k: v for i, state in layers for k, v in states.save(state, f"layer{i}", since, length).items()
        }

    def load(self, saved: states.Saved, length: int) -> None:
        layers = list(self.state.tree)
        for i, layer in enumerate(self.layers):
            layers[i] = jax.device_put(states.load(layers[i], f"layer{layer}", saved, length), self.sharding)
            self.state = Flat.of(layers)  # at once, so that the device never holds two whole states
