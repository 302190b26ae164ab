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


def _scale(source: TensorReader, key: str) -> float:
    """Read a scale that only Granite sets. It is 1 in the others."""
    return float(source.number(key, 0)) or 1.0


def _rope(source: TensorReader) -> Rope:
    if source.architecture == "granite" and not source.flag("rope.scaling.finetuned", True):
        return _STILL  # the converter's way of saying that the model has no positions
    return read_rope(source, head_width(source), adjacent=not source.architecture.startswith("qwen"))


def _block(source: TensorReader, layer: int) -> Block:
    scale = _scale(source, "residual_scale")
    return Block(
        PreNorm(Norm.read(source, "attn_norm"), scale),
        Attention.read(source, normed=source.architecture.startswith("qwen3"), rope=_rope(source)),
        PreNorm(Norm.read(source, "ffn_norm"), scale),
        read_feed_forward(source),
    )


def read_model(source: TensorReader) -> Model:
    final = PreNorm(Norm.read(source, "output_norm"))
    embedding = Embedding(_scale(source, "embedding_scale"))
    return assemble(source, _block, final, embedding, divisor=_scale(source, "logit_scale"))
