"""`gpt-oss`: attention with sinks, through a sliding window in every other layer, and experts with biases."""

from strata_jax.kernels.specs import ActivationSpec
from strata_jax.models.layers.attention import Attention
from strata_jax.models.layers.basic import Norm, PreNorm
from strata_jax.models.layers.block import Block, Embedding
from strata_jax.models.layers.feed_forward import MixtureOfExperts
from strata_jax.models.model import Model, assemble, sliding_window_of
from strata_jax.models.reader import TensorReader

_ACTIVATION = ActivationSpec(slope=1.702, limit=7.0, lift=1.0)  # no key in the file has these


def _block(reader: TensorReader, layer: int) -> Block:
    window = sliding_window_of(reader, layer, period=2)
    return Block(
        PreNorm(Norm.read(reader, "attn_norm")),
        Attention.read(
            reader.preferring("_swa") if window else reader, normed=False, sliding_window=window, sinks=True
        ),
        PreNorm(Norm.read(reader, "post_attention_norm")),
        MixtureOfExperts.read(reader, _ACTIVATION),
    )


def read_model(reader: TensorReader) -> Model:
    return assemble(reader, _block, PreNorm(Norm.read(reader, "output_norm")), Embedding(), may_tie=False)
