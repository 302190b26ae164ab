"""Llama, Granite, Qwen2 and Qwen3, dense or with experts: attention and a feed-forward, each behind a norm."""

from strata_jax.kernels.reference.rowwise import Rope
from strata_jax.models.layers.attention import Attention, head_width
from strata_jax.models.layers.basic import Norm, PreNorm
from strata_jax.models.layers.block import Block, Embedding
from strata_jax.models.layers.feed_forward import read_feed_forward
from strata_jax.models.layers.rope import read_rope
from strata_jax.models.model import Model, assemble
from strata_jax.models.reader import TensorReader

_STILL = Rope(frequencies=(0.0,), adjacent=True)


def _scale(reader: TensorReader, key: str) -> float:
    """Read a scale that only Granite sets. It is 1 in the others."""
    return float(reader.number(key, 0)) or 1.0


def _rope(reader: TensorReader) -> Rope:
    if reader.architecture == "granite" and not reader.flag("rope.scaling.finetuned", True):
        return _STILL  # the converter's way of saying that the model has no positions
    return read_rope(reader, head_width(reader), adjacent=not reader.architecture.startswith("qwen"))


def _block(reader: TensorReader, layer: int) -> Block:
    scale = _scale(reader, "residual_scale")
    return Block(
        PreNorm(Norm.read(reader, "attn_norm"), scale),
        Attention.read(reader, normed=reader.architecture.startswith("qwen3"), rope=_rope(reader)),
        PreNorm(Norm.read(reader, "ffn_norm"), scale),
        read_feed_forward(reader),
    )


def read_model(reader: TensorReader) -> Model:
    final = PreNorm(Norm.read(reader, "output_norm"))
    embedding = Embedding(_scale(reader, "embedding_scale"))
    return assemble(reader, _block, final, embedding, divisor=_scale(reader, "logit_scale"))
