"""The head while it is trained: floats by their names in its file, read as the engine will read that file."""

from pathlib import Path
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from strata_jax.models import fitted
from strata_jax.models.mtp import Mtp
from strata_jax.models.source import TensorReader
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rowwise import Floats
from strata_jax.training.drafts.recipe import Recipe
from strata_jax.training.forward import whole
from strata_jax.training.kernels import Differentiable
from strata_jax.training.matrices import FloatMatrix
from strata_jax.weights.model_file import ModelFile

Params = dict[str, Floats]

SAMPLE = 8192  # rows, from which the channels' sizes are taken
_EPSILON = 1e-10  # some models' embeddings are so small that a usual one would outweigh them


def settings(recipe: Recipe, width: int) -> dict[str, Any]:
    """The file's keys that describe the block."""
    return {
        "embedding_length": width,
        "attention.head_count": recipe.heads,
        "attention.head_count_kv": recipe.kv_heads,
        "attention.key_length": recipe.head_width,
        "attention.sliding_window": recipe.window,
        "attention.layer_norm_rms_epsilon": _EPSILON,
    }


def initial(recipe: Recipe, hidden: Float[np.ndarray, "T d"]) -> Params:
    """Scaled to the model's rows, of which some channels are far larger than the rest."""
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
    params: Params = {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}
    return params | {"join.bias": np.zeros(d, np.float32)}


class _Unwritten(TensorReader):
    """Its tensors are floats that JAX may be tracing."""

    def floats(self, name: str, *shape: int) -> np.ndarray:
        return self.matrix(name, *shape).data


def as_mtp(params: Params, recipe: Recipe) -> Mtp:
    own = settings(recipe, len(params["join.bias"]))
    keys = {f"{fitted.ARCHITECTURE}.{key}": value for key, value in own.items()}
    tensors: dict[str, QuantizedArray] = {name: FloatMatrix.of(array) for name, array in params.items()}
    file = ModelFile(Path("the new head"), keys | {"general.architecture": fitted.ARCHITECTURE}, tensors)
    return fitted.read_mtp(_Unwritten(file))


def predict(
    mtp: Mtp, tokens: QuantizedArray, hidden: Float[Array, "T d"], kernels: Differentiable
) -> Float[Array, "T d"]:
    """Each hidden row, from its token and the rows before it."""
    rows, capacity = whole(len(hidden))
    h, _ = mtp.follow(tokens, hidden, mtp.new_state(capacity), rows, kernels)
    return mtp.connection(h, rows, kernels)[0]
