"""Every tensor of an architecture, under its GGUF name."""

import dataclasses
import math

import numpy as np

from bench.synthetic.matrices import as_f32
from bench.synthetic.shape import Shape
from strata_jax.kernels.quantized import QuantizedArray

_TABLE_PADDING = 128  # rows


def tensors(shape: Shape, seed: int = 0) -> dict[str, QuantizedArray]:
    """The tests' stored logits depend on the order in which these are drawn."""
    builder = _BUILDERS.get(shape.arch, _Builder)(shape, seed)
    builder.ends()
    for layer in range(shape.blocks):
        builder.block(layer)
    if shape.mtp:
        builder.mtp(f"blk.{shape.layers}.nextn.")
    return builder.tensors


class _Builder:
    def __init__(self, shape: Shape, seed: int) -> None:
        self.shape, self.rng = shape, np.random.default_rng(seed)
        self.hyper = shape.arch == "qwen4exp"
        self.residual = shape.d * (shape.streams if self.hyper else 1)
        self.tensors: dict[str, QuantizedArray] = {}

    def matrix(self, name: str, *shape: int, gain: float = 1.0) -> None:
        self.tensors[f"{name}.weight"] = self.shape.matrix(self.rng, name, shape, gain)

    def norm(self, name: str, width: int) -> None:
        sizes, signs = self.rng.uniform(0.5, 1.5, width), self.rng.choice([-1, 1], width)
        self.tensors[f"{name}.weight"] = as_f32(sizes * signs)

    def biases(self, prefix: str, *names: str) -> None:
        for name in names:
            shape = self.tensors[f"{prefix}{name}.weight"].shape[:-1]
            self.tensors[f"{prefix}{name}.bias"] = as_f32(self.rng.normal(0, 0.25, shape))

    def connection(self, name: str, *, writes: bool = True) -> None:
        self.norm(f"{name}_norm", self.residual)
        self.matrix(f"{name}_down", self.shape.rank, self.residual, gain=4)
        self.matrix(f"{name}_up", self.residual, self.shape.rank)
        if writes:
            self.matrix(f"{name}_inject", self.shape.streams, self.residual, gain=4)

    def network(self, prefix: str, suffix: str, *lead: int, width: int = 0, gain: float = 1.0) -> None:
        d, width = self.shape.d, width or self.shape.ff
        self.matrix(f"{prefix}ffn_gate{suffix}", *lead, width, d, gain=2 * gain)
        self.matrix(f"{prefix}ffn_up{suffix}", *lead, width, d, gain=gain)
        self.matrix(f"{prefix}ffn_down{suffix}", *lead, d, width, gain=gain**-2)

    def attention(self, prefix: str, s: Shape) -> None:
        per_head = 2 * s.head if s.hybrid else s.head  # a hybrid has a gate beside each query
        self.matrix(f"{prefix}attn_q", s.heads * per_head, s.d)
        self.matrix(f"{prefix}attn_k", s.kv_heads * s.head, s.d)
        self.matrix(f"{prefix}attn_v", s.kv_heads * s.head, s.d)
        self.matrix(f"{prefix}attn_output", s.d, s.heads * s.head, gain=2)
        if s.arch == "qwen2":
            self.biases(prefix, "attn_q", "attn_k", "attn_v")
        elif s.arch.startswith(("qwen", "gemma")):
            self.norm(f"{prefix}attn_q_norm", s.head)
            self.norm(f"{prefix}attn_k_norm", s.head)
        if self.hyper:
            for part, height in [("q", s.index_heads * s.index), ("k", s.index)]:
                self.matrix(f"{prefix}indexer.{part}_proj", height, s.d)
                self.norm(f"{prefix}indexer.{part}_norm", s.index)

    def delta_net(self, prefix: str) -> None:
        s = self.shape
        inner, channels = s.value_heads * s.state, (2 * s.key_heads + s.value_heads) * s.state
        self.matrix(f"{prefix}attn_qkv", channels, s.d)
        self.matrix(f"{prefix}attn_gate", inner, s.d)
        if s.arch == "qwen3next":
            self.matrix(f"{prefix}ssm_ba", 2 * s.value_heads, s.d)
        else:
            self.matrix(f"{prefix}ssm_beta", s.value_heads, s.d)
            self.matrix(f"{prefix}ssm_alpha", s.value_heads, s.d)
        self.matrix(f"{prefix}ssm_conv1d", channels, 4)
        self.tensors[f"{prefix}ssm_dt.bias"] = as_f32(self.rng.normal(0, 0.5, s.value_heads))
        self.tensors[f"{prefix}ssm_a"] = as_f32(-np.geomspace(0.01, 2, s.value_heads))
        self.norm(f"{prefix}ssm_norm", s.state)
        self.matrix(f"{prefix}ssm_out", s.d, inner)

    def ngrams(self, prefix: str) -> None:
        s = self.shape
        rows = math.ceil(sum(s.ple_sizes) / _TABLE_PADDING) * _TABLE_PADDING
        self.matrix("per_layer_token_embd", rows, s.d // len(s.ple_sizes), gain=3)
        self.matrix(f"{prefix}ple_key", self.residual, s.d)
        self.matrix(f"{prefix}ple_value", s.d, s.d)
        self.matrix(f"{prefix}ple_conv1d", self.residual, 4)
        for part in ("key", "query", "conv"):
            self.norm(f"{prefix}ple_norm_{part}", self.residual)

    def ends(self) -> None:
        """The embeddings, the head, and what only some layers have."""
        s = self.shape
        self.matrix("token_embd", s.vocabulary, s.d, gain=2 if s.tied else 8)
        if not s.tied:
            self.matrix("output", s.vocabulary, s.d, gain=3)
        if self.hyper:
            self.connection("output_hc", writes=False)
            self.ngrams(f"blk.{s.ple_layer}.")
        else:
            self.norm("output_norm", s.d)
        if s.arch == "llama":
            self.tensors["rope_freqs.weight"] = as_f32(np.linspace(1, 4, s.head // 2))
            self.tensors["blk.0.attn_q.bias"] = as_f32(self.rng.normal(0, 1, s.heads * s.head))
            self.tensors["blk.1.attn_output.bias"] = as_f32(self.rng.normal(0, 1, s.d))

    def block(self, layer: int) -> None:
        s, prefix = self.shape, f"blk.{layer}."
        if self.hyper:
            self.connection(f"{prefix}hc_attn")
            self.connection(f"{prefix}hc_ffn")
        else:
            self.norm(f"{prefix}attn_norm", s.d)
            self.norm(prefix + ("post_attention_norm" if s.hybrid else "ffn_norm"), s.d)
        if s.attends(layer):
            self.attention(prefix, s)
        else:
            self.delta_net(prefix)
        if not s.experts:
            self.network(prefix, "")
            return
        self.network(prefix, "_exps", s.experts)
        self.matrix(f"{prefix}ffn_gate_inp", s.experts, s.d, gain=2)
        if s.hybrid:
            self.matrix(f"{prefix}ffn_gate_inp_shexp", s.d)
            self.network(prefix, "_shexp")

    def mtp(self, prefix: str) -> None:
        d = self.shape.d
        self.norm(f"{prefix}enorm", d)
        self.norm(f"{prefix}hnorm", self.residual)
        self.matrix(f"{prefix}eh_proj", d, 2 * d)
        if self.hyper:
            self.connection(f"{prefix}hc_head", writes=False)
        else:
            self.norm(f"{prefix}shared_head_norm", d)


class _GptOss(_Builder):
    def block(self, layer: int) -> None:
        s, prefix = self.shape, f"blk.{layer}."
        self.norm(f"{prefix}attn_norm", s.d)
        self.norm(f"{prefix}post_attention_norm", s.d)
        self.attention(prefix, s)
        self.tensors[f"{prefix}attn_sinks.weight"] = as_f32(self.rng.normal(2, 1, s.heads))
        self.network(prefix, "_exps", s.experts, gain=4)  # so that some values reach the activation's limit
        self.matrix(f"{prefix}ffn_gate_inp", s.experts, s.d, gain=2)
        self.biases(prefix, "attn_q", "attn_k", "attn_v", "attn_output")
        self.biases(prefix, "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


class _Gemma(_Builder):
    def ends(self) -> None:
        super().ends()
        pairs = self.shape.head // 2
        self.tensors["rope_freqs.weight"] = as_f32(np.where(np.arange(pairs) < pairs // 4, 1, 1e30))

    def block(self, layer: int) -> None:
        s, prefix = self.shape, f"blk.{layer}."
        if s.slides(layer):
            s = dataclasses.replace(s, kv_heads=s.sliding_kv_heads, head=s.sliding_head)
        self.attention(prefix, s)
        if not s.slides(layer):
            del self.tensors[f"{prefix}attn_v.weight"]
        # Nothing else keeps the scores small.
        self.tensors[f"{prefix}attn_k_norm.weight"] = as_f32(self.rng.uniform(0.5, 1.5, s.head) / s.head**0.5)
        for name in ("attn_norm", "post_attention_norm", "ffn_norm", "pre_ffw_norm_2"):
            self.norm(prefix + name, s.d)
        for suffix in ("", "_1", "_2"):
            self.norm(f"{prefix}post_ffw_norm{suffix}", s.d)
        self.network(prefix, "", width=s.dense_ff)
        self.matrix(f"{prefix}ffn_gate_inp", s.experts, s.d, gain=2)
        self.matrix(f"{prefix}ffn_gate_up_exps", s.experts, 2 * s.ff, s.d)
        self.matrix(f"{prefix}ffn_down_exps", s.experts, s.d, s.ff)
        self.tensors[f"{prefix}ffn_gate_inp.scale"] = as_f32(self.rng.uniform(0.5, 1.5, s.d) * s.d**0.5)
        self.tensors[f"{prefix}ffn_down_exps.scale"] = as_f32(self.rng.uniform(0.5, 1.5, s.experts))
        self.tensors[f"{prefix}layer_output_scale.weight"] = as_f32(self.rng.uniform(0.7, 1.3, 1))


class _DeepSeek(_Builder):
    def attention(self, prefix: str, s: Shape) -> None:
        self.matrix(f"{prefix}attn_q_a", s.query_rank, s.d)
        self.norm(f"{prefix}attn_q_a_norm", s.query_rank)
        self.matrix(f"{prefix}attn_q_b", s.heads * s.head, s.query_rank)
        self.matrix(f"{prefix}attn_kv_a_mqa", s.latent + s.turned, s.d)
        self.norm(f"{prefix}attn_kv_a_norm", s.latent)
        self.matrix(f"{prefix}attn_k_b", s.heads, s.latent, s.head - s.turned)
        self.matrix(f"{prefix}attn_v_b", s.heads, s.value, s.latent)
        self.matrix(f"{prefix}attn_output", s.d, s.heads * s.value, gain=2)

    def block(self, layer: int) -> None:
        s, prefix = self.shape, f"blk.{layer}."
        self.norm(f"{prefix}attn_norm", s.d)
        self.norm(f"{prefix}ffn_norm", s.d)
        self.attention(prefix, s)
        if layer == 0:
            self.network(prefix, "", width=s.dense_ff)
            return
        self.network(prefix, "_exps", s.experts)
        self.network(prefix, "_shexp")
        self.matrix(f"{prefix}ffn_gate_inp", s.experts, s.d, gain=2)
        self.tensors[f"{prefix}exp_probs_b.bias"] = as_f32(self.rng.normal(0, 0.1, s.experts))


_BUILDERS: dict[str, type[_Builder]] = {"gpt-oss": _GptOss, "gemma4": _Gemma, "deepseek2": _DeepSeek}
