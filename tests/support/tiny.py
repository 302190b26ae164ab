"""Tiny GGUF models with random weights from a seed. `record_llama.py` stores llama.cpp's results for them."""

import numpy as np

from bench.synthetic.files import write
from bench.synthetic.matrices import as_f32
from bench.synthetic.shape import SMALL_HYBRID, Shape, metadata
from bench.synthetic.tensors import tensors
from bench.synthetic.vocabulary import (
    BOS,
    END_OF_TEXT,
    END_THINK,
    IM_END,
    IM_START,
    MERGES,
    TEMPLATE,
    THINK,
    TOKENS,
    TURN,
    tokenizer_metadata,
)
from bench.synthetic.vocabulary import SIZE as VOCABULARY
from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels.checks import random_weights

TEXTS = ["", "the other's  123 1234\n\n", "cafe\u0301 雪 🦊", "IT'S in.\n\t x  ", "<|im_start|>a<think> the"]

PROMPT = np.random.default_rng(0).integers(0, 256, 60).astype(np.int32)
PROMPT[[9, 30, 31]] = END_OF_TEXT  # it resets the n-gram hash
# After one token, the zero row that precedes it matters most; by the last, QSA drops blocks.
DRAFT_STARTS = (1, 18, 59)

SHAPES = {
    "llama": Shape("llama", layers=2, head=16, experts=0),
    "granitemoe": Shape("granitemoe", head=16, tied=True),
    "qwen3moe": Shape("qwen3moe", layers=2),
    "qwen35": Shape("qwen35", layers=2, experts=0, mtp=True, tied=True),
    "qwen35moe": Shape("qwen35moe", mtp=True),
    "qwen4exp": Shape("qwen4exp", mtp=True),
    "quantized": SMALL_HYBRID,
    "qwen2": Shape("qwen2", layers=2, head=16, experts=0, yarn=4.0),
    "qwen3": Shape("qwen3", layers=2, experts=0, tied=True),
    "granite": Shape("granite", layers=2, head=16, experts=0, tied=True),
    "qwen3next": Shape("qwen3next", layers=2, value_heads=6),
    "gpt-oss": Shape("gpt-oss", layers=2, window=12, yarn=8.0),
    "gemma4": Shape("gemma4", layers=2, window=12, tied=True),
    "deepseek2": Shape("deepseek2", layers=2, head=48, mtp=True, groups=2, yarn=8.0),
}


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
