"""`llama`, `granitemoe` and `qwen3moe`: attention and a feed-forward, each behind a norm."""

from strata_jax.models.attention import Attention
from strata_jax.models.block import Block, Embedding
from strata_jax.models.feed_forward import read_feed_forward
from strata_jax.models.layers import Norm, PreNorm
from strata_jax.models.model import Model, assemble
from strata_jax.models.source import Source


def _scale(source: Source, key: str) -> float:
    """Only Granite sets these."""
    return float(source.number(key, 0)) or 1.0


def _block(source: Source, layer: int) -> Block:
    d, scale = source.size("embedding_length"), _scale(source, "residual_scale")
    return Block(
        PreNorm(Norm.read(source, "attn_norm", d), scale),
        Attention.read(source, qwen=source.architecture == "qwen3moe"),
        PreNorm(Norm.read(source, "ffn_norm", d), scale),
        read_feed_forward(source),
    )


def read_model(source: Source) -> Model:
    final = PreNorm(Norm.read(source, "output_norm", source.size("embedding_length")))
    return assemble(
        source, _block, final, Embedding(_scale(source, "embedding_scale")), _scale(source, "logit_scale")
    )
