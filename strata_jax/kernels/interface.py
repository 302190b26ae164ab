"""The set of operations that a model is run with. This one is the reference; others override parts of it.

In a window, every operation gives a live row the same bits whatever the other rows hold, and
wherever in the window it stands. What dead rows hold is unspecified.

Every product with a weight is `dense`, `by_head` or `experts`. The other operations that take matrices are
written in terms of `dense`, and a set that fuses one does so only for matrices that it `handles`. So a new kind
of `Matrix`, such as one with a low-rank term, needs just those three, and no change to any layer.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from strata_jax.kernels.cache import ProgramCache
from strata_jax.kernels.host_kv import HostKV
from strata_jax.kernels.quantized import Matrix
from strata_jax.kernels.reference import attention, delta, linear, rowwise, sampling
from strata_jax.kernels.reference.attention import KVCache
from strata_jax.kernels.reference.delta import Intake, Logged, Projected, Ring
from strata_jax.kernels.rows import WINDOW, Rows
from strata_jax.kernels.specs import (
    AttentionSpec,
    BalancedRouterSpec,
    DeltaSpec,
    GateSpec,
    IndexerSpec,
    RouterSpec,
    Spec,
)

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Needs:
    """What a model asks of its kernels."""

    weights: Sequence[Matrix]
    kv: str
    specs: Sequence[Spec]
    window: int = WINDOW


@dataclasses.dataclass(frozen=True)
class Kernels:
    """Plain XLA in exact F32. It is hashable, so that it can be a static argument.

    The engine decides by what a set declares here, and never by its name or class.
    """

    # The widths of its decode windows. XLA's rounding depends on shapes, so only a set that leaves it no sum has two.
    windows: ClassVar[tuple[int, ...]] = (WINDOW,)
    kv_formats: ClassVar[tuple[str, ...]] = ("int8", "f16", "f32")
    maps_weights: ClassVar[bool] = False  # it multiplies weights where they lie in RAM, through `in_place`
    packs_operands: ClassVar[bool] = False  # each transfer to its device is slow, so small ones share one
    rounds_alike: ClassVar[bool] = False  # a row gets the same bits in a window and in a chunk of any width
    shares_state: ClassVar[bool] = False  # like layers may keep their state in one array: see `LayerStates`

    @property
    def name(self) -> str:
        """The set's name in the config and in notices."""
        return "xla"

    @property
    def fuses_sampling(self) -> bool:
        """Whether a stage's program samples, with `sample_each`. XLA's sampler is a loop, which ends a CUDA graph."""
        return False

    @property
    def cache(self) -> ProgramCache | None:
        """Where programs with these kernels are kept, if JAX's own cache is too slow for them."""
        return None

    @property
    def compiler_options(self) -> dict[str, Any]:
        """The options that XLA compiles with.

        On a card XLA would time several kernels for a sum or a product, so two compiles could round differently.
        XLA's own products rely on that timing for their tiles, so cuBLAS takes them.
        """
        return {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

    def handles(self, weight: Matrix) -> bool:
        """Whether this set has a kernel of its own for the weight."""
        return True

    def supports(self, spec: Spec) -> bool:
        """Whether this set runs the variant as it was made to. If not, it falls back to the reference."""
        return True

    def has_exact_experts(self, stack: linear.GLU) -> bool:
        """Whether it gives these experts the bits of `reference/expert.py`, so that they may run anywhere."""
        return False

    def posts_misses(self, stack: linear.GLU) -> bool:
        """Whether it has `mixture_by_mail` for these experts."""
        return False

    def mailbox_words(self, rows: int, used: int, width: int) -> int:
        """Size the mailbox for windows of up to this shape. Only a set that `posts_misses` has one."""
        raise NotImplementedError

    def arrange(self, tree: Tree) -> Tree:
        """Return the tree with its matrices, on the host or traced, in the form in which a device should hold them."""
        return tree

    def in_place(self, tree: Tree) -> Tree:
        """Return the tree with stand-ins that point to its host matrices. Only a set that `maps_weights` has it."""
        raise NotImplementedError

    def dense(
        self, x: Float[Array, "T K"], weights: Sequence[Matrix], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        """Multiply one input by several matrices."""
        return [linear.dense(x, weight, rows) for weight in weights]

    def score(
        self, x: Float[Array, "T d"], routers: Sequence[Matrix], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        """Do what `dense` does for routers, whose choices a rounded input could flip."""
        return self.dense(x, routers, rows)

    def glu(self, x: Float[Array, "T d"], network: linear.GLU, rows: Rows) -> Float[Array, "T d"]:
        hidden = network.hidden(*self.dense(x, [network.gate, network.up], rows))
        return network.affines.down(self.dense(hidden, [network.down], rows)[0])

    def by_head(self, x: Float[Array, "T H K"], stack: Matrix, rows: Rows) -> Float[Array, "T H N"]:
        """Multiply each head by a matrix of its own."""
        return linear.by_head(x, stack)

    def gated_dense(
        self,
        spec: GateSpec,
        x: Float[Array, "T heads D"],
        gate: Float[Array, "T heads D"],
        weight: Matrix,
        rows: Rows,
        *,
        norm: rowwise.Normalizer | None = None,
    ) -> Float[Array, "T N"]:
        """Apply a mixer's output matrix to heads that are normed and then gated by a sigmoid or a SiLU."""
        x = self.norm(x, norm.weight, norm.epsilon, rows) if norm else x
        gated = x * (jax.nn.silu(gate) if spec.silu else jax.nn.sigmoid(gate))
        return self.dense(gated.reshape(len(x), -1), [weight], rows)[0]

    def mix_streams(
        self,
        h: Float[Array, "T C d"],
        norm: rowwise.Normalizer,
        inward: Sequence[Matrix],
        up: Matrix,
        rows: Rows,
    ) -> tuple[Float[Array, "T d"], list[Float[Array, "T N"]]]:
        """Return the mean of the normed streams, gated through `inward[0]` and `up`; and the other inward products."""
        x, streams = self.norm(h, norm.weight, norm.epsilon, rows), h.shape[1]
        low, *others = self.dense(x.reshape(len(x), -1), inward, rows)
        (gate,) = self.dense(jax.nn.silu(low / streams), [up], rows)
        first, *rest = jnp.unstack(jax.nn.sigmoid(gate.reshape(x.shape)) * x, axis=1)
        return sum(rest, first) / streams, others

    def experts(
        self, x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: linear.GLU, rows: Rows
    ) -> Float[Array, "T k d"]:
        return linear.experts(x, ids, stack, rows)

    def experts_in_slots(
        self,
        x: Float[Array, "T d"],
        ids: Int[Array, "T k"],
        table: Int[Array, " E"] | None,
        stack: linear.GLU,
        rows: Rows,
    ) -> Float[Array, "T k d"]:
        """Do what `experts` does where `table` has each expert's place in the stack. One with none gives zeros."""
        return self.experts(x, linear.look_up(table, ids), stack, rows)

    def mixture_by_mail(
        self,
        x: Float[Array, "T d"],
        choice: rowwise.ExpertChoice,
        table: Int[Array, " E"],
        stack: linear.GLU | None,
        rows: Rows,
        *,
        door: Int[Array, " 3"],
        first: Int[Array, ""],
    ) -> Float[Array, "T d"]:
        """Do what `mixture` does in a window, with those experts that have no place posted to the CPU.

        `door` is the mailbox's, and `first` the number by which the CPU knows expert 0.
        """
        raise NotImplementedError

    def mixture(
        self, x: Float[Array, "T d"], choice: rowwise.ExpertChoice, stack: linear.GLU, rows: Rows
    ) -> Float[Array, "T d"]:
        """Return the weighted sum of each row's experts, with the bits that the two steps give apart."""
        return self.weighted_sum(self.experts(x, choice.experts, stack, rows), choice.weights, rows)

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
        """Add `scale * x` to each stream of `h`, gated by the sigmoid of `slope * logits` if there are any."""
        weights = scale if logits is None else scale * jax.nn.sigmoid(slope * logits)[..., None]
        return h + weights * jnp.expand_dims(x, range(1, h.ndim - 1))

    def norm(
        self, x: Float[Array, "T ... d"], weight: rowwise.Floats, epsilon: float, rows: Rows
    ) -> Float[Array, "T ... d"]:
        return rowwise.norm(x, weight, epsilon)

    def norm_and_rotate(
        self, parts: Sequence[rowwise.Heads], rope: rowwise.Rope, rows: Rows
    ) -> list[Float[Array, "T heads D"]]:
        """Apply each part's norm, RoPE and scale. All parts have heads of one width."""
        rotated = []
        for x, norm, position, scale in parts:
            normed = self.norm(x, norm.weight, norm.epsilon, rows) if norm else x
            rotated.append(rowwise.rotate(normed, position, rope) * scale)
        return rotated

    def route(self, spec: RouterSpec, logits: Float[Array, "T E"], rows: Rows) -> rowwise.ExpertChoice:
        return rowwise.route(logits, spec.used, spec.scale, rows)

    def route_balanced(
        self,
        spec: BalancedRouterSpec,
        logits: Float[Array, "T E"],
        bias: Float[rowwise.Floats, " E"],
        rows: Rows,
    ) -> rowwise.ExpertChoice:
        return rowwise.route_balanced(spec, logits, bias, rows)

    def inner(self, a: Float[Array, "T C d"], b: Float[Array, "T C d"], rows: Rows) -> Float[Array, "T C"]:
        return (a * b).sum(axis=-1)

    def soft_cap(self, logits: Float[Array, "T V"], cap: float, rows: Rows) -> Float[Array, "T V"]:
        return rowwise.soft_cap(logits, cap)

    def weighted_sum(
        self, each: Float[Array, "T k d"], weights: Float[Array, "T k"], rows: Rows
    ) -> Float[Array, "T d"]:
        return rowwise.weighted_sum(each, weights)

    def write_kv(
        self,
        spec: AttentionSpec,
        cache: KVCache,
        k: Float[Array, "T G D"],
        v: Float[Array, "T G Dv"],
        rows: Rows,
    ) -> KVCache:
        return KVCache(cache.keys.write(k, rows), cache.values.write(v, rows))

    def attend(
        self,
        spec: AttentionSpec,
        q: Float[Array, "T H D"],
        cache: KVCache,
        rows: Rows,
        sparsity: attention.Sparsity | None = None,
        sinks: Float[rowwise.Floats, " H"] | None = None,
    ) -> Float[Array, "T H Dv"]:
        return attention.attend(spec, q, cache, rows, sparsity, sinks)

    def write_host_kv(
        self, spec: AttentionSpec, kv: HostKV, k: Float[Array, "T G D"], v: Float[Array, "T G Dv"], rows: Rows
    ) -> HostKV:
        """Do what `write_kv` does, and by its own rounding, for a pool on the host."""
        fresh = self.write_kv(spec, kv.blank_page(len(k)), k, v, rows.in_one_page())
        page, offset = rows.place(kv.page)
        return self.copy_to_host(kv, fresh, jnp.where(offset < kv.page, page * kv.page + offset, -1))

    def copy_to_host(self, kv: HostKV, page: KVCache, places: Int[Array, " S"]) -> HostKV:
        """Copy a one-page pool's positions to their places, unless those are negative.

        Only a card's own set has this and the next two.
        """
        raise NotImplementedError

    def copy_from_host(self, kv: HostKV, page: Int[Array, ""]) -> KVCache:
        """Return a page as a pool of its own."""
        raise NotImplementedError

    def attend_host_kv(
        self,
        q: Float[Array, "T H D"],
        kv: HostKV,
        rows: Rows,
        sparsity: attention.Sparsity,
        sinks: Float[rowwise.Floats, " H"] | None = None,
    ) -> tuple[Float[Array, "T H Dv"], HostKV]:
        """Give the bits of `attend`, for a pool on the host."""
        raise NotImplementedError

    def select_blocks(
        self,
        spec: IndexerSpec,
        q: Float[Array, "T heads D"],
        keys: Float[Array, "P blocks D"],
        rows: Rows,
    ) -> Int[Array, "T budget"]:
        return attention.select_blocks(q, keys, rows, spec.block, spec.budget)

    def convolve(
        self,
        ring: Ring,
        x: Float[Array, "T X"],
        taps: Float[rowwise.Floats, "taps X"],
        rows: Rows,
        dilation: int,
    ) -> tuple[Float[Array, "T X"], Ring]:
        return delta.convolve(ring, x, taps, rows, dilation)

    def delta_intake(
        self, x: Projected, intake: Intake, inputs: Ring, rows: Rows
    ) -> tuple[Float[Array, "T Hk Ds"], delta.Steps, Ring]:
        """Turn a chunk's projections into its queries and steps."""
        return intake(x, inputs, rows)

    def delta_window(
        self, spec: DeltaSpec, x: Projected, intake: Intake, state: Logged, rows: Rows
    ) -> tuple[Float[Array, "T Hv Ds"], Logged]:
        """Log a window's steps, fold in those that are settled, and answer through the log."""
        q, replay, state = state.record(x, intake, rows)
        memory, out = self.delta_steps(spec, state.memory, q, state.log, replay)
        return out, state._replace(memory=memory)

    def delta_steps(
        self,
        spec: DeltaSpec,
        memory: delta.Memory,
        q: Float[Array, "T Hk Ds"],
        log: delta.Steps,
        replay: delta.Replay,
    ) -> tuple[delta.Memory, Float[Array, "T Hv Ds"]]:
        return delta.delta_steps(spec, memory, q, log, replay)

    def delta_chunks(
        self,
        spec: DeltaSpec,
        memory: delta.Memory,
        q: Float[Array, "T Hk Ds"],
        steps: delta.Steps,
        rows: Rows,
    ) -> tuple[delta.Memory, Float[Array, "T Hv Ds"]]:
        return delta.delta_chunks(spec, memory, q, steps, rows)

    def sample(
        self, raw: Float[Array, "W V"], logits: Float[Array, "W V"], draw: sampling.Draw
    ) -> sampling.Drawn:
        return sampling.sample(raw, logits, draw)

    def sample_each(
        self, raw: Float[Array, "T V"], logits: Float[Array, "T V"], draws: sampling.Draw
    ) -> Float[Array, "draws 2 W"]:
        """Do what `sample` does for draws that are stacked. Only a set that `fuses_sampling` has it."""
        raise NotImplementedError

    def advance(self, indices: Int[Array, "*shape"], step: int) -> Int[Array, "*shape"]:
        """Move slots or pages on to the next layer's, where layers share their state."""
        return indices + step

    def zeros(self, likes: Sequence[jax.ShapeDtypeStruct]) -> list[Array]:
        """Make the arrays of a new state, most of which may never be used."""
        return [jnp.zeros(like.shape, like.dtype) for like in likes]
