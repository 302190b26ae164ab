"""`qwen3next`, `qwen35` and `qwen35moe`: delta nets, with gated attention in every few layers."""

from strata_jax.models.layers.attention import Attention
from strata_jax.models.layers.basic import Mixer, Norm, PreNorm
from strata_jax.models.layers.block import Block, Embedding
from strata_jax.models.layers.delta_net import DeltaNet
from strata_jax.models.layers.feed_forward import read_feed_forward
from strata_jax.models.layers.mtp import Mtp
from strata_jax.models.model import Model, assemble, is_attention
from strata_jax.models.reader import TensorReader


def _mixer(source: TensorReader, layer: int) -> Mixer:
    if is_attention(source, layer):
        return Attention.read(source, normed=True, gated=True)
    return DeltaNet.read(source, silu_gate=True, grouped=source.architecture == "qwen3next")


def _block(source: TensorReader, layer: int) -> Block:
    return Block(
        PreNorm(Norm.read(source, "attn_norm")),
        _mixer(source, layer),
        PreNorm(Norm.read(source, "post_attention_norm")),
        read_feed_forward(source),
    )


def read_model(source: TensorReader) -> Model:
    return assemble(source, _block, PreNorm(Norm.read(source, "output_norm")), Embedding())


def read_mtp(source: TensorReader, layer: int, model: Model) -> Mtp:
    return Mtp.read(source, _block(source, layer), model.head)
