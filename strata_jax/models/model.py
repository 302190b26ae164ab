"""A whole model, the part of one that a stage runs, and the steps of reading one that architectures share."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.base import struct
from strata_jax.config import MAX_LAYERS, Config
from strata_jax.kernels.interface import Kernels, Needs
from strata_jax.kernels.quantized import Matrix, QuantizedArray, is_quantized, static
from strata_jax.kernels.reference.rowwise import ExpertChoice
from strata_jax.kernels.reference.sampling import Drawn
from strata_jax.kernels.rows import PAGE, Rows
from strata_jax.kernels.specs import SamplerSpec, SumSpec
from strata_jax.models.layers.basic import Linear
from strata_jax.models.layers.block import Block, Connection, Embedding, Head, LayerEdit, Residual
from strata_jax.models.layers.mtp import Mtp
from strata_jax.models.layers.ngram import NgramTable
from strata_jax.models.reader import TensorReader
from strata_jax.models.state import Capacity, LayerStates
from strata_jax.weights.model_file import MappedFile, ModelFile

_USUAL_INTERVAL = 4  # layers of a hybrid for each one with attention


class Output(NamedTuple):
    """What a stage gives for some rows."""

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
    first: int = static(default=0)  # the number of its first layer, which labels a profile

    def new_state(self, capacity: Capacity) -> LayerStates:
        return LayerStates.zeros(self.blocks, capacity)

    def __call__(
        self,
        x: Residual | QuantizedArray,
        ngrams: Matrix | None,
        states: LayerStates,
        rows: Rows,
        kernels: Kernels,
        keep: tuple[int, ...] = (),
        edits: LayerEdit | None = None,
    ) -> tuple[Output, LayerStates]:
        h = self.embedding(x) if self.embedding and isinstance(x, QuantizedArray) else jnp.asarray(x)
        routings, residuals = [], []
        for layer, (block, own_rows) in enumerate(
            zip(self.blocks, states.rows_by_layer(rows, kernels), strict=True)
        ):
            edit = LayerEdit(edits.shift[layer], edits.muted[layer]) if edits else None
            with jax.named_scope(f"layer{self.first + layer}"):
                is_last = bool(rows.prefill and self.head) and layer == len(self.blocks) - 1
                state, own_ngrams = states.of(layer), ngrams if block.ple else None
                h, state, routing = block(h, state, own_rows, kernels, own_ngrams, edit, is_last=is_last)
            states = states.with_state(layer, state)
            residuals.append(h)
            if routing:
                routings.append(routing)
        logits = self.head(h, rows, kernels) if self.head and not rows.prefill else None
        stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *routings) if routings else None
        return Output(h, logits, stacked, tuple(residuals[i] for i in keep)), states


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """A whole model, on the host. Its token tables are never placed: stages are given the rows that they need."""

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
    # A digest of each weight that is not the file's, by its public name.
    changed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    sidecar: ModelFile | None = None  # the file of its MTP block, if that is not its own
    notes: tuple[str, ...] = ()  # for its user

    @property
    def all_blocks(self) -> tuple[Block, ...]:
        """The layers, and then the MTP block if there is one."""
        return (*self.blocks, self.mtp.block) if self.mtp else self.blocks

    @property
    def is_tied(self) -> bool:
        """Whether the token table is also the output matrix."""
        return self.head.output.weight is self.tokens

    @property
    def expert_layers(self) -> list[int]:
        """The layers that route. Routings and profiles have a line for each."""
        return [layer for layer, block in enumerate(self.blocks) if block.ffn.experts]

    @property
    def page(self) -> int:
        """How many positions a KV page holds."""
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
            layers.start,
        )


def needs_of(model: Model, config: Config, capacity: Capacity) -> Needs:
    """List what a model asks of its kernels. The capacity counts, since a pool can be too large for a GPU's."""
    leaves = jax.tree.leaves((model.blocks, model.head, model.mtp), is_leaf=is_quantized)
    specs = [spec for block in model.all_blocks for spec in block.specs(capacity)]
    specs += [SumSpec(), SamplerSpec()]
    weights = list(filter(is_quantized, leaves))
    return Needs(weights=weights, kv=config.kv, specs=list(dict.fromkeys(specs)), window=capacity.window)


def main_layers(reader: TensorReader) -> int:
    """Count the layers without the MTP blocks, which `block_count` includes."""
    layers = reader.size("block_count", most=MAX_LAYERS) - reader.count("nextn_predict_layers", 0)
    if layers < 1:
        raise reader.error("has no layers but MTP blocks")
    return layers


def is_attention(reader: TensorReader, layer: int) -> bool:
    """Whether a hybrid's layer has attention, and not a delta net."""
    if layer >= main_layers(reader):
        return True
    if reader.setting("attention.recurrent_layers", None) is not None:
        return not reader.block(layer).flag("attention.recurrent_layers")
    return (layer + 1) % reader.size("full_attention_interval", _USUAL_INTERVAL) == 0


def sliding_window_of(reader: TensorReader, layer: int, period: int | None = None) -> int:
    """Return how many positions a layer sees, or 0 for all. With a period, the last layer of each sees all."""
    key = "attention.sliding_window_pattern"
    if period is None or isinstance(reader.setting(key, None), list):
        slides = reader.block(layer).flag(key)
    else:
        period = reader.count(key, period)
        slides = not period or (layer + 1) % period != 0
    return reader.size("attention.sliding_window") if slides else 0


def assemble(
    reader: TensorReader,
    read_block: Callable[[TensorReader, int], Block],
    final: Connection,
    embedding: Embedding,
    *,
    divisor: float = 1.0,
    cap: float = 0.0,
    may_tie: bool = True,
) -> Model:
    """Make a model of the blocks that `read_block` gives, between the token table and the head."""
    tokens = reader.matrix("token_embd", None, reader.size("embedding_length"))
    is_tied = may_tie and not reader.has("output")
    output = Linear(tokens) if is_tied else Linear.read(reader, "output", *tokens.shape)
    return Model(
        tokens=tokens,
        embedding=embedding,
        blocks=tuple(read_block(reader.block(layer), layer) for layer in range(main_layers(reader))),
        head=Head(final, output, divisor, cap),
        context=reader.size("context_length"),
        mapped=reader.file.mapped,
    )
