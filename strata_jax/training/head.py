"""A draft head while it is trained, and writing it as the GGUF that `models/draft_head.py` reads."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.autodiff.forward import whole
from strata_jax.autodiff.kernels import Differentiable, FloatMatrix
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.reference.rowwise import Floats
from strata_jax.models import draft_head
from strata_jax.models.layers.mtp import Mtp
from strata_jax.models.model import Model
from strata_jax.models.reader import TensorReader
from strata_jax.weights.gguf_header import add_keys
from strata_jax.weights.model_file import ModelFile


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """A draft head's sizes, and the hyperparameters of its training."""

    heads: int = 8
    kv_heads: int = 4
    head_width: int = 64
    widening: int = 1  # of the feed-forward network, over the model's width
    window: int = 256  # positions that it attends to, and the length of a training sequence

    batch: int = 12  # sequences
    scored_tokens: int = 4096  # the commonest, over which the softmax runs
    temperature: float = 0.7  # of the model's distribution; drafts aim at its likeliest token
    regression: float = 1.0  # weighs the error in the hidden row against the cross-entropy
    noise: float = 0.5  # on the hidden row that comes in, which in a chained draft is itself a guess
    learning_rate: float = 3e-3
    weight_decay: float = 0.5
    warm_up: int = 10  # steps
    epochs: float = 20  # at most; a head that sees its data more often learns it by heart


HeadParams = dict[str, Floats]

SAMPLE = 8192  # rows, from which the channels' sizes are taken
_EPSILON = 1e-10  # some models' embeddings are so small that a usual one would outweigh them


def settings(recipe: Recipe, width: int) -> dict[str, Any]:
    """Return the file's keys that describe the block."""
    return {
        "embedding_length": width,
        "attention.head_count": recipe.heads,
        "attention.head_count_kv": recipe.kv_heads,
        "attention.key_length": recipe.head_width,
        "attention.sliding_window": recipe.window,
        "attention.layer_norm_rms_epsilon": _EPSILON,
    }


def initial(recipe: Recipe, hidden: Float[np.ndarray, "T d"]) -> HeadParams:
    """Make random weights, scaled to the model's rows, of which some channels are far larger than the rest."""
    rng, d = np.random.default_rng(0), hidden.shape[1]
    sample = hidden[:SAMPLE].astype(np.float32)
    size = np.sqrt(np.mean(sample**2, axis=0) + _EPSILON)
    queries, keys = recipe.heads * recipe.head_width, recipe.kv_heads * recipe.head_width
    shapes = {
        "join": (d, 2 * d),
        "attn_q": (queries, d),
        "attn_k": (keys, d),
        "attn_v": (keys, d),
        "attn_output": (d, queries),
        "ffn_gate": (recipe.widening * d, d),
        "ffn_up": (recipe.widening * d, d),
        "ffn_down": (d, recipe.widening * d),
    }
    weights = {name: rng.normal(0, 0.5 / np.sqrt(shape[1]), shape) for name, shape in shapes.items()}
    weights |= {name: np.ones(d) for name in ("token_norm", "attn_norm", "ffn_norm")}
    weights |= {name: np.ones(recipe.head_width) for name in ("attn_q_norm", "attn_k_norm")}
    weights["hidden_norm"] = np.sqrt(np.mean(size**2)) / size.clip(np.median(size))
    weights["output_norm"] = 0.5 * size  # a guess is shorter than what it guesses
    params: HeadParams = {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}
    return params | {"join.bias": np.zeros(d, np.float32)}


class _Unwritten(TensorReader):
    """Reads a head from its parameters in memory, which JAX may be tracing, as if from its file."""

    def floats(self, name: str, *shape: int) -> np.ndarray:
        tensor: Any = self.matrix(name, *shape)
        return tensor.values


def as_mtp(params: HeadParams, recipe: Recipe) -> Mtp:
    own = settings(recipe, len(params["join.bias"]))
    keys = {f"{draft_head.ARCHITECTURE}.{key}": value for key, value in own.items()}
    tensors: dict[str, Any] = {name: FloatMatrix(array) for name, array in params.items()}
    file = ModelFile(Path("the new head"), keys | {"general.architecture": draft_head.ARCHITECTURE}, tensors)
    return draft_head.read_mtp(_Unwritten(file))


def predict(
    mtp: Mtp, tokens: QuantizedArray, hidden: Float[Array, "T d"], kernels: Differentiable
) -> Float[Array, "T d"]:
    """Predict each hidden row, from its token and the rows before it."""
    rows, capacity = whole(len(hidden))
    h, _ = mtp.follow(tokens, hidden, mtp.new_state(capacity), rows, kernels)
    return mtp.connection(h, rows, kernels)[0]


_STORAGE = gguf.GGMLQuantizationType.Q8_0  # a draft costs what it reads
_BLOCK, _ = gguf.GGML_QUANT_SIZES[_STORAGE]


def write(
    path: Path,
    params: HeadParams,
    recipe: Recipe,
    common_tokens: Int[np.ndarray, " n"],
    model: Model,
    model_name: str,
) -> None:
    keys = settings(recipe, model.tokens.shape[1]) | {
        "version": draft_head.VERSION,
        "model.identity": draft_head.identity(model),
        "model.name": model_name,
        "common_tokens": common_tokens.tolist(),
    }
    with contextlib.closing(gguf.GGUFWriter(path, draft_head.ARCHITECTURE)) as writer:
        add_keys(writer, draft_head.ARCHITECTURE, keys)
        for name, floats in params.items():
            array = np.asarray(floats, np.float32)
            if array.ndim == 2 and array.shape[1] % _BLOCK == 0:
                writer.add_tensor(name, gguf.quantize(array, _STORAGE), raw_dtype=_STORAGE)
            else:
                writer.add_tensor(name, array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
