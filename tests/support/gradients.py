"""Checking the gradients of `forward` against finite differences."""

import jax
import numpy as np

import strata_jax
from tests.support import tiny
from tests.support.comparisons import WANT


def slopes(function):
    """Return the slope at zero, over the longest step in which no router flips: that would show as a jump."""
    middle = np.asarray(function(0), float)
    for step in 2.0 ** -np.arange(8, 15):
        ahead, behind = np.asarray(function(step)) - middle, middle - np.asarray(function(-step))
        if abs(ahead - behind).max() < 0.05 * abs(ahead + behind).max():
            return (ahead + behind) / (2 * step)
    raise AssertionError("no step is smooth")


def check(params, tokens, matrix):
    """Check the gradients of a vector that a hook adds after every layer, and of floats in place of `matrix`."""
    rng = np.random.default_rng(0)

    def logits(vector, floats):
        return strata_jax.forward(params.replace({matrix: floats}), tokens, lambda _, hidden: hidden + vector)

    def direction(gradient):
        """Half along it, for a slope that stands out from rounding; half across, to find what it lacks."""
        noise = rng.normal(size=gradient.shape)
        return (gradient / np.linalg.norm(gradient) + noise / np.linalg.norm(noise)).astype(np.float32)

    vector = np.zeros(params["embedding"].shape[1], np.float32)
    floats = np.asarray(params[matrix].dequantize())
    out, pull_back = jax.vjp(logits, vector, floats)
    probe = rng.normal(size=out.shape).astype(np.float32)
    of_vector, of_floats = map(np.asarray, pull_back(probe))
    push, change = direction(of_vector), direction(of_floats)
    got = [(of_vector * push).sum(), (of_floats * change).sum()]
    want = [
        slopes(lambda step: logits(np.float32(step) * push, floats)),
        slopes(lambda step: logits(vector, floats + np.float32(step) * change)),
    ]
    np.testing.assert_allclose(got, [(each * probe).sum() for each in want], rtol=5e-3)


def check_engine(engine):
    """Check `forward` and its gradients on an engine of the tiny `granitemoe`, with one norm on another device."""
    params, name = engine.params, "layers.3.to_mixer.norm"
    np.testing.assert_allclose(strata_jax.forward(params, tiny.PROMPT), WANT["granitemoe"], atol=5e-4)
    norm = jax.device_put(np.asarray(params[name]), jax.devices()[0])
    check(params.replace({name: norm}), tiny.PROMPT, "layers.0.ffn.experts.up")
