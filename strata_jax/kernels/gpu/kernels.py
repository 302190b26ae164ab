"""The Pallas kernel set, for NVIDIA cards of compute capability 6.1 and up.

A launch costs about as much as a small step's work, so a window's steps are fused. In a chunk, XLA runs them,
but for those that would be loops or sorts there.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels import (
    WIDE_WINDOW,
    attention,
    block_cache,
    delta,
    delta_log,
    matmul,
    matvec,
    routing,
    rowwise,
    sampling,
    selection,
    work,
)
from pallas_kernels.backend import MAX_ELEMENTS
from pallas_kernels.launch import Tuning, interpreter
from pallas_kernels.mailbox import LINE, Layout, Mailbox
from pallas_kernels.mixture import combine
from pallas_kernels.products import Activations
from pallas_kernels.quant.decoders import RUN
from strata_jax.kernels.cache import ProgramCache
from strata_jax.kernels.gpu.experts import Computed, Table, of_chunk, of_window, run_network
from strata_jax.kernels.gpu.operands import Planes, inputs_for, live_rows, stack_of
from strata_jax.kernels.host_kv import HostKV
from strata_jax.kernels.interface import Kernels, Tree
from strata_jax.kernels.quantized import Matrix, is_matrix
from strata_jax.kernels.reference.attention import CachedRows, KVCache, Sparsity
from strata_jax.kernels.reference.delta import Intake, Logged, Memory, Projected, Replay, Steps, runs
from strata_jax.kernels.reference.linear import GLU, is_matrices
from strata_jax.kernels.reference.rowwise import LEAST_TOTAL, ExpertChoice, Floats, Heads, Normalizer, Rope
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

_DENSE_GROUP = 64  # rows of a prefill chunk that share one decoding of the weights on the tensor cores
_NARROWEST = 16  # head
_STREAMS = (1, 2, 4)  # that `matvec.gated_mean` takes


def _norm(norm: Normalizer | None) -> rowwise.HeadNorm | None:
    return rowwise.HeadNorm(norm.weight, norm.epsilon) if norm else None


def _pools(cache: KVCache) -> list[attention.Cached]:
    return [attention.Cached(cached.items, cached.scales) for cached in (cache.keys, cache.values)]


def _cache_of(pools: Sequence[attention.Cached]) -> KVCache:
    return KVCache(*(CachedRows(*pool) for pool in pools))


def _tiers(kv: HostKV) -> block_cache.Tiers:
    return block_cache.Tiers(_pools(kv.host), _pools(kv.card), kv.directory, kv.counts)


def _sight(rows: Rows, sparsity: Sparsity | None, window: int = 0) -> attention.Sight:
    return attention.Sight(
        count=rows.count[None],
        length=rows.length,
        sequence=rows.sequence,
        pages=rows.pages,
        chosen=sparsity.chosen if sparsity else None,
        block=sparsity.block if sparsity else 0,
        window=window,
    )


@dataclasses.dataclass(frozen=True)
class PallasKernels(Kernels):
    """The GPU kernels. Blocks multiply int8 activations; on the tensor cores, a dense matrix takes F16.

    F32 and routers are exact. `failed` names the storage types and operations that fall back to XLA.
    """

    tuning: Tuning = dataclasses.field(default_factory=Tuning)
    failed: frozenset[str] = frozenset()
    cache: ProgramCache | None = None

    windows: ClassVar[tuple[int, ...]] = WINDOW, WIDE_WINDOW
    packs_operands: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "pallas" if self.tuning.tensor_cores else "ptx"

    @property
    def fuses_sampling(self) -> bool:
        return self.supports(SamplerSpec())

    def supports(self, spec: Spec) -> bool:
        if spec.operation in self.failed:
            return False
        match spec:
            case AttentionSpec():
                return spec.width % attention.GRAIN == spec.latent % attention.GRAIN == 0
            case IndexerSpec() | RopeSpec() | DeltaSpec() | GateSpec():
                return spec.width >= _NARROWEST and spec.width.bit_count() == 1
            case PoolSpec():
                return spec.size < MAX_ELEMENTS
            case StreamsSpec():
                return spec.streams in _STREAMS and spec.width % RUN == 0
            case _:
                return isinstance(
                    spec,
                    RouterSpec | BalancedRouterSpec | ActivationSpec | ByHeadSpec | SamplerSpec | SumSpec,
                )

    def handles(self, weight: Matrix) -> bool:
        fits = weight.row_bytes % 4 == 0 or not weight.format.is_float
        return fits and math.prod(weight.word_shape) < MAX_ELEMENTS and weight.format.name not in self.failed

    def _runs(self, network: GLU) -> bool:
        """Whether these kernels run a network. XLA runs all of one if it runs a part."""
        return all(map(self.handles, network)) and ActivationSpec.operation not in self.failed

    @property
    def is_compiled(self) -> bool:
        """Whether our back end makes the kernels. In the interpreter, XLA runs their products and sums."""
        return self.tuning.target is not interpreter

    def has_exact_experts(self, stack: GLU) -> bool:
        return self.is_compiled and self._runs(stack)

    def posts_misses(self, stack: GLU) -> bool:
        return self.has_exact_experts(stack) and self.supports(SumSpec()) and stack.gate.shape[-1] % LINE == 0

    def mailbox_words(self, rows: int, used: int, width: int) -> int:
        return LINE * Layout.of(rows, used, width).lines

    def arrange(self, tree: Tree) -> Tree:
        def in_planes(leaf: Any) -> Any:
            return Planes.of(leaf) if is_matrix(leaf) else leaf

        def arranged(node: Any) -> Any:
            if not is_matrices(node):
                return node
            is_ours = self._runs(node) if isinstance(node, GLU) else self.handles(node)
            return jax.tree.map(in_planes, node, is_leaf=is_matrix) if is_ours else node

        return jax.tree.map(arranged, tree, is_leaf=is_matrices)

    def _on_tensor_cores(self, weights: Iterable[Matrix], rows: Rows) -> bool:
        return rows.prefill and self.tuning.tensor_cores and all(w.format.name != "F32" for w in weights)

    def dense(
        self, x: Float[Array, "T K"], weights: Sequence[Matrix], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        if not all(map(self.handles, weights)):
            on_xla = super().dense
            ways = [self.dense if self.handles(weight) else on_xla for weight in weights]
            return [dense(x, [weight], rows)[0] for dense, weight in zip(ways, weights, strict=True)]
        stacks = list(map(stack_of, weights))
        if not self._on_tensor_cores(weights, rows):
            live = live_rows(rows)
            return matvec.matvec(inputs_for(x, weights, live, self.tuning), stacks, live, tuning=self.tuning)
        first, halves = jnp.arange(0, len(x), _DENSE_GROUP), matmul.Halves.of(x)
        members = jnp.minimum(first[:, None] + jnp.arange(_DENSE_GROUP), len(x) - 1)
        groups = work.Groups(jnp.zeros_like(first), rows.count - first, members, len(first))
        return [matmul.matmul(halves, stack, groups, tuning=self.tuning)[: len(x)] for stack in stacks]

    def score(
        self, x: Float[Array, "T d"], routers: Sequence[Matrix], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        if not all(map(self.handles, routers)):
            return super().dense(x, routers, rows)
        return matvec.matvec(
            Activations(x), list(map(stack_of, routers)), live_rows(rows), tuning=self.tuning
        )

    def by_head(self, x: Float[Array, "T H K"], stack: Matrix, rows: Rows) -> Float[Array, "T H N"]:
        if not self.handles(stack) or ByHeadSpec.operation in self.failed:
            return super().by_head(x, stack, rows)
        width, heads, _ = x.shape
        tensor_cores = self._on_tensor_cores([stack], rows)
        size = _DENSE_GROUP if tensor_cores else work.GROUP
        head, first = (grid.ravel() for grid in jnp.mgrid[:heads, :width:size].astype(jnp.int32))
        members = jnp.minimum(first[:, None] + jnp.arange(size), width - 1) * heads + head[:, None]
        busy = len(head) if rows.prefill else heads
        groups, flat = work.Groups(head, rows.count - first, members, busy), x.reshape(width * heads, -1)
        if tensor_cores:
            out = matmul.matmul(matmul.Halves.of(flat), stack_of(stack), groups, tuning=self.tuning)
        else:
            inputs = inputs_for(
                flat, [stack], work.LiveRows(heads * rows.count[None], len(flat)), self.tuning
            )
            (out,) = matvec.matvec(inputs, [stack_of(stack)], groups, tuning=self.tuning)
        return out.reshape(heads, -1, out.shape[1])[:, :width].swapaxes(0, 1)

    def glu(self, x: Float[Array, "T d"], network: GLU, rows: Rows) -> Float[Array, "T d"]:
        if self._on_tensor_cores(network, rows) or not self._runs(network):
            return super().glu(x, network, rows)
        live = live_rows(rows)
        return run_network(
            inputs_for(x, [network.gate, network.up], live, self.tuning), network, live, self.tuning
        )

    def _compute(self, x: Array, ids: Array, table: Table, stack: GLU, rows: Rows) -> Computed:
        return (of_chunk if rows.prefill else of_window)(x, ids, table, stack, rows, self.tuning)

    def experts(
        self, x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: GLU, rows: Rows
    ) -> Float[Array, "T k d"]:
        if not self._runs(stack):
            return super().experts(x, ids, stack, rows)
        return self.experts_in_slots(x, ids, None, stack, rows)

    def experts_in_slots(
        self,
        x: Float[Array, "T d"],
        ids: Int[Array, "T k"],
        table: Int[Array, " E"] | None,
        stack: GLU,
        rows: Rows,
    ) -> Float[Array, "T k d"]:
        if not self._runs(stack):
            return super().experts_in_slots(x, ids, table, stack, rows)
        each, places, _ = self._compute(x, ids, table, stack, rows)
        assert each is not None
        return jnp.where(places[:, None] < 0, 0, each).reshape(*ids.shape, -1)

    def mixture(
        self, x: Float[Array, "T d"], choice: ExpertChoice, stack: GLU, rows: Rows
    ) -> Float[Array, "T d"]:
        if not (self._runs(stack) and self.supports(SumSpec())):
            return super().mixture(x, choice, stack, rows)
        each, places, _ = self._compute(x, choice.experts, None, stack, rows)
        return combine(each, choice.weights, places, live_rows(rows), tuning=self.tuning)

    def mixture_by_mail(
        self,
        x: Float[Array, "T d"],
        choice: ExpertChoice,
        table: Int[Array, " E"],
        stack: GLU | None,
        rows: Rows,
        *,
        door: Int[Array, " 3"],
        first: Int[Array, ""],
    ) -> Float[Array, "T d"]:
        mailbox = Mailbox.at(door, first, Layout.of(len(x), choice.experts.shape[1], x.shape[1]))
        each, places, misses = of_window(x, choice.experts, table, stack, rows, self.tuning, mailbox)
        return combine(each, choice.weights, places, live_rows(rows), (mailbox, misses), tuning=self.tuning)

    def weighted_sum(
        self, each: Float[Array, "T k d"], weights: Float[Array, "T k"], rows: Rows
    ) -> Float[Array, "T d"]:
        if not self.supports(SumSpec()):
            return super().weighted_sum(each, weights, rows)
        return combine(each.reshape(weights.size, -1), weights, None, live_rows(rows), tuning=self.tuning)

    def norm(
        self, x: Float[Array, "T ... d"], weight: Floats, epsilon: float, rows: Rows
    ) -> Float[Array, "T ... d"]:
        if not self._fuses(SumSpec(), rows):
            return super().norm(x, weight, epsilon, rows)
        streams, weights = x.reshape(len(x), -1, x.shape[-1]), weight.reshape(-1, x.shape[-1])
        normed = rowwise.sum_products(
            streams, None, weights, live_rows(rows), epsilon=epsilon, tuning=self.tuning
        )
        return normed.reshape(x.shape)

    def inner(self, a: Float[Array, "T C d"], b: Float[Array, "T C d"], rows: Rows) -> Float[Array, "T C"]:
        if not self._fuses(SumSpec(), rows):
            return super().inner(a, b, rows)
        return rowwise.sum_products(a, b, None, live_rows(rows), tuning=self.tuning)

    def _fuses(self, spec: Spec, rows: Rows) -> bool:
        return not rows.prefill and self.supports(spec)

    def _reaches(self, spec: Spec, pools: Array | KVCache) -> bool:
        largest = max(pool.size for pool in jax.tree.leaves(pools))
        return self.supports(spec) and self.supports(PoolSpec(size=largest))

    def mix_streams(
        self, h: Float[Array, "T C d"], norm: Normalizer, inward: Sequence[Matrix], up: Matrix, rows: Rows
    ) -> tuple[Float[Array, "T d"], list[Float[Array, "T N"]]]:
        _, streams, width = h.shape
        spec = StreamsSpec(streams=streams, width=width)
        if not (self._fuses(spec, rows) and all(map(self.handles, [*inward, up]))):
            return super().mix_streams(h, norm, inward, up, rows)
        x, live = self.norm(h, norm.weight, norm.epsilon, rows), live_rows(rows)
        inputs = inputs_for(x.reshape(len(x), -1), inward, live, self.tuning)
        stacks = list(map(stack_of, inward))
        low, *others = matvec.matvec(inputs, stacks, live, silu_of=1 / streams, tuning=self.tuning)
        mean = matvec.gated_mean(
            inputs_for(low, [up], live, self.tuning), stack_of(up), x, live, tuning=self.tuning
        )
        return mean, others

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
        # The gate is fused with the rounding.
        takes_int8 = self.handles(weight) and not weight.format.is_float
        if not (takes_int8 and self._fuses(spec, rows)):
            return super().gated_dense(spec, x, gate, weight, rows, norm=norm)
        live = live_rows(rows)
        rounded = rowwise.gate_and_round(
            x, gate, _norm(norm), live, silu=spec.silu, group=weight.format.group, tuning=self.tuning
        )
        return matvec.matvec(Activations(None, [rounded]), [stack_of(weight)], live, tuning=self.tuning)[0]

    def norm_and_rotate(
        self, parts: Sequence[Heads], rope: Rope, rows: Rows
    ) -> list[Float[Array, "T heads D"]]:
        width = parts[0].x.shape[-1]
        if not self._fuses(RopeSpec(width=width), rows):
            return super().norm_and_rotate(parts, rope, rows)
        pairing = rowwise.Pairing.of(len(rope.frequencies), width, adjacent=rope.adjacent)
        heads = [
            rowwise.RopeInput(x, _norm(norm), *rope.cos_and_sin(at), scale) for x, norm, at, scale in parts
        ]
        return rowwise.norm_and_rotate(heads, pairing, live_rows(rows), tuning=self.tuning)

    def route(self, spec: RouterSpec, logits: Float[Array, "T E"], rows: Rows) -> ExpertChoice:
        if not self.supports(spec):
            return super().route(spec, logits, rows)
        rule = routing.Softmax(spec.used, spec.scale)
        return ExpertChoice(*routing.route(rule, logits, rows.count[None], tuning=self.tuning))

    def route_balanced(
        self, spec: BalancedRouterSpec, logits: Float[Array, "T E"], bias: Float[Floats, " E"], rows: Rows
    ) -> ExpertChoice:
        if not self.supports(spec):
            return super().route_balanced(spec, logits, bias, rows)
        rule = routing.Balanced(bias, least_total=LEAST_TOTAL, **dataclasses.asdict(spec))
        return ExpertChoice(*routing.route(rule, logits, rows.count[None], tuning=self.tuning))

    def write_kv(
        self,
        spec: AttentionSpec,
        cache: KVCache,
        k: Float[Array, "T G D"],
        v: Float[Array, "T G Dv"],
        rows: Rows,
    ) -> KVCache:
        if rows.prefill or cache.keys.scales is None or not self._reaches(spec, cache):
            return super().write_kv(spec, cache, k, v, rows)
        place = rows.pages, rows.sequence, rows.position
        return _cache_of(rowwise.store(_pools(cache), [k, v], *place, live_rows(rows), tuning=self.tuning))

    def attend(
        self,
        spec: AttentionSpec,
        q: Float[Array, "T H D"],
        cache: KVCache,
        rows: Rows,
        sparsity: Sparsity | None = None,
        sinks: Float[Floats, " H"] | None = None,
    ) -> Float[Array, "T H Dv"]:
        # Without tensor cores, rows that see the same keys want cuBLAS: ours reaches a seventh of the F32 rate.
        wants_blas = rows.prefill and sparsity is None and not self.tuning.tensor_cores
        if wants_blas or not self._reaches(spec, cache):
            return super().attend(spec, q, cache, rows, sparsity, sinks)
        sight = _sight(rows, sparsity, spec.sliding_window)
        return attention.attend(q, *_pools(cache), sight, sinks, many=rows.prefill, tuning=self.tuning)

    def copy_to_host(self, kv: HostKV, page: KVCache, places: Int[Array, " S"]) -> HostKV:
        tiers = block_cache.write(_tiers(kv), _pools(page), places, tuning=self.tuning)
        return kv.replace(card=_cache_of(tiers.card))

    def copy_from_host(self, kv: HostKV, page: Int[Array, ""]) -> KVCache:
        return _cache_of(block_cache.read(_tiers(kv), page[None], size=kv.page, tuning=self.tuning))

    def attend_host_kv(
        self,
        q: Float[Array, "T H D"],
        kv: HostKV,
        rows: Rows,
        sparsity: Sparsity,
        sinks: Float[Floats, " H"] | None = None,
    ) -> tuple[Float[Array, "T H Dv"], HostKV]:
        args = q, _tiers(kv), _sight(rows, sparsity), sinks
        if rows.prefill:
            return block_cache.attend_chunk(*args, page_size=kv.page, tuning=self.tuning), kv
        mixed, tiers = block_cache.attend_window(*args, page_size=kv.page, tuning=self.tuning)
        return mixed, kv.replace(card=_cache_of(tiers.card), directory=tiers.directory)

    def select_blocks(
        self,
        spec: IndexerSpec,
        q: Float[Array, "T heads D"],
        keys: Float[Array, "P blocks D"],
        rows: Rows,
    ) -> Int[Array, "T budget"]:
        if not self._reaches(spec, keys):
            return super().select_blocks(spec, q, keys, rows)
        sight = rows.pages, rows.sequence, rows.length // spec.block, rows.count[None]
        return selection.select_blocks(q, keys, *sight, budget=spec.budget, tuning=self.tuning)

    def delta_window(
        self, spec: DeltaSpec, x: Projected, intake: Intake, state: Logged, rows: Rows
    ) -> tuple[Float[Array, "T Hv Ds"], Logged]:
        if not self._fuses(spec, rows):
            return super().delta_window(spec, x, intake, state, rows)
        first, stop = runs(rows)
        window = delta_log.WindowRows(
            count=rows.count[None],
            sequence=rows.sequence,
            position=rows.position,
            settled=rows.settled,
            first=first.astype(jnp.int32),
            stop=stop,
        )
        after, q, table = delta_log.record(
            delta_log.Rings(state.inputs, *state.log, state.folded),
            x,
            (intake.taps, intake.rate, intake.bias),
            window,
            epsilon=intake.epsilon,
            tuning=self.tuning,
        )
        log = Steps(after.k, after.v, after.beta, after.decay)
        memory, out = delta.delta_steps(state.memory, q, log, table, grouped=spec.grouped, tuning=self.tuning)
        return out, Logged(memory, after.folded, log, after.inputs)

    def delta_steps(
        self, spec: DeltaSpec, memory: Memory, q: Float[Array, "T Hk Ds"], log: Steps, replay: Replay
    ) -> tuple[Memory, Float[Array, "T Hv Ds"]]:
        if not self.supports(spec):
            return super().delta_steps(spec, memory, q, log, replay)
        return delta.delta_steps(memory, q, log, replay.table(), grouped=spec.grouped, tuning=self.tuning)

    def delta_chunks(
        self, spec: DeltaSpec, memory: Memory, q: Float[Array, "T Hk Ds"], steps: Steps, rows: Rows
    ) -> tuple[Memory, Float[Array, "T Hv Ds"]]:
        if not self.supports(spec):
            return super().delta_chunks(spec, memory, q, steps, rows)
        run = jnp.stack([rows.sequence[0], rows.position[0], rows.count])
        return delta.delta_chunk(memory, q, steps, run, grouped=spec.grouped, tuning=self.tuning)

    def sample(self, raw: Float[Array, "W V"], logits: Float[Array, "W V"], draw: Draw) -> Drawn:
        if not self.supports(SamplerSpec()):
            return super().sample(raw, logits, draw)
        return self.sample_each(raw, logits, jax.tree.map(lambda x: x[None], draw))[0]

    def sample_each(
        self, raw: Float[Array, "T V"], logits: Float[Array, "T V"], draws: Draw
    ) -> Float[Array, "draws 2 W"]:
        return sampling.sample(raw, logits, draws, longest=WINDOW, tuning=self.tuning)
