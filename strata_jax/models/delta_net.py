"""The gated delta net: linear attention whose memory cannot be wound back.

So the memory only ever takes committed steps. A window logs its inputs, reads through the log, and
folds in the steps that have been committed since the window before it.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from strata_jax.models.layers import Norm, static
from strata_jax.models.source import Source
from strata_jax.models.state import History, Saved, StateNode, StateSpec, convolve, placed, write_ring
from strata_jax.ops.delta import Memory, Replay, Steps
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import Floats


class DeltaState(StateNode):
    memory: Memory
    folded: Int[Array, " B"]  # steps that the memory has taken
    log: Steps
    inputs: History  # of the convolution

    def commit(self, sequence: Int[Array, " 1"], length: Int[Array, " 1"], kernels: Kernels) -> Self:
        """Fold in the logged steps before `length`."""
        folded = jnp.minimum(self.folded[sequence], length)
        replay = Replay(sequence, folded, length, length, length, folded == 0)
        memory, _ = kernels.delta_steps(self.memory, jnp.zeros_like(self.log.k[0, :1]), self.log, replay)
        return self.replace(memory=memory, folded=self.folded.at[sequence].set(length))

    def save(self, since: int, length: int) -> Saved:
        assert np.asarray(self.folded)[0] == length, "commit first"
        memory = np.asarray(self.memory)[0]
        return self.inputs.save(since, length) | {
            "memory": memory.copy() if length else np.zeros_like(memory)
        }

    def load(self, saved: Saved, length: int) -> Self:
        return self.replace(
            memory=placed(self.memory, 0, saved["memory"]),
            folded=placed(self.folded, 0, length),
            log=jax.tree.map(lambda x: placed(x, 0, 0), self.log),
            inputs=self.inputs.load(saved, length),
        )


def _window(
    state: DeltaState, q: Array, steps: Steps, rows: Rows, kernels: Kernels
) -> tuple[Array, DeltaState]:
    log = Steps(*(write_ring(ring, x, rows) for ring, x in zip(state.log, steps, strict=True)))
    sequence, start = rows.sequence, rows.position
    first = rows.live & (sequence != jnp.pad(sequence, (1, 0), constant_values=-1)[:-1])
    stop = jnp.where(sequence[:, None] == sequence, rows.length, 0).max(axis=1)
    folded = jnp.where(first, jnp.minimum(state.folded[sequence], start), stop)  # later rows do nothing
    memory, out = kernels.delta_steps(
        state.memory, q, log, Replay(sequence, folded, rows.settled, start, stop, folded == 0)
    )
    at = jnp.where(first, sequence, len(state.folded))
    return out, state.replace(
        memory=memory, log=log, folded=state.folded.at[at].set(jnp.maximum(folded, rows.settled), mode="drop")
    )


def _chunk(
    state: DeltaState, q: Array, steps: Steps, rows: Rows, kernels: Kernels
) -> tuple[Array, DeltaState]:
    state = state.commit(rows.sequence[:1], rows.position[:1], kernels)
    memory, out = kernels.delta_chunks(state.memory, q, steps, rows)
    return out, state.replace(memory=memory, folded=state.folded.at[rows.sequence[0]].add(rows.count))


class DeltaNet(struct.PyTreeNode):
    projections: list[QuantizedArray]  # qkv, output gate, beta, alpha
    taps: Float[Floats, "taps X"]
    rate: Float[Floats, " Hv"]  # negative
    bias: Float[Floats, " Hv"]
    norm: Norm
    output: QuantizedArray
    key_heads: int = static()
    silu_gate: bool = static()  # else a sigmoid; no key in the file says which

    @classmethod
    def read(cls, source: Source, *, silu_gate: bool) -> Self:
        d, width = source.size("embedding_length"), source.size("ssm.state_size")
        key_heads, heads = source.size("ssm.group_count"), source.size("ssm.time_step_rank")
        if heads % key_heads:
            raise source.error(
                f"has {heads} delta-net value heads, which {key_heads} key heads do not divide"
            )
        channels = (2 * key_heads + heads) * width
        return cls(
            projections=source.matrices({"attn_qkv": channels, "attn_gate": heads * width}, d)
            + source.matrices({"ssm_beta": heads, "ssm_alpha": heads}, d),
            taps=source.floats("ssm_conv1d", channels, source.size("ssm.conv_kernel")).T.copy(),
            rate=source.floats("ssm_a", heads),
            bias=source.floats("ssm_dt.bias", heads),
            norm=Norm.read(source, "ssm_norm", width),
            output=source.matrix("ssm_out", d, heads * width),
            key_heads=key_heads,
            silu_gate=silu_gate,
        )

    @property
    def width(self) -> int:
        return self.norm.weight.shape[0]

    def new_state(self, spec: StateSpec) -> DeltaState:
        heads, width, (taps, channels) = self.rate.shape[0], self.width, self.taps.shape
        shapes = (self.key_heads, width), (heads, width), (heads,), (heads,)
        return DeltaState(
            jnp.zeros((spec.sequences, heads, width, width), jnp.float32),
            jnp.zeros(spec.sequences, jnp.int32),
            Steps(*(jnp.zeros((spec.sequences, spec.pending, *shape), jnp.float32) for shape in shapes)),
            History.zeros(spec, taps - 1, channels),
        )

    def __call__(
        self, x: Float[Array, "T d"], state: DeltaState, rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], DeltaState]:
        mixed, gate, beta, alpha = kernels.dense(x, self.projections, rows)
        mixed, inputs = convolve(mixed, self.taps, state.inputs, rows)
        qk, v = jnp.split(mixed.reshape(len(x), -1, self.width), [2 * self.key_heads], axis=1)
        q, k = jnp.split(qk * lax.rsqrt((qk * qk).sum(axis=-1, keepdims=True) + self.norm.epsilon), 2, axis=1)
        steps = Steps(k, v, jax.nn.sigmoid(beta), jax.nn.softplus(alpha + self.bias) * self.rate)
        advance = _chunk if rows.prefill else _window
        out, state = advance(state.replace(inputs=inputs), q * self.width**-0.5, steps, rows, kernels)
        gate = jax.nn.silu(gate) if self.silu_gate else jax.nn.sigmoid(gate)
        gated = self.norm(out, rows, kernels).reshape(gate.shape) * gate
        return kernels.dense(gated, [self.output], rows)[0], state
