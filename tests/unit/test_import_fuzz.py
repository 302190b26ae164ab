"""Seeded damage to a safetensors folder ends in a model or in StrataError. STRATA_JAX_FUZZ sets how many rounds."""

import collections
import json
import os
import random
import shutil

from strata_jax import StrataError
from strata_jax.models.registry import read_model
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.weights.locate import open_model
from tests.support import pretrained, tiny
from tests.support.pretrained import BOS, BYTES, LLAMA3, TEXT, processor, split

ROUNDS = int(os.environ.get("STRATA_JAX_FUZZ", 80))
ODD = [
    None, True, False, 0, 1, -1, 3, 64, 319, 2**31, 2**32, 10**30, 0.5, 1e-50, 1e300, float("nan"), float("inf"),
    "", " ", "a", "a b c", "\0", "\ud800", "x" * 5000, "Sequence", "../a.safetensors",
    [], [[]], [1, "a"], {}, {"a": {}},
]  # fmt: skip


def full_folder(folder):
    """With something in every part that the importer reads."""
    pretrained.shard(pretrained.save(folder))
    rope = LLAMA3 | {"original_max_position_embeddings": 64}
    token = {"content": "<x>", "special": True, "normalized": True, "lstrip": False}
    for name, keys in {
        "config.json": {"rope_scaling": rope, "head_dim": 16, "sliding_window": 512, "attention_bias": False},
        "generation_config.json": {"bos_token_id": tiny.BOS, "eos_token_id": [7, tiny.END_OF_TEXT]},
        "tokenizer.json": {
            "pre_tokenizer": split("llama-bpe"), "post_processor": processor(BOS, TEXT), "decoder": BYTES,
            "normalizer": None, "model/ignore_merges": False, "model/unk_token": "a",
        },
        "tokenizer_config.json": {
            "add_bos_token": True, "bos_token": "<|bos|>", "extra_special_tokens": {"x_token": token},
        },
        "special_tokens_map.json": {"pad_token": token, "additional_special_tokens": ["<|turn|>"]},
        "added_tokens.json": {"<x>": 300},
    }.items():  # fmt: skip
        pretrained.edit(folder / name, keys)
    return folder


def mutated(rng, value):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(ODD)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (draw := rng.random()) < 0.1:
        del value[key]
    elif draw < 0.2 and isinstance(value, dict):
        value[str(rng.choice(ODD))] = value[key]
    else:
        value[key] = mutated(rng, value[key])
    return value


def damaged(rng, name, data):
    start, end = 0, len(data)  # of the JSON
    if name.endswith(".safetensors"):
        start, end = 8, 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.15:
        at = rng.randrange(rng.choice([end, len(data)]))
        return data[:at] + rng.choice([b"", rng.randbytes(4) + data[at + 4 :]])
    text = json.dumps(mutated(rng, json.loads(data[start:end]))).encode()
    return (len(text).to_bytes(8, "little") if start else b"") + text + data[end:]


def test_a_damaged_folder_loads_or_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("strata_jax.weights.importer.cache.cache_folder", lambda name: tmp_path / name)
    folder, rng, ends = full_folder(tmp_path / "granite"), random.Random(0), collections.Counter()
    files = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    weights = [4 if path.name in ("config.json", "tokenizer.json") else 1 for path in files]
    for path in rng.choices(list(files), weights, k=ROUNDS):
        path.write_bytes(damaged(rng, path.name, files[path]))
        try:
            file = open_model(str(folder))
            read_model(file)
            Tokenizer(file.metadata).encode(tiny.TEXTS[1])
            ends["loaded"] += 1
        except StrataError:
            ends["refused"] += 1
        path.write_bytes(files[path])
        shutil.rmtree(tmp_path / "imports", ignore_errors=True)
        capsys.readouterr()
    assert min(ends["loaded"], ends["refused"]) > ROUNDS / 10, ends
