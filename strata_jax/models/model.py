"""A whole model on the host, and the part of one that a stage runs."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from strata_jax.models.block import Block, BlockState, Embedding, Head, LayerEdit, Residual
from strata_jax.models.mtp import Mtp
from strata_jax.models.ple import NgramTable
from strata_jax.models.state import Capacity
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import PAGE, Rows
from strata_jax.ops.rowwise import ExpertChoice
from strata_jax.ops.sampling import Drawn
from strata_jax.weights.mapped import MappedFile
from strata_jax.weights.model_file import ModelFile


class Output(NamedTuple):
    hidden: Residual
    logits: Float[Array, "T V"] | None  # of a window, on the last stage
    routing: ExpertChoice | None  # of the part's expert layers, stacked
    kept: tuple[Residual, ...]  # after the layers that were asked for
    drawn: Drawn | None = None  # where the stage's program has sampled


class ModelSlice(struct.PyTreeNode):
    """Consecutive layers, with the embedding if they are the first and the head if the last."""

    embedding: Embedding | None
    blocks: tuple[Block, ...]
    head: Head | None

    def new_state(self, capacity: Capacity) -> list[BlockState]:
        return [block.new_state(capacity) for block in self.blocks]

    def __call__(
        self,
        x: Residual | QuantizedArray,
        ngrams: QuantizedArray | None,
        states: list[BlockState],
        rows: Rows,
        kernels: Kernels,
        keep: tuple[int, ...] = (),
        edits: LayerEdit | None = None,
    ) -> tuple[Output, list[BlockState]]:
        h = self.embedding(x) if self.embedding and isinstance(x, QuantizedArray) else jnp.asarray(x)
        after, routings, residuals = [], [], []
        for layer, (block, state) in enumerate(zip(self.blocks, states, strict=True)):
            edit = LayerEdit(edits.shift[layer], edits.muted[layer]) if edits else None
            h, state, routing = block(h, state, rows, kernels, ngrams if block.ple else None, edit)
            after.append(state)
            residuals.append(h)
            if routing:
                routings.append(routing)
        logits = self.head(h, rows, kernels) if self.head and not rows.prefill else None
        stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *routings) if routings else None
        return Output(h, logits, stacked, tuple(residuals[i] for i in keep)), after


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """The token tables are never placed on a device: stages are given the rows they need."""

    tokens: QuantizedArray
    embedding: Embedding
    blocks: tuple[Block, ...]
    head: Head
    context: int
    ngrams: NgramTable | None = None
    mtp: Mtp | None = None
    mtp_tokens: QuantizedArray | None = None  # None: `tokens`
    common_tokens: Int[np.ndarray, " n"] | None = None  # the commonest first, as a fitted head counted them
    mapped: tuple[MappedFile, ...] = ()  # the files that its tensors are views of
    settings_digest: str = ""  # of the keys that it was read with
    sidecar: ModelFile | None = None  # the file of its MTP block, if that is not its own
    notes: tuple[str, ...] = ()  # for its user

    @property
    def all_blocks(self) -> tuple[Block, ...]:
        """With the MTP block."""
        return (*self.blocks, self.mtp.block) if self.mtp else self.blocks

    @property
    def expert_layers(self) -> list[int]:
        """Those that route. Routings and profiles have a line for each."""
        return [layer for layer, block in enumerate(self.blocks) if block.ffn.experts]

    @property
    def page(self) -> int:
        """Positions in a page."""
        return math.lcm(PAGE, *(block.mixer.page_unit for block in self.all_blocks))

    @property
    def can_cut_back(self) -> bool:
        """Whether the main layers keep everything in pages, so that a sequence can resume from any length."""
        return all(block.mixer.can_cut_back and not block.ple for block in self.blocks)

    def part(self, layers: range) -> ModelSlice:
        first, last = layers.start == 0, layers.stop == len(self.blocks)
        return ModelSlice(
            self.embedding if first else None,
            self.blocks[layers.start : layers.stop],
            self.head if last else None,
        )
