"""The 75 GB stand-in for Flash-Next as two sparse shards: real headers, and no weights."""

import itertools
import os
import string

from gguf import GGUF_DEFAULT_ALIGNMENT, TokenType

from bench.synthetic import files, flash_next
from bench.synthetic.shape import metadata
from bench.synthetic.tensors import tensors
from bench.synthetic.vocabulary import tokenizer_metadata
from strata_jax.weights.gguf_header import padded


def _merges():
    """Words of two, four, six and then ten letters, so that the header has about the real one's 11 MB."""
    twos = list(itertools.product(string.ascii_uppercase, repeat=2))
    fours = list(itertools.product(map("".join, twos[:26]), repeat=2))
    sixes = list(itertools.product(map("".join, fours), ["ZZ"]))
    return itertools.chain(twos, fours, sixes, itertools.product(map("".join, sixes), map("".join, fours)))


def _with_vocabulary(keys, size):
    merges = list(itertools.islice(_merges(), size - len(keys["tokenizer.ggml.tokens"])))
    more = {
        "tokenizer.ggml.tokens": [left + right for left, right in merges],
        "tokenizer.ggml.merges": [f"{left} {right}" for left, right in merges],
        "tokenizer.ggml.token_type": [TokenType.NORMAL.value] * len(merges),
    }
    return keys | {key: keys[key] + items for key, items in more.items()}


def write_flash_next(folder):
    shape = flash_next.shape()
    arrays = list(tensors(shape).items())
    halves = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    folder.mkdir(parents=True, exist_ok=True)
    for i, half in enumerate(halves):
        keys = _with_vocabulary(metadata(shape) | tokenizer_metadata(), shape.vocabulary) if i == 0 else {}
        keys |= {"split.no": i, "split.count": 2, "split.tensors.count": len(arrays)}
        path = folder / f"flash-next-IQ3_XXS-{i + 1:05}-of-00002.gguf"
        files.write(path, keys, dict(half), only_header=True)
        sizes = [path.stat().st_size, *(array.nbytes for _, array in half)]
        os.truncate(path, sum(padded(size, GGUF_DEFAULT_ALIGNMENT) for size in sizes))
    return folder
