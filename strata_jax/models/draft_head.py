"""The draft head that `fit_draft` writes: one plain block, whatever the architecture of its model."""

import dataclasses
import hashlib

import numpy as np
from jaxtyping import Int

from strata_jax.base.errors import brief
from strata_jax.models.layers.attention import Attention
from strata_jax.models.layers.basic import Linear, Norm, PreNorm
from strata_jax.models.layers.block import Block
from strata_jax.models.layers.feed_forward import Dense
from strata_jax.models.layers.mtp import Mtp
from strata_jax.models.model import Model
from strata_jax.models.reader import TensorReader

ARCHITECTURE = "strata-jax-draft"
VERSION = 1  # that we write; every earlier one is read


def identity(model: Model) -> str:
    """Hash what every quantization of a model shares: its sizes, and norms, which files keep as exact floats."""
    connections = [*(block.to_mixer for block in model.blocks), model.head.connection]
    digest = hashlib.sha256(np.array([*model.tokens.shape, len(model.blocks)], "<i8").tobytes())
    for norm in filter(None, (connection.norm for connection in connections)):
        digest.update(np.asarray(norm.weight, "<f4").tobytes())
    return digest.hexdigest()[:16]


def read_mtp(reader: TensorReader) -> Mtp:
    """Read a draft head. It takes hidden rows that have passed the connection of the model's head."""
    d = reader.size("embedding_length")
    attention = Attention.read(reader, normed=True, sliding_window=reader.size("attention.sliding_window"))
    return Mtp(
        token_norm=Norm.read(reader, "token_norm"),
        hidden_norm=Norm.read(reader, "hidden_norm"),
        join=Linear.read(reader, "join", d, 2 * d),
        block=Block(
            PreNorm(Norm.read(reader, "attn_norm")),
            attention.replace(paged=True),
            PreNorm(Norm.read(reader, "ffn_norm")),
            Dense.read(reader),
        ),
        connection=PreNorm(Norm.read(reader, "output_norm")),
    )


def _common_tokens(reader: TensorReader, vocabulary: int) -> Int[np.ndarray, " n"]:
    tokens = reader.integers("common_tokens")
    if not tokens or max(tokens) >= vocabulary or len(set(tokens)) < len(tokens):
        raise reader.error(f"has common_tokens that are not different ids below {vocabulary}")
    return np.array(tokens, np.int32)


def attach(model: Model, reader: TensorReader, *, has_weights: bool = True) -> Model:
    """Return the model with the file's head, in place of any MTP block of its own. Only weights have an identity."""
    version = reader.size("version")
    if version > VERSION:
        raise reader.error(f"is a draft head of version {version}; upgrade strata-jax to read it")
    vocabulary, d = model.tokens.shape
    is_for_another = reader.setting("model.identity") != identity(model) and has_weights
    if is_for_another or reader.size("embedding_length") != d:
        name = brief(reader.setting("model.name"))
        raise reader.error(f"was fitted to another model, {name}; fit_draft makes a head for this one")
    mtp = read_mtp(reader).replace(main_connection=model.head.connection)
    reader.finish()
    return dataclasses.replace(
        model,
        mtp=mtp,
        mtp_tokens=None,
        common_tokens=_common_tokens(reader, vocabulary),
        mapped=model.mapped + reader.file.mapped,
    )
