"""Qwen3.8-Flash-Next's shapes, in the storage types of its published IQ3_XXS file."""

import itertools
import math
import re

import numpy as np

from bench.synthetic import files, matrices
from bench.synthetic.shape import Shape
from pallas_kernels.quant.formats import FORMATS, Format
from strata_jax.kernels.checks import random_weights
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.models.model import Model

LAYERS = 48


def _by_layer(**counts: int) -> list[str]:
    """Each type in as many layers as the file has it, spread so that the first few layers are a fair sample."""
    places = [((i + 0.5) / count, kind) for kind, count in counts.items() for i in range(count)]
    return [kind for _, kind in sorted(places)]


_GATE_AND_UP = _by_layer(IQ3_S=13, IQ2_XS=10, IQ2_S=10, IQ2_XXS=9, IQ3_XXS=6)
_LAYERED = {
    "ffn_gate_exps": _GATE_AND_UP,
    "ffn_up_exps": _GATE_AND_UP,
    "ffn_down_exps": _by_layer(Q2_0=30, IQ4_NL=18),
    "ffn_down_shexp": _by_layer(IQ4_NL=40, Q2_0=8),
}
_FIXED = {
    "token_embd": "IQ3_S",
    "output": "Q5_K",
    "per_layer_token_embd": "IQ4_NL",
    "ple_conv1d": "F16",
    "ssm_conv1d": "F32",
}
_BF16 = re.compile(r"hc_|ffn_gate_inp|indexer|ssm_alpha|ssm_beta|ple_")
_DENSE = ["Q6_K", "IQ4_XS", "Q4_K", "Q5_K", "IQ3_S"]  # the file chooses among these tensor by tensor


def _storage(name: str, width: int, layers: int) -> Format:
    layer, role = 0, name
    if name.startswith("blk."):
        _, number, role = name.split(".", 2)
        layer = int(number)
    if role in _FIXED:
        return FORMATS[_FIXED[role]]
    if _BF16.search(role):
        return FORMATS["BF16"]
    if layer == layers:  # the MTP block, at the size of the Q4_K_M sidecar
        return FORMATS["Q4_K" if width % FORMATS["Q4_K"].block_size == 0 else "Q8_0"]
    return FORMATS[_LAYERED[role][layer]] if role in _LAYERED else matrices.by_name(name, _DENSE)


def _primes(start: int, count: int) -> tuple[int, ...]:
    primes = (n for n in itertools.count(start) if all(n % k for k in range(2, math.isqrt(n) + 1)))
    return tuple(itertools.islice(primes, count))


def shape(layers: int = LAYERS, *, mtp: bool = False, ngram_rows: int = 20_000_000) -> Shape:
    """The first 2 to 48 layers, with hollow matrices. The n-gram table has about `ngram_rows` for each head."""

    def matrix(rng: np.random.Generator, name: str, shape: tuple[int, ...], gain: float) -> QuantizedArray:
        format = _storage(name, shape[-1], layers)
        return matrices.hollow(format, shape) if len(shape) > 1 else random_weights(rng, format, *shape)

    return Shape(
        "qwen4exp",
        matrix=matrix,
        layers=layers,
        mtp=mtp,
        d=2560,
        vocabulary=248_320,
        context=262_144,
        heads=24,
        kv_heads=2,
        head=256,
        rope_base=1e7,
        experts=512,
        used=10,
        ff=640,
        interval=4,
        rope_sections=(11, 11, 10, 0),
        key_heads=16,
        value_heads=48,
        state=128,
        streams=4,
        rank=320,
        index_heads=4,
        index=128,
        index_tokens=2048,
        ple_layer=1,
        ple_sizes=_primes(ngram_rows, 16),
        ple_multipliers=(23703573157769, 20109073645365, 8052911324071),
    )


def hollow_model(layers: int = LAYERS, *, mtp: bool = False) -> Model:
    """The model from its shapes alone, to plan and to compile. Its matrices are read-only zeros in no memory."""
    return files.unwritten(shape(layers, mtp=mtp))
