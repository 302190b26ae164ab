"""Tiny GGUF models with random weights from a seed. `record_llama.py` stores llama.cpp's results for them."""

import dataclasses
import math
import zlib

import gguf
import numpy as np

from pallas_kernels.formats import FORMATS
from strata_jax.ops.checks import random_weights
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.text.tokenizer import _BYTES

VOCABULARY = 320
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "1 2", "12 3", "' s", "Ġ Ġ", "Ċ Ċ", "e Ì", "Ġ 1", ". Ċ"]
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|bos|>", "<|turn|>"]
TOKENS = [
    *sorted(_BYTES, key=_BYTES.get),
    *(merge.replace(" ", "") for merge in MERGES),
    *CONTROL,
    "<think>",
    "</think>",
]
END_OF_TEXT, IM_START, IM_END, BOS, TURN, THINK, END_THINK = range(len(TOKENS) - 7, len(TOKENS))
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and enable_thinking %}<think>\n{% endif %}{% endif %}"
)
TEXTS = ["", "the other's  123 1234\n\n", "cafe\u0301 雪 🦊", "IT'S in.\n\t x  ", "<|im_start|>a<think> the"]

PROMPT = np.random.default_rng(0).integers(0, 256, 60).astype(np.int32)
PROMPT[[9, 30, 31]] = END_OF_TEXT  # it resets the n-gram hash


@dataclasses.dataclass(frozen=True)
class Shape:
    arch: str
    layers: int = 4
    d: int = 64
    heads: int = 4
    head: int = 32
    experts: int = 8
    ff: int = 24
    mtp: bool = False
    tied: bool = False
    quantized: bool = False

    @property
    def hybrid(self):
        return self.arch in ("qwen4exp", "qwen35moe", "qwen35")

    def attends(self, layer):
        return not self.hybrid or layer % 2 == 1 or layer >= self.layers


SHAPES = {
    "llama": Shape("llama", layers=2, head=16, experts=0),
    "granitemoe": Shape("granitemoe", head=16, tied=True),
    "qwen3moe": Shape("qwen3moe", layers=2),
    "qwen35": Shape("qwen35", layers=2, experts=0, mtp=True, tied=True),
    "qwen35moe": Shape("qwen35moe", mtp=True),
    "qwen4exp": Shape("qwen4exp", mtp=True),
    "quantized": Shape("qwen4exp", layers=2, d=256, head=64, ff=192, quantized=True),
}
STREAMS, RANK, KEY_HEADS, VALUE_HEADS, STATE, INDEX_HEADS, INDEX = 4, 32, 2, 4, 16, 8, 16
PRIMES = [53, 59, 61, 67, 71, 73, 79, 83]


def tokenizer_metadata(pre="qwen2"):
    kinds = [1] * END_OF_TEXT + [3] * len(CONTROL) + [4, 4]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": TOKENS + [f"[PAD{i}]" for i in range(len(TOKENS), VOCABULARY)],
        "tokenizer.ggml.token_type": kinds + [5] * (VOCABULARY - len(kinds)),
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": IM_END,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": TEMPLATE,
    }


