"""`qwen35` and `qwen35moe`: delta nets, with gated attention in every few layers."""

from strata_jax.models.attention import Attention
from strata_jax.models.block import Block, Embedding
from strata_jax.models.delta_net import DeltaNet
from strata_jax.models.feed_forward import read_feed_forward
from strata_jax.models.layers import Norm, PreNorm
from strata_jax.models.model import Model, assemble, is_attention
from strata_jax.models.mtp import Mtp
from strata_jax.models.source import Source


def _norm(source: Source, name: str) -> Norm:
    return Norm.read(source, name, source.size("embedding_length"))


def _block(source: Source, layer: int) -> Block:
    attends = is_attention(source, layer)
    return Block(
        PreNorm(_norm(source, "attn_norm")),
        Attention.read(source, qwen=True, gated=True) if attends else DeltaNet.read(source, silu_gate=True),
        PreNorm(_norm(source, "post_attention_norm")),
        read_feed_forward(source),
    )


def read_model(source: Source) -> Model:
    return assemble(source, _block, PreNorm(_norm(source, "output_norm")), Embedding())


def read_mtp(source: Source, layer: int, model: Model) -> Mtp:
    d, main_norm = source.size("embedding_length"), model.head.connection.norm
    own_norm = source.has("nextn.shared_head_norm")
    return Mtp(
        token_norm=_norm(source, "nextn.enorm"),
        hidden_norm=_norm(source, "nextn.hnorm"),
        join=source.matrix("nextn.eh_proj", d, 2 * d),
        block=_block(source, layer),
        connection=PreNorm(_norm(source, "nextn.shared_head_norm") if own_norm else main_norm),
        output=None,
        main_norm=main_norm,
    )
