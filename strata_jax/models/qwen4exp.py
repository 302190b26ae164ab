"""`qwen4exp` (Qwen3.8-Flash-Next): a hybrid with hyper-connections, sparse attention and n-gram embeddings."""

import dataclasses

from strata_jax.models.layers.attention import Attention
from strata_jax.models.layers.basic import HyperConnection, Linear, Norm
from strata_jax.models.layers.block import Block, Embedding
from strata_jax.models.layers.delta_net import DeltaNet
from strata_jax.models.layers.feed_forward import read_feed_forward
from strata_jax.models.layers.indexer import Indexer
from strata_jax.models.layers.mtp import Mtp
from strata_jax.models.layers.ngram import NgramInjection, NgramTable
from strata_jax.models.model import Model, assemble, is_attention
from strata_jax.models.reader import TensorReader

_LARGEST_BLOCK = 1024  # of the indexer; a page holds whole blocks


def _attention(reader: TensorReader) -> Attention:
    block = reader.count("attention.compress_ratios", 0, most=_LARGEST_BLOCK)
    if not block:
        reader.ignore("indexer.")  # published MTP files carry an indexer that they turn off
    attention = Attention.read(reader, normed=True, gated=True)
    return attention.replace(indexer=Indexer.read(reader, block)) if block else attention


def _ple_layers(reader: TensorReader) -> list[int]:
    layers, depth = reader.integers("ple.layers", []), reader.size("block_count")
    if max(layers, default=0) >= depth:
        raise reader.error(f"has the layer {max(layers)} in ple.layers, but only {depth} layers")
    return layers


def _block(reader: TensorReader, layer: int) -> Block:
    return Block(
        HyperConnection.read(reader, "hc_attn"),
        _attention(reader) if is_attention(reader, layer) else DeltaNet.read(reader, silu_gate=False),
        HyperConnection.read(reader, "hc_ffn"),
        read_feed_forward(reader),
        NgramInjection.read(reader) if layer in _ple_layers(reader) else None,
    )


def read_model(reader: TensorReader) -> Model:
    final = HyperConnection.read(reader, "output_hc", writes=False)
    model = assemble(reader, _block, final, Embedding(streams=reader.size("hyper_connection.count")))
    ngrams = NgramTable.read(reader, vocabulary=model.tokens.shape[0]) if _ple_layers(reader) else None
    return dataclasses.replace(model, ngrams=ngrams)


def read_mtp(reader: TensorReader, layer: int, model: Model) -> Mtp:
    d = reader.size("embedding_length")
    if reader.has("nextn.hc_head_norm"):
        connection = HyperConnection.read(reader, "nextn.hc_head", writes=False)
    else:  # some sidecars give it the main model's name
        connection = HyperConnection.read(reader.block(None), "output_hc", writes=False)
    return Mtp(
        token_norm=Norm.read(reader, "nextn.enorm", d),
        hidden_norm=Norm.read(reader, "nextn.hnorm", reader.size("hyper_connection.count"), d),
        join=Linear.read(reader, "nextn.eh_proj", d, 2 * d),
        block=_block(reader, layer),
        connection=connection,
    )