def metadata(s):
    blocks = s.layers + s.mtp
    keys = {
        "block_count": blocks,
        "context_length": 512,
        "embedding_length": s.d,
        "feed_forward_length": s.ff,
        "attention.head_count": s.heads,
        "attention.head_count_kv": 2,
        "attention.key_length": s.head,
        "attention.value_length": s.head,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500.0,
        "rope.dimension_count": 8 if s.hybrid else s.head,
    }
    if s.experts:
        keys |= {"expert_count": s.experts, "expert_used_count": 3, "expert_feed_forward_length": s.ff}
    if s.mtp:
        keys["nextn_predict_layers"] = 1
    if s.arch == "granitemoe":
        keys |= {"embedding_scale": 3.0, "residual_scale": 0.7, "attention.scale": 0.4, "logit_scale": 4.0}
    if s.hybrid:
        keys |= {"rope.dimension_sections": [2, 1, 1, 0], "full_attention_interval": 2, "ssm.conv_kernel": 4}
        keys |= {"ssm.state_size": STATE, "ssm.group_count": KEY_HEADS, "ssm.time_step_rank": VALUE_HEADS}
        keys |= {"ssm.inner_size": VALUE_HEADS * STATE, "expert_shared_feed_forward_length": s.ff}
    if s.arch == "qwen4exp":
        keys |= {
            "hyper_connection.count": STREAMS,
            "hyper_connection.low_rank": RANK,
            "attention.indexer.head_count": INDEX_HEADS,
            "attention.indexer.key_length": INDEX,
            "attention.indexer.top_k": 16,
            "attention.compress_ratios": [4 * s.attends(i) for i in range(blocks)],
            "embedding_length_per_layer_input": s.d // len(PRIMES),
            "ple.layers": [s.layers - 2],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": len(PRIMES) // 2,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": END_OF_TEXT,
            "ple.layer_multipliers": np.uint64([2**63 // VOCABULARY - k for k in (2, 12345678, 10**15)]),
            "ple.head_vocab_sizes": np.uint64(PRIMES),
            "ple.head_offsets": np.uint64(np.cumsum([0, *PRIMES[:-1]])),
        }
    return (
        {"general.architecture": s.arch}
        | {f"{s.arch}.{k}": v for k, v in keys.items()}
        | tokenizer_metadata()
    )


def as_f32(values):
    return QuantizedArray(np.ascontiguousarray(values, np.float32).view(np.uint16), FORMATS["F32"])


def _storage(name, width):
    if width % 256 == 0 and not any(part in name for part in ("gate_inp", "indexer")):
        kinds = ["IQ2_XS", "IQ3_S", "IQ2_S", "IQ3_XXS", "IQ2_XXS", "Q4_K", "Q6_K", "IQ4_XS", "Q5_K", "BF16"]
    else:
        kinds = ["Q2_0", "IQ4_NL"] if "ffn_down" in name else ["IQ4_NL"] if "embd" in name else ["BF16"]
    return kinds[zlib.crc32(name.encode()) % len(kinds)]


def tensors(s, seed=0):
    rng, out, wide = np.random.default_rng(seed), {}, STREAMS * s.d

    def matrix(name, *shape, gain=1.0):
        if s.quantized and len(shape) > 1 and "conv" not in name:
            out[f"{name}.weight"] = random_weights(rng, FORMATS[_storage(name, shape[-1])], *shape)
        else:
            out[f"{name}.weight"] = as_f32(rng.normal(0, gain / math.sqrt(shape[-1]), shape))

    def norm(name, width):
        out[f"{name}.weight"] = as_f32(rng.uniform(0.5, 1.5, width) * rng.choice([-1, 1], width))

    def mixer(name, inject=True):
        norm(f"{name}_norm", wide)
        matrix(f"{name}_down", RANK, wide, gain=4)
        matrix(f"{name}_up", wide, RANK)
        if inject:
            matrix(f"{name}_inject", STREAMS, wide, gain=4)

    def network(p, suffix, *lead):
        matrix(f"{p}ffn_gate{suffix}", *lead, s.ff, s.d, gain=2)
        matrix(f"{p}ffn_up{suffix}", *lead, s.ff, s.d)
        matrix(f"{p}ffn_down{suffix}", *lead, s.d, s.ff)

    def attention(p):
        matrix(p + "attn_q", s.heads * s.head * (1 + s.hybrid), s.d)
        matrix(p + "attn_k", 2 * s.head, s.d)
        matrix(p + "attn_v", 2 * s.head, s.d)
        matrix(p + "attn_output", s.d, s.heads * s.head, gain=2)
        for part in "qk" if s.arch.startswith("qwen") else "":
            norm(f"{p}attn_{part}_norm", s.head)
        for part, height in [("q", INDEX_HEADS * INDEX), ("k", INDEX)] if s.arch == "qwen4exp" else []:
            matrix(f"{p}indexer.{part}_proj", height, s.d)
            norm(f"{p}indexer.{part}_norm", INDEX)

    def delta_net(p):
        inner, channels = VALUE_HEADS * STATE, (2 * KEY_HEADS + VALUE_HEADS) * STATE
        for name, height in [("attn_qkv", channels), ("attn_gate", inner)]:
            matrix(p + name, height, s.d)
        for name in ("ssm_beta", "ssm_alpha"):
            matrix(p + name, VALUE_HEADS, s.d)
        matrix(p + "ssm_conv1d", channels, 4)
        out[p + "ssm_dt.bias"] = as_f32(rng.normal(0, 0.5, VALUE_HEADS))
        out[p + "ssm_a"] = as_f32(-np.geomspace(0.01, 2, VALUE_HEADS))
        norm(p + "ssm_norm", STATE)
        matrix(p + "ssm_out", s.d, inner)

    matrix("token_embd", VOCABULARY, s.d, gain=2 if s.tied else 8)
    if not s.tied:
        matrix("output", VOCABULARY, s.d, gain=3)
    if s.arch == "qwen4exp":
        mixer("output_hc", inject=False)
        p = f"blk.{s.layers - 2}."
        matrix("per_layer_token_embd", 640, s.d // len(PRIMES), gain=3)
        matrix(p + "ple_key", wide, s.d)
        matrix(p + "ple_value", s.d, s.d)
        matrix(p + "ple_conv1d", wide, 4)
        for part in ("key", "query", "conv"):
            norm(f"{p}ple_norm_{part}", wide)
    else:
        norm("output_norm", s.d)
    if s.arch == "llama":
        out["rope_freqs.weight"] = as_f32(np.linspace(1, 4, s.head // 2))
        out["blk.0.attn_q.bias"] = as_f32(rng.normal(0, 1, s.heads * s.head))
        out["blk.1.attn_output.bias"] = as_f32(rng.normal(0, 1, s.d))
    for layer in range(s.layers + s.mtp):
        p = f"blk.{layer}."
        if s.arch == "qwen4exp":
            mixer(p + "hc_attn"), mixer(p + "hc_ffn")
        else:
            norm(p + "attn_norm", s.d), norm(p + ("post_attention_norm" if s.hybrid else "ffn_norm"), s.d)
        (attention if s.attends(layer) else delta_net)(p)
        network(p, "_exps", s.experts) if s.experts else network(p, "")
        if s.experts:
            matrix(p + "ffn_gate_inp", s.experts, s.d, gain=2)
        if s.experts and s.hybrid:
            matrix(p + "ffn_gate_inp_shexp", s.d)
            network(p, "_shexp")
    if s.mtp:
        p = f"blk.{s.layers}.nextn."
        norm(p + "enorm", s.d), norm(p + "hnorm", wide if s.arch == "qwen4exp" else s.d)
        matrix(p + "eh_proj", s.d, 2 * s.d)
        mixer(p + "hc_head", inject=False) if s.arch == "qwen4exp" else norm(p + "shared_head_norm", s.d)
    return out


def write(path, keys, arrays):
    kinds = gguf.GGUFValueType
    scalars = {bool: kinds.BOOL, int: kinds.UINT32, float: kinds.FLOAT32, str: kinds.STRING}
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    for key, value in keys.items():
        if isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), kinds.ARRAY, kinds.UINT64)
        elif isinstance(value, list):
            writer.add_array(key, value)
        elif value is not None:
            writer.add_key_value(key, value, scalars[type(value)])
    for (
        name,
        array,
    ) in arrays.items():  # as int8, the bytes pass the writer's table of types, which lacks Q2_0
        if array is not None:
            raw = np.ascontiguousarray(array.data).view(np.int8)
            writer.add_tensor(name, raw, raw_shape=array.shape, raw_dtype=array.format.type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def build(path, name, keys=None, arrays=None):
    """A model of SHAPES, with some keys or tensors changed; None leaves one out."""
    return write(path, metadata(SHAPES[name]) | (keys or {}), tensors(SHAPES[name]) | (arrays or {}))


def build_shards(folder, name, count=3):
    arrays, paths = list(tensors(SHAPES[name]).items()), []
    for i in range(count):
        split = {"split.no": i, "split.count": count, "split.tensors.count": len(arrays)}
        keys = (metadata(SHAPES[name]) if i == 0 else {}) | split
        paths.append(write(folder / f"model-{i + 1:05}-of-{count:05}.gguf", keys, dict(arrays[i::count])))
    return paths


def random_blocks(name, rows=4, width=512):
    return random_weights(np.random.default_rng(FORMATS[name].type_id), FORMATS[name], rows, width)
