import jax
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.decoding.sampler import Options, Sampler

CHANCES = np.float32([0.05, 0.4, 0.1, 0.3, 0.15])


def draws(count, logits=None, prompt=(), answer=(), **options):
    logits = jax.device_put(np.tile(np.log(CHANCES) if logits is None else np.float32(logits), (8, 1)))
    sampler = Sampler(Options(**options), np.int32(prompt), 5)
    for token in answer:
        sampler.record(token)
    return np.array(
        [sampler(logits, 0, np.zeros(length, np.int32), 1)[:, 0] for length in range(1, count + 1)]
    )


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_k": 2}, CHANCES * [0, 1, 0, 1, 0]),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.75}, CHANCES * [0, 1, 0, 1, 1]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, CHANCES * [0, 1, 0, 1, 0]),
        ({"min_p": 0.2}, CHANCES * [0, 1, 1, 1, 1]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ],
)
def test_distribution(options, weights):
    tokens, logprobs = draws(1500, **{"temperature": 1} | options).T
    shares, want = (
        np.bincount(tokens.astype(int), minlength=5) / len(tokens),
        np.divide(weights, np.sum(weights)),
    )
    np.testing.assert_array_equal(shares > 0, want > 0)
    np.testing.assert_allclose(shares, want, atol=0.04)  # three standard deviations
    np.testing.assert_allclose(logprobs, np.log(CHANCES)[tokens.astype(int)], atol=1e-5)


def test_noise_follows_all_the_bits_of_the_seed():
    runs = [draws(40, temperature=1, seed=seed)[:, 0].tolist() for seed in (1, 1, 2, 1 + 2**32)]
    assert runs[0] == runs[1] and runs[0] != runs[2] and runs[0] != runs[3]


@pytest.mark.parametrize(
    ("logits", "keys", "token"),
    [
        ([3, 2, 0, 0, 0], {"prompt": [0], "repetition_penalty": 1.6}, 1),
        ([3, 2, 0, 0, 0], {"prompt": [0, 0], "repetition_penalty": 1.4}, 0),
        ([-2, -3, -9, -9, -9], {"answer": [0], "repetition_penalty": 1.6}, 1),
        ([3, 2, 0, 0, 0], {"prompt": [0], "presence_penalty": 5, "frequency_penalty": 5}, 0),
        ([3, 2, 0, 0, 0], {"answer": [0, 0], "presence_penalty": 0.6}, 0),
        ([3, 2, 0, 0, 0], {"answer": [0], "presence_penalty": 1.1}, 1),
        ([3, 2, 0, 0, 0], {"answer": [0, 0], "frequency_penalty": 0.6}, 1),
        ([1, 3, 3, 0, 0], {}, 1),
        ([1, np.nan, 0, 0, 0], {}, -1),
        ([1, np.inf, 0, 0, 0], {"temperature": 1}, -1),
    ],
)
def test_choice(logits, keys, token):
    assert draws(1, logits, **keys)[0, 0] == token


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": "nan"},
        {"top_p": 1.5},
        {"max_tokens": 1.5},
        {"stop": ""},
        {"seed": -1},
    ],
)
def test_bad_options_are_named(bad):
    with pytest.raises(StrataError, match=next(iter(bad))):
        Options(**bad)
