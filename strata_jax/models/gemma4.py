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


def _attention(source: TensorReader, layer: int) -> Attention:
    """Read a layer's attention.

    Sliding layers have heads of their own width, and neither the scaling nor the `rope_freqs` of the others.
    """
    window = sliding_window_of(source, layer)
    rope = None
    if window:
        source = source.preferring("_swa")
        turned = rotary_channels(source, head_width(source))
        rope = plain_rope(read_base(source, "rope.freq_base_swa"), turned, adjacent=False)
    elif not source.block(None).has("rope_freqs"):
        raise source.error("lacks the tensor rope_freqs.weight")
    attention = Attention.read(
        source, normed=True, rope=rope, sliding_window=window, keys_are_values=not source.has("attn_v")
    )
    return attention.replace(scale=1.0, value_norm=Norm.of(source, np.ones(head_width(source), np.float32)))


def _beside_experts(source: TensorReader, dense: Dense) -> SideBySide:
    d = source.size("embedding_length")
    return SideBySide(
        dense=dense,
        dense_norms=Norms(Norm.read(source, "ffn_norm"), Norm.read(source, "post_ffw_norm_1")),
        mixture=MixtureOfExperts.read(source, GELU),
        expert_norms=Norms(Norm.read(source, "pre_ffw_norm_2"), Norm.read(source, "post_ffw_norm_2")),
        router_norm=Norm.of(source, source.floats("ffn_gate_inp.scale", d) / math.sqrt(d)),
    )


def _block(source: TensorReader, layer: int) -> Block:
    dense, has_experts = Dense.read(source, GELU), source.has("ffn_gate_inp")
    scale = source.floats("layer_output_scale", 1) if source.has("layer_output_scale") else None
    return Block(
        Sandwich(Norm.read(source, "attn_norm"), Norm.read(source, "post_attention_norm")),
        _attention(source, layer),
        Sandwich(
            None if has_experts else Norm.read(source, "ffn_norm"), Norm.read(source, "post_ffw_norm"), scale
        ),
        _beside_experts(source, dense) if has_experts else dense,
    )


def read_model(source: TensorReader) -> Model:
    for key in ("attention.shared_kv_layers", "embedding_length_per_layer_input"):
        if source.count(key, 0):
            raise source.error(f"sets {key}, as Gemma 4's E-series does, which is not supported")
    final = PreNorm(Norm.read(source, "output_norm"))
    embedding = Embedding(math.sqrt(source.size("embedding_length")))
    cap = source.number("final_logit_softcapping", _USUAL_CAP)
    return assemble(source, _block, final, embedding, cap=cap)
