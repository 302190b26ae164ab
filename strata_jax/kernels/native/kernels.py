"""The native CPU kernels, called through `jax.ffi`."""

import ctypes
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from pallas_kernels import WIDE_WINDOW
from pallas_kernels.quant.formats import Format
from strata_jax.base import struct
from strata_jax.kernels.cache import ProgramCache
from strata_jax.kernels.interface import Kernels, Tree
from strata_jax.kernels.native import library
from strata_jax.kernels.quantized import ALIGNMENT, Matrix, QuantizedArray, is_quantized, static, stride_of
from strata_jax.kernels.reference.attention import CachedRows, KVCache, Sparsity
from strata_jax.kernels.reference.delta import Intake, Logged, Memory, Projected, Replay, Ring, Steps
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.reference.rowwise import ExpertChoice, Floats, Heads, Normalizer, Rope, soft_cap
from strata_jax.kernels.reference.sampling import Draw, Drawn
from strata_jax.kernels.rows import WINDOW, Rows
from strata_jax.kernels.specs import (
    ActivationSpec,
    AttentionSpec,
    BalancedRouterSpec,
    ByHeadSpec,
    DeltaSpec,
    GateSpec,
    IndexerSpec,
    PoolSpec,
    RopeSpec,
    RouterSpec,
    SamplerSpec,
    Spec,
    StreamsSpec,
    SumSpec,
)

_VECTOR = 16  # floats in the widest vector; the kernels take whole ones of a head


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _optional(values: Floats | None) -> Floats:
    """Pass None as an empty array, as `optional` in bindings.h expects."""
    return np.zeros(0, np.float32) if values is None else values


