"""A small recipe for a draft head, and a head with random weights."""

import gguf
import numpy as np

from strata_jax.models.registry import read_model
from strata_jax.training.head import Recipe, initial, write
from strata_jax.weights.model_file import open_gguf

RECIPE = Recipe(heads=2, kv_heads=1, head_width=16, window=16, batch=16, learning_rate=1e-2, epochs=16)


def on_host(path, head=None):
    return read_model(open_gguf(path), head and open_gguf(head))


def random_head(path, model, common=(5, 3, 9)):
    """Returns its weights, which Q8_0 holds exactly."""
    rng, q8 = np.random.default_rng(1), gguf.GGMLQuantizationType.Q8_0
    params = initial(RECIPE, rng.normal(size=(9, model.tokens.shape[1])))
    for name, array in params.items():
        if array.ndim == 1:
            params[name] = array + rng.normal(0, 0.3, array.shape).astype(np.float32)
        else:
            params[name] = gguf.dequantize(gguf.quantize(2 * array, q8), q8)
    write(path, params, RECIPE, np.array(common), model, "the model")
    return params
