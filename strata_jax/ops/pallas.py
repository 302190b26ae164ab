"""The Pallas kernels, for NVIDIA cards of compute capability 6.1 and up.

A launch costs about as much as a small step's work, so a window's steps are fused. In a chunk, XLA runs them,
but for those that would be loops or sorts there.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels import attention, delta, delta_log, matvec, routing, rowwise, sampling, selection
from pallas_kernels.backend import MAX_ELEMENTS
from pallas_kernels.decoders import RUN
from pallas_kernels.products import Inputs
from strata_jax.ops.attention import Sparsity
from strata_jax.ops.delta import Memory, Replay, Steps
from strata_jax.ops.delta_window import Intake, Logged, Projected, runs
from strata_jax.ops.kv_cache import CachedRows, KVCache
from strata_jax.ops.pallas_products import PallasProducts, live_rows, stack_of
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import LEAST_TOTAL, ExpertChoice, Floats, Heads, Normalizer, Rope
from strata_jax.ops.sampling import Draw, Drawn
from strata_jax.ops.specs import (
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
)

_NARROWEST = 16  # head
_STREAMS = (1, 2, 4)  # that `matvec.gated_mean` takes


def _norm(norm: Normalizer | None) -> rowwise.Norm | None:
    return rowwise.Norm(norm.weight, norm.epsilon) if norm else None


def _pools(cache: KVCache) -> list[attention.Cached]:
    return [attention.Cached(cached.items, cached.scales) for cached in (cache.keys, cache.values)]


@dataclasses.dataclass(frozen=True)
class PallasKernels(PallasProducts):
    @property
    def name(self) -> str:
        return "pallas" if self.tuning.tensor_cores else "ptx"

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
                    spec, RouterSpec | BalancedRouterSpec | ActivationSpec | ByHeadSpec | SamplerSpec
                )

    def _fuses(self, spec: Spec, rows: Rows) -> bool:
        return not rows.prefill and self.supports(spec)

    def _reaches(self, spec: Spec, pools: Array | KVCache) -> bool:
        largest = max(pool.size for pool in jax.tree.leaves(pools))
        return self.supports(spec) and self.supports(PoolSpec(size=largest))

    def mix_streams(
        self, x: Float[Array, "T C d"], inward: Sequence[QuantizedArray], up: QuantizedArray, rows: Rows
    ) -> tuple[Float[Array, "T d"], list[Float[Array, "T N"]]]:
        _, streams, width = x.shape
        spec = StreamsSpec(streams=streams, width=width)
        if not (self._fuses(spec, rows) and all(map(self.handles, [*inward, up]))):
            return super().mix_streams(x, inward, up, rows)
        live = live_rows(rows)
        inputs = self._inputs(x.reshape(len(x), -1), inward, live)
        stacks = list(map(stack_of, inward))
        low, *others = matvec.matvec(inputs, stacks, live, silu_of=1 / streams, tuning=self.tuning)
        mean = matvec.gated_mean(self._inputs(low, [up], live), stack_of(up), x, live, tuning=self.tuning)
        return mean, others

    def gated_dense(
        self,
        spec: GateSpec,
        x: Float[Array, "T heads D"],
        gate: Float[Array, "T heads D"],
        weight: QuantizedArray,
        rows: Rows,
        *,
        norm: Normalizer | None = None,
    ) -> Float[Array, "T N"]:
        # The gate is fused with the rounding.
        takes_int8 = self.handles(weight) and not weight.format.is_float
        if not (takes_int8 and self._fuses(spec, rows)):
            return super().gated_dense(spec, x, gate, weight, rows, norm=norm)
        live = live_rows(rows)
        rounded = rowwise.gate_and_round(x, gate, _norm(norm), live, silu=spec.silu, tuning=self.tuning)
        return matvec.matvec(Inputs(None, rounded), [stack_of(weight)], live, tuning=self.tuning)[0]

    def norm_and_rotate(
        self, parts: Sequence[Heads], rotation: Rope, rows: Rows
    ) -> list[Float[Array, "T heads D"]]:
        width = parts[0].x.shape[-1]
        if not self._fuses(RopeSpec(width=width), rows):
            return super().norm_and_rotate(parts, rotation, rows)
        pairing = rowwise.Pairing.of(len(rotation.frequencies), width, adjacent=rotation.adjacent)
        heads = [
            rowwise.Heads(x, _norm(norm), *rotation.cos_and_sin(at), scale) for x, norm, at, scale in parts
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

    def enter(
        self,
        spec: AttentionSpec,
        cache: KVCache,
        k: Float[Array, "T G D"],
        v: Float[Array, "T G D"],
        rows: Rows,
    ) -> KVCache:
        if rows.prefill or cache.keys.scales is None or not self._reaches(spec, cache):
            return super().enter(spec, cache, k, v, rows)
        place = rows.pages, rows.sequence, rows.position
        keys, values = rowwise.store(_pools(cache), [k, v], *place, live_rows(rows), tuning=self.tuning)
        return KVCache(CachedRows(*keys), CachedRows(*values))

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
        sight = attention.Sight(
            count=rows.count[None],
            length=rows.length,
            sequence=rows.sequence,
            pages=rows.pages,
            chosen=sparsity.chosen if sparsity else None,
            block=sparsity.block if sparsity else 0,
            window=spec.window,
        )
        return attention.attend(q, *_pools(cache), sight, sinks, many=rows.prefill, tuning=self.tuning)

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
        window = delta_log.Window(
            count=rows.count[None],
            sequence=rows.sequence,
            position=rows.position,
            settled=rows.settled,
            first=first.astype(jnp.int32),
            stop=stop,
        )
        after, q, table = delta_log.record(
            delta_log.State(state.inputs, *state.log, state.folded),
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
        return sampling.sample(raw, logits, draw, tuning=self.tuning)
