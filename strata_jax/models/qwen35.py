"""`qwen3next`, `qwen35` and `qwen35moe`: delta nets, with gated attention in every few layers."""

from strata_jax.models.layers.attention import Attention
from strata_jax.models.layers.basic import Mixer, Norm, PreNorm
from strata_jax.models.layers.block import Block, Embedding
from strata_jax.models.layers.delta_net import DeltaNet
from strata_jax.models.layers.feed_forward import read_feed_forward
from strata_jax.models.layers.mtp import Mtp
from strata_jax.models.model import Model, assemble, is_attention
from strata_jax.models.reader import TensorReader


def _mixer(reader: TensorReader, layer: int) -> Mixer:
    if is_attention(reader, layer):
        return Attention.read(reader, normed=True, gated=True)
    return DeltaNet.read(reader, silu_gate=True, grouped=reader.architecture == "qwen3next")


def _block(reader: TensorReader, layer: int) -> Block:
    return Block(
        PreNorm(Norm.read(reader, "attn_norm")),
        _mixer(reader, layer),
        PreNorm(Norm.read(reader, "post_attention_norm")),
        read_feed_forward(reader),
    )


def read_model(reader: TensorReader) -> Model:
    return assemble(reader, _block, PreNorm(Norm.read(reader, "output_norm")), Embedding())


def read_mtp(reader: TensorReader, layer: int, model: Model) -> Mtp:
    return Mtp.read(reader, _block(reader, layer), model.head)
