"""`gemma4`: mostly sliding attention, norms on both sides of everything, and a dense network beside the experts."""

import math

import numpy as np

from strata_jax.kernels.specs import GELU
from strata_jax.models.layers.attention import Attention, head_width
from strata_jax.models.layers.basic import Norm, PreNorm, Sandwich
from strata_jax.models.layers.block import Block, Embedding
from strata_jax.models.layers.feed_forward import Dense, MixtureOfExperts, Norms, SideBySide
from strata_jax.models.layers.rope import plain_rope, read_base, rotary_channels
from strata_jax.models.model import Model, assemble, sliding_window_of
from strata_jax.models.reader import TensorReader

_USUAL_CAP = 30.0  # of the logits


def _attention(reader: TensorReader, layer: int) -> Attention:
    """Read a layer's attention.

    Sliding layers have heads of their own width, and neither the scaling nor the `rope_freqs` of the others.
    """
    window = sliding_window_of(reader, layer)
    rope = None
    if window:
        reader = reader.preferring("_swa")
        turned = rotary_channels(reader, head_width(reader))
        rope = plain_rope(read_base(reader, "rope.freq_base_swa"), turned, adjacent=False)
    elif not reader.block(None).has("rope_freqs"):
        raise reader.error("lacks the tensor rope_freqs.weight")
    attention = Attention.read(
        reader, normed=True, rope=rope, sliding_window=window, keys_are_values=not reader.has("attn_v")
    )
    return attention.replace(scale=1.0, value_norm=Norm.of(reader, np.ones(head_width(reader), np.float32)))


def _beside_experts(reader: TensorReader, dense: Dense) -> SideBySide:
    d = reader.size("embedding_length")
    return SideBySide(
        dense=dense,
        dense_norms=Norms(Norm.read(reader, "ffn_norm"), Norm.read(reader, "post_ffw_norm_1")),
        mixture=MixtureOfExperts.read(reader, GELU),
        expert_norms=Norms(Norm.read(reader, "pre_ffw_norm_2"), Norm.read(reader, "post_ffw_norm_2")),
        router_norm=Norm.of(reader, reader.floats("ffn_gate_inp.scale", d) / math.sqrt(d)),
    )


def _block(reader: TensorReader, layer: int) -> Block:
    dense, has_experts = Dense.read(reader, GELU), reader.has("ffn_gate_inp")
    scale = reader.floats("layer_output_scale", 1) if reader.has("layer_output_scale") else None
    return Block(
        Sandwich(Norm.read(reader, "attn_norm"), Norm.read(reader, "post_attention_norm")),
        _attention(reader, layer),
        Sandwich(
            None if has_experts else Norm.read(reader, "ffn_norm"), Norm.read(reader, "post_ffw_norm"), scale
        ),
        _beside_experts(reader, dense) if has_experts else dense,
    )


def read_model(reader: TensorReader) -> Model:
    for key in ("attention.shared_kv_layers", "embedding_length_per_layer_input"):
        if reader.count(key, 0):
            raise reader.error(f"sets {key}, as Gemma 4's E-series does, which is not supported")
    final = PreNorm(Norm.read(reader, "output_norm"))
    embedding = Embedding(math.sqrt(reader.size("embedding_length")))
    cap = reader.number("final_logit_softcapping", _USUAL_CAP)
    return assemble(reader, _block, final, embedding, cap=cap)