def _routing(rows: Rows, used: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    return jax.ShapeDtypeStruct((rows.width, used), jnp.int32), _floats(rows.width, used)


def _paged(rows: Rows) -> tuple[Array, ...]:
    """Return the operands of `PagedRows` in bindings.h."""
    return rows.count, rows.position, rows.sequence, rows.pages


def coefficients(spec: ActivationSpec) -> Float[np.ndarray, " 4"]:
    """Return the fields of `Activation` in kernels.h."""
    return np.array(spec.numbers, np.float32)


class MatrixLayout(NamedTuple):
    """How the C++ side finds a weight's matrices in a buffer. It mirrors `Layout` in bindings.h."""

    type: int
    rows: int
    cols: int
    row_bytes: int
    offset: int
    stride: int  # bytes from one matrix of a stack to the next
    slot: int = -1  # unless it is negative, the buffer is a table that has the real one's address here

    @classmethod
    def of(cls, weight: Matrix) -> Self:
        """Describe matrices that follow each other from the buffer's start."""
        height, width = weight.shape[-2:]
        return cls(weight.format.type_id, height, width, weight.row_bytes, 0, height * weight.row_bytes)

    @classmethod
    def on_host(cls, weight: QuantizedArray) -> Self:
        """Describe a NumPy array's matrices as they lie at its address."""
        return cls.of(weight)._replace(stride=stride_of(weight.data))


def host_layouts(weights: Iterable[QuantizedArray]) -> Int[np.ndarray, "weights fields"]:
    return np.array(list(map(MatrixLayout.on_host, weights)), np.int64)


def address_of_floats(values: Floats | None) -> int:
    """Return where a host array starts, or null for None."""
    assert values is None or (isinstance(values, np.ndarray) and values.flags.c_contiguous)
    return 0 if values is None else values.ctypes.data


def address_table(weights: Sequence[QuantizedArray]) -> UInt32[np.ndarray, " words"]:
    """Return where each host array starts. The table keeps them alive, and a CPU device takes it without a copy."""
    memory: Any = (ctypes.c_uint64 * (len(weights) + ALIGNMENT // 8))()
    memory.owner = weights
    table = np.frombuffer(memory, np.uint64, len(weights), -ctypes.addressof(memory) % ALIGNMENT)
    table[:] = [weight.data.ctypes.data for weight in weights]
    return table.view(np.uint32)


class Mapped(Matrix, struct.PyTreeNode):
    """A matrix that stays where it is in RAM, and is found through a table of addresses.

    A layer's matrices share one table, since each operand of a program costs a microsecond in every step.
    """

    table: UInt32[Array | np.ndarray, " words"]
    format: Format = static()
    lead: tuple[int, ...] = static()  # the axes of a stack
    layout: MatrixLayout = static()
    holds_blocks: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.lead, self.layout.rows, self.layout.cols


def _buffer(weight: Matrix) -> Any:
    return weight.table if isinstance(weight, Mapped) else weight.as_blocks().data


def _layouts(weights: Iterable[Matrix]) -> Int[np.ndarray, " fields"]:
    layouts = [weight.layout if isinstance(weight, Mapped) else MatrixLayout.of(weight) for weight in weights]
    return np.array(layouts, np.int64).ravel()


@dataclasses.dataclass(frozen=True)
class NativeKernels(Kernels):
    """The C++ kernels. Block types multiply int8 activations. Only the instruction set can change a bit."""

    instruction_set: str
    pool_threads: int
    stage_threads: int
    streams: int = 1  # places of a matrix that a thread reads at once
    cache: ProgramCache | None = None

    windows: ClassVar[tuple[int, ...]] = WINDOW, WIDE_WINDOW
    maps_weights: ClassVar[bool] = True
    rounds_alike: ClassVar[bool] = True
    shares_state: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "native"

    @property
    def fuses_sampling(self) -> bool:
        return True

    @property
    def how(self) -> np.ndarray:
        """The fields of `How` in bindings.h."""
        index = library.INSTRUCTION_SETS.index(self.instruction_set)
        return np.array([index, self.pool_threads, self.stage_threads, self.streams], np.int64)

    @property
    def compiler_options(self) -> dict[str, Any]:
        """Options that turn off XLA's own threads, which would fight the pool for the cores."""
        return {
            "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
            "xla_cpu_multi_thread_eigen": False,
            "xla_cpu_enable_concurrency_optimized_scheduler": False,
        }

    def supports(self, spec: Spec) -> bool:
        match spec:
            case AttentionSpec():
                return spec.width % _VECTOR == spec.latent % _VECTOR == 0
            case IndexerSpec() | DeltaSpec():
                return spec.width % _VECTOR == 0
            case RouterSpec() | BalancedRouterSpec() | ActivationSpec() | ByHeadSpec() | SamplerSpec():
                return True
            case _:
                return isinstance(spec, PoolSpec | RopeSpec | GateSpec | StreamsSpec | SumSpec)

    def has_exact_experts(self, stack: GLU) -> bool:
        return True

    def in_place(self, tree: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(tree, is_leaf=is_quantized)
        weights = {at: leaf for at, leaf in enumerate(leaves) if is_quantized(leaf)}
        table = address_table(list(weights.values()))
        for slot, (at, weight) in enumerate(weights.items()):
            layout = MatrixLayout.on_host(weight)._replace(slot=slot)
            leaves[at] = Mapped(table, weight.format, weight.shape[:-2], layout)
        return jax.tree.unflatten(structure, leaves)

    def _call(
        self, name: str, results: Any, *args: Any, aliases: dict[int, int] | None = None, **attrs: Any
    ) -> Any:
        library.prepare(self.instruction_set)
        return jax.ffi.ffi_call(name, results, input_output_aliases=aliases)(*args, how=self.how, **attrs)

    def _update(
        self, name: str, args: Sequence[Any], state: Sequence[Any], *results: Any, **attrs: Any
    ) -> Any:
        """Call a handler whose last operands are its first results, and are changed in place."""
        aliases = {len(args) + i: i for i in range(len(state))}
        return self._call(name, [*map(jax.typeof, state), *results], *args, *state, aliases=aliases, **attrs)

    def dense(
        self, x: Float[Array, "T K"], weights: Sequence[Matrix], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        results = [_floats(len(x), weight.shape[0]) for weight in weights]
        buffers = map(_buffer, weights)
        return list(self._call("strata_dense", results, rows.count, x, *buffers, layouts=_layouts(weights)))

    def glu(self, x: Float[Array, "T d"], network: GLU, rows: Rows) -> Float[Array, "T d"]:
        return self.experts(x, jnp.zeros((len(x), 1), jnp.int32), network, rows)[:, 0]

    def gated_dense(
        self,
        spec: GateSpec,
        x: Float[Array, "T heads D"],
        gate: Float[Array, "T heads D"],
        weight: Matrix,
        rows: Rows,
        *,
        norm: Normalizer | None = None,
    ) -> Float[Array, "T N"]:
        args = rows.count, x, gate, _optional(norm.weight if norm else None), _buffer(weight)
        attrs: dict[str, Any] = {
            "layouts": _layouts([weight]),
            "epsilon": np.float32(norm.epsilon if norm else 0),
        }
        return self._call(
            "strata_gated_dense", _floats(len(x), weight.shape[0]), *args, silu=spec.silu, **attrs
        )

    def mix_streams(
        self, h: Float[Array, "T C d"], norm: Normalizer, inward: Sequence[Matrix], up: Matrix, rows: Rows
    ) -> tuple[Float[Array, "T d"], list[Float[Array, "T N"]]]:
        results = [_floats(len(h), h.shape[2]), *(_floats(len(h), weight.shape[0]) for weight in inward[1:])]
        args = rows.count, h, norm.weight, *map(_buffer, [*inward, up])
        attrs: dict[str, Any] = {"layouts": _layouts([*inward, up]), "epsilon": np.float32(norm.epsilon)}
        mean, *others = self._call("strata_mix_streams", results, *args, **attrs)
        return mean, others

    def by_head(self, x: Float[Array, "T H K"], stack: Matrix, rows: Rows) -> Float[Array, "T H N"]:
        result = _floats(len(x), *stack.shape[:2])
        return self._call("strata_by_head", result, rows.count, x, _buffer(stack), layouts=_layouts([stack]))

    def _experts(
        self, result: Any, x: Array, ids: Array, weights: Array | None, stack: GLU, rows: Rows
    ) -> Array:
        parts = list(map(_buffer, stack))
        if jax.tree.leaves(stack.affines):
            parts += [_optional(values) for affine in stack.affines for values in affine]
        attrs: dict[str, Any] = {"layouts": _layouts(stack), "activation": coefficients(stack.activation)}
        return self._call("strata_experts", result, rows.count, x, ids, _optional(weights), *parts, **attrs)

    def experts(
        self, x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: GLU, rows: Rows
    ) -> Float[Array, "T k d"]:
        return self._experts(_floats(*ids.shape, x.shape[1]), x, ids, None, stack, rows)

    def mixture(
        self, x: Float[Array, "T d"], choice: ExpertChoice, stack: GLU, rows: Rows
    ) -> Float[Array, "T d"]:
        return self._experts(_floats(*x.shape), x, *choice, stack, rows)

    def accumulate(
        self,
        h: Float[Array, "T *C d"],
        x: Float[Array, "T d"],
        rows: Rows,
        *,
        scale: float = 1.0,
        logits: Float[Array, "T *C"] | None = None,
        slope: float = 1.0,
    ) -> Float[Array, "T *C d"]:
        args = rows.count, x, _optional(logits)
        return self._update("strata_accumulate", args, [h], scale=np.float32(scale), slope=np.float32(slope))[
            0
        ]

    def norm(
        self, x: Float[Array, "T ... d"], weight: Floats, epsilon: float, rows: Rows
    ) -> Float[Array, "T ... d"]:
        return self._call(
            "strata_norm", _floats(*x.shape), rows.count, x, weight, epsilon=np.float32(epsilon)
        )

    def norm_and_rotate(
        self, parts: Sequence[Heads], rope: Rope, rows: Rows
    ) -> list[Float[Array, "T heads D"]]:
        attrs: dict[str, Any] = {
            "frequencies": np.array(rope.frequencies, np.float32),
            "adjacent": rope.adjacent,
            "magnitude": np.float32(rope.magnitude),
            "epsilons": np.array([part.norm.epsilon if part.norm else 0 for part in parts], np.float32),
            "scales": np.array([part.scale for part in parts], np.float32),
        }
        args = [y for x, norm, at, _ in parts for y in (x, _optional(norm.weight if norm else None), at)]
        results = [_floats(*part.x.shape) for part in parts]
        return list(self._call("strata_rotate", results, rows.count, *args, **attrs))

    def route(self, spec: RouterSpec, logits: Float[Array, "T E"], rows: Rows) -> ExpertChoice:
        results = _routing(rows, spec.used)
        return ExpertChoice(
            *self._call("strata_route", results, rows.count, logits, scale=np.float32(spec.scale))
        )

    def route_balanced(
        self, spec: BalancedRouterSpec, logits: Float[Array, "T E"], bias: Float[Floats, " E"], rows: Rows
    ) -> ExpertChoice:
        attrs: dict[str, Any] = {
            "scale": np.float32(spec.scale),
            "sigmoid": spec.sigmoid,
            "normalized": spec.normalized,
            "groups": np.int64(spec.groups),
            "used_groups": np.int64(spec.used_groups),
        }
        results = _routing(rows, spec.used)
        return ExpertChoice(*self._call("strata_route_balanced", results, rows.count, logits, bias, **attrs))

    def inner(self, a: Float[Array, "T C d"], b: Float[Array, "T C d"], rows: Rows) -> Float[Array, "T C"]:
        """Take one row at a time, since XLA orders a sum by the shape of all that it is given."""

        def one(t: Array, out: Array) -> Array:
            return out.at[t].set((a[t] * b[t]).sum(axis=-1))

        return lax.fori_loop(0, rows.count, one, jnp.zeros(a.shape[:-1], a.dtype))

    def soft_cap(self, logits: Float[Array, "T V"], cap: float, rows: Rows) -> Float[Array, "T V"]:
        """Cap the live rows alone: a window's other seven would take as long as a layer."""
        return lax.fori_loop(0, rows.count, lambda t, x: x.at[t].set(soft_cap(x[t], cap)), logits)

    def weighted_sum(
        self, each: Float[Array, "T k d"], weights: Float[Array, "T k"], rows: Rows
    ) -> Float[Array, "T d"]:
        return self._call("strata_weighted_sum", _floats(len(each), each.shape[2]), rows.count, each, weights)

    def write_kv(
        self,
        spec: AttentionSpec,
        cache: KVCache,
        k: Float[Array, "T G D"],
        v: Float[Array, "T G Dv"],
        rows: Rows,
    ) -> KVCache:
        if cache.keys.scales is None:  # floats need no rounding
            return super().write_kv(spec, cache, k, v, rows)
        arrays, structure = jax.tree.flatten(cache)
        return jax.tree.unflatten(structure, self._update("strata_store", [*_paged(rows), k, v], arrays))

    def attend(
        self,
        spec: AttentionSpec,
        q: Float[Array, "T H D"],
        cache: KVCache,
        rows: Rows,
        sparsity: Sparsity | None = None,
        sinks: Float[Floats, " H"] | None = None,
    ) -> Float[Array, "T H Dv"]:
        if not self.supports(spec):
            return super().attend(spec, q, cache, rows, sparsity, sinks)

        def buffers(cached: CachedRows) -> tuple[Array, Array]:
            no_scales = jnp.zeros((1, 1, 1, 0), jnp.float32)
            return cached.items, no_scales if cached.scales is None else cached.scales

        chosen, block = sparsity or (jnp.zeros((len(q), 0), jnp.int32), 0)
        args = *_paged(rows), q, *buffers(cache.keys), *buffers(cache.values), chosen, _optional(sinks)
        attrs: dict[str, Any] = {
            "block": np.int64(block),
            "window": np.int64(spec.sliding_window),
            "latent": bool(spec.latent),
        }
        return self._call("strata_attend", _floats(*q.shape[:2], spec.value_width), *args, **attrs)

    def select_blocks(
        self,
        spec: IndexerSpec,
        q: Float[Array, "T heads D"],
        keys: Float[Array, "P blocks D"],
        rows: Rows,
    ) -> Int[Array, "T budget"]:
        if not self.supports(spec):
            return super().select_blocks(spec, q, keys, rows)
        result = jax.ShapeDtypeStruct((len(q), spec.budget), jnp.int32)
        return self._call("strata_select", result, *_paged(rows), q, keys, block=np.int64(spec.block))

    def convolve(
        self, ring: Ring, x: Float[Array, "T X"], taps: Float[Floats, "taps X"], rows: Rows, dilation: int
    ) -> tuple[Float[Array, "T X"], Ring]:
        args = rows.count, rows.position, rows.sequence, x, taps
        ring, out = self._update(
            "strata_convolve", args, [ring], _floats(*x.shape), dilation=np.int64(dilation)
        )
        return out, ring

    def delta_intake(
        self, x: Projected, intake: Intake, inputs: Ring, rows: Rows
    ) -> tuple[Float[Array, "T Hk Ds"], Steps, Ring]:
        args = rows.count, rows.position, rows.sequence, *x, intake.taps, intake.rate, intake.bias
        keys, gates = _floats(rows.width, intake.key_heads, intake.width), _floats(*x.beta.shape)
        results = keys, keys, _floats(*gates.shape, intake.width), gates, gates
        epsilon = np.float32(intake.epsilon)
        inputs, q, *steps = self._update("strata_delta_intake", args, [inputs], *results, epsilon=epsilon)
        return q, Steps(*steps), inputs

    def delta_window(
        self, spec: DeltaSpec, x: Projected, intake: Intake, state: Logged, rows: Rows
    ) -> tuple[Float[Array, "T Hv Ds"], Logged]:
        if not self.supports(spec):
            return super().delta_window(spec, x, intake, state, rows)
        args = (
            rows.count,
            rows.position,
            rows.sequence,
            rows.settled,
            *x,
            intake.taps,
            intake.rate,
            intake.bias,
        )
        arrays, structure = jax.tree.flatten(state)
        attrs = {"epsilon": np.float32(intake.epsilon), "grouped": spec.grouped}
        *arrays, out = self._update(
            "strata_delta_window", args, arrays, _floats(*x.beta.shape, spec.width), **attrs
        )
        return out, jax.tree.unflatten(structure, arrays)

    def delta_steps(
        self, spec: DeltaSpec, memory: Memory, q: Float[Array, "T Hk Ds"], log: Steps, replay: Replay
    ) -> tuple[Memory, Float[Array, "T Hv Ds"]]:
        if not self.supports(spec):
            return super().delta_steps(spec, memory, q, log, replay)
        results = _floats(*memory.shape), _floats(len(q), *memory.shape[1:3])
        operands = replay.table(), memory, q, *log
        memory, out = self._call("strata_delta", results, *operands, aliases={1: 0}, grouped=spec.grouped)
        return memory, out

    def delta_chunks(
        self, spec: DeltaSpec, memory: Memory, q: Float[Array, "T Hk Ds"], steps: Steps, rows: Rows
    ) -> tuple[Memory, Float[Array, "T Hv Ds"]]:
        """Take a chunk step by step. On a CPU that is faster, as a strip of memory stays in the first-level cache."""
        if not self.supports(spec):
            return super().delta_chunks(spec, memory, q, steps, rows)
        zero, count = jnp.zeros(1, jnp.int32), rows.count[None]
        replay = Replay(
            rows.sequence[:1],
            folded=zero,
            settled=count,
            start=zero,
            stop=count,
            empty=rows.position[:1] == 0,
        )
        return self.delta_steps(spec, memory, q, Steps(*(x[None] for x in steps)), replay)

    def sample(self, raw: Float[Array, "W V"], logits: Float[Array, "W V"], draw: Draw) -> Drawn:
        return self.sample_each(raw, logits, jax.tree.map(lambda x: x[None], draw))[0]

    def sample_each(
        self, raw: Float[Array, "T V"], logits: Float[Array, "T V"], draws: Draw
    ) -> Float[Array, "draws 2 W"]:
        operands = raw, logits, draws.table, draws.seen, draws.allowed
        return self._call("strata_sample", _floats(len(draws.table), 2, WINDOW), *operands)

    def advance(self, indices: Int[Array, "*shape"], step: int) -> Int[Array, "*shape"]:
        """XLA would make every layer's from the first, and wake threads of its own for so many ready steps."""
        return self._call("strata_advance", jax.typeof(indices), indices, step=np.int32(step))

    def zeros(self, likes: Sequence[jax.ShapeDtypeStruct]) -> list[Array]:
        return list(self._call("strata_zeros", list(likes)))
