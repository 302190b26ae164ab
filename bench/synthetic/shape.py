"""A model's sizes, and the GGUF keys that state them."""

import dataclasses
from typing import Any

import numpy as np

from bench.synthetic import matrices, vocabulary


@dataclasses.dataclass(frozen=True)
class Shape:
    """The defaults are tiny."""

    arch: str
    _: dataclasses.KW_ONLY
    matrix: matrices.Maker = matrices.floats
    layers: int = 4
    mtp: bool = False
    d: int = 64
    vocabulary: int = vocabulary.SIZE
    tied: bool = False
    context: int = 512

    heads: int = 4
    kv_heads: int = 2
    head: int = 32
    rope_base: float = 500.0
    yarn: float = 0.0  # its factor; the original context is `context` divided by that

    experts: int = 8
    used: int = 3
    ff: int = 24
    interval: int = 2  # layers from one full attention to the next, in a hybrid or between sliding layers

    # Of `gpt-oss` and `gemma4`, which alone has other heads in its sliding layers.
    window: int = 0
    sliding_kv_heads: int = 4
    sliding_head: int = 16

    # Of `deepseek2`, whose `head` has the turned channels too. `gemma4` also has dense networks.
    dense_ff: int = 40
    query_rank: int = 48
    latent: int = 32
    turned: int = 16
    value: int = 32
    groups: int = 1

    # Of hybrids.
    rope_sections: tuple[int, ...] = (2, 1, 1, 0)
    key_heads: int = 2
    value_heads: int = 4
    state: int = 16

    # Of `qwen4exp`.
    streams: int = 4
    rank: int = 32
    index_heads: int = 8
    index: int = 16
    index_tokens: int = 16
    ple_layer: int = 2
    ple_sizes: tuple[int, ...] = (53, 59, 61, 67, 71, 73, 79, 83)
    ple_multipliers: tuple[int, ...] = tuple(2**63 // 320 - k for k in (2, 12345678, 10**15))

    @property
    def hybrid(self) -> bool:
        return self.arch in ("qwen4exp", "qwen35moe", "qwen35", "qwen3next")

    @property
    def blocks(self) -> int:
        """With the MTP block."""
        return self.layers + 1 if self.mtp else self.layers

    def attends(self, layer: int) -> bool:
        return not self.hybrid or (layer + 1) % self.interval == 0 or layer >= self.layers

    def slides(self, layer: int) -> bool:
        return self.window > 0 and (layer + 1) % self.interval != 0


# The least that has every kind of layer, in the storage types of real files.
SMALL_HYBRID = Shape("qwen4exp", matrix=matrices.mixed_blocks, layers=2, d=256, head=64, ff=192, ple_layer=0)


def _qwen4exp(s: Shape) -> dict[str, Any]:
    return {
        "hyper_connection.count": s.streams,
        "hyper_connection.low_rank": s.rank,
        "attention.indexer.head_count": s.index_heads,
        "attention.indexer.key_length": s.index,
        "attention.indexer.top_k": s.index_tokens,
        "attention.compress_ratios": [4 if s.attends(i) else 0 for i in range(s.blocks)],
        "embedding_length_per_layer_input": s.d // len(s.ple_sizes),
        "ple.layers": [s.ple_layer],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": len(s.ple_sizes) // 2,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": vocabulary.END_OF_TEXT,
        "ple.layer_multipliers": np.array(s.ple_multipliers, np.uint64),
        "ple.head_vocab_sizes": np.array(s.ple_sizes, np.uint64),
        "ple.head_offsets": np.cumsum([0, *s.ple_sizes[:-1]]).astype(np.uint64),
    }


def _gemma4(s: Shape) -> dict[str, Any]:
    slides = list(map(s.slides, range(s.layers)))
    return {
        "feed_forward_length": s.dense_ff,
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": [s.sliding_kv_heads if each else s.kv_heads for each in slides],
        "attention.key_length_swa": s.sliding_head,
        "attention.value_length_swa": s.sliding_head,
        "rope.dimension_count_swa": s.sliding_head,
        "rope.freq_base_swa": s.rope_base / 100,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": 6.0,
    }


def _deepseek2(s: Shape) -> dict[str, Any]:
    return {
        "vocab_size": s.vocabulary,
        "feed_forward_length": s.dense_ff,
        "leading_dense_block_count": 1,
        "attention.head_count_kv": 1,
        "attention.key_length": s.latent + s.turned,
        "attention.value_length": s.latent,
        "attention.key_length_mla": s.head,
        "attention.value_length_mla": s.value,
        "attention.q_lora_rank": s.query_rank,
        "attention.kv_lora_rank": s.latent,
        "rope.dimension_count": s.turned,
        "rope.scaling.yarn_log_multiplier": 0.1 if s.yarn else None,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.8,
        "expert_group_count": s.groups,
        "expert_group_used_count": max(1, s.groups // 2),
    }


_OWN_KEYS = {"qwen4exp": _qwen4exp, "gemma4": _gemma4, "deepseek2": _deepseek2}


def metadata(s: Shape) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "block_count": s.blocks,
        "context_length": s.context,
        "embedding_length": s.d,
        "feed_forward_length": s.ff,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head,
        "attention.value_length": s.head,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": s.rope_base,
        "rope.dimension_count": 2 * sum(s.rope_sections) if s.hybrid else s.head,
    }
    if s.experts:
        keys |= {"expert_count": s.experts, "expert_used_count": s.used, "expert_feed_forward_length": s.ff}
    if s.mtp:
        keys["nextn_predict_layers"] = 1
    if s.yarn:
        keys |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": s.yarn,
            "rope.scaling.original_context_length": round(s.context / s.yarn),
        }
    if s.window:
        keys["attention.sliding_window"] = s.window
    if s.arch.startswith("granite"):
        keys |= {"embedding_scale": 3.0, "residual_scale": 0.7, "attention.scale": 0.4, "logit_scale": 4.0}
    if s.hybrid:
        keys |= {
            "rope.dimension_sections": list(s.rope_sections),
            "full_attention_interval": s.interval,
            "ssm.conv_kernel": 4,
            "ssm.state_size": s.state,
            "ssm.group_count": s.key_heads,
            "ssm.time_step_rank": s.value_heads,
            "ssm.inner_size": s.value_heads * s.state,
            "expert_shared_feed_forward_length": s.ff,
        }
    if s.arch in _OWN_KEYS:
        keys |= _OWN_KEYS[s.arch](s)
    own = {f"{s.arch}.{key}": value for key, value in keys.items() if value is not None}
    return {"general.architecture": s.arch} | own | vocabulary.tokenizer_metadata(size=s.vocabulary)
