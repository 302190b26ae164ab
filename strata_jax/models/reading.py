"""What the architectures' readers share: which layers a file has, of what kind, and the two ends round them."""

from collections.abc import Callable

from strata_jax.base.config import MAX_LAYERS
from strata_jax.models.block import Block, Connection, Embedding, Head
from strata_jax.models.layers import Linear
from strata_jax.models.model import Model
from strata_jax.models.source import TensorReader

_USUAL_INTERVAL = 4  # layers of a hybrid for each one with attention


def main_layers(source: TensorReader) -> int:
    """`block_count` includes the MTP blocks."""
    layers = source.size("block_count", most=MAX_LAYERS) - source.count("nextn_predict_layers", 0)
    if layers < 1:
        raise source.error("has no layers but MTP blocks")
    return layers


def is_attention(source: TensorReader, layer: int) -> bool:
    """In a hybrid, whether a layer has attention or a delta net."""
    if layer >= main_layers(source):
        return True
    if source.setting("attention.recurrent_layers", None) is not None:
        return not source.block(layer).flag("attention.recurrent_layers")
    return (layer + 1) % source.size("full_attention_interval", _USUAL_INTERVAL) == 0


def window_of(source: TensorReader, layer: int, period: int | None = None) -> int:
    """How many positions a layer sees, or 0 for all. With a period, the last layer of each sees all."""
    key = "attention.sliding_window_pattern"
    if period is None or isinstance(source.setting(key, None), list):
        slides = source.block(layer).flag(key)
    else:
        period = source.count(key, period)
        slides = not period or (layer + 1) % period != 0
    return source.size("attention.sliding_window") if slides else 0


def assemble(
    source: TensorReader,
    read_block: Callable[[TensorReader, int], Block],
    final: Connection,
    embedding: Embedding,
    *,
    divisor: float = 1.0,
    cap: float = 0.0,
    may_tie: bool = True,
) -> Model:
    """A model of the blocks that `read_block` gives, between the token table and the head."""
    tokens = source.matrix("token_embd", None, source.size("embedding_length"))
    is_tied = may_tie and not source.has("output")
    output = Linear(tokens) if is_tied else Linear.read(source, "output", *tokens.shape)
    return Model(
        tokens=tokens,
        embedding=embedding,
        blocks=tuple(read_block(source.block(layer), layer) for layer in range(main_layers(source))),
        head=Head(final, output, divisor, cap),
        context=source.size("context_length"),
        mapped=source.file.mapped,
    )
