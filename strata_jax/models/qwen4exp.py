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


def _attention(source: TensorReader) -> Attention:
    block = source.count("attention.compress_ratios", 0, most=_LARGEST_BLOCK)
    if not block:
        source.ignore("indexer.")  # published MTP files carry an indexer that they turn off
    attention = Attention.read(source, normed=True, gated=True)
    return attention.replace(indexer=Indexer.read(source, block)) if block else attention


def _ple_layers(source: TensorReader) -> list[int]:
    layers, depth = source.integers("ple.layers", []), source.size("block_count")
    if max(layers, default=0) >= depth:
        raise source.error(f"has the layer {max(layers)} in ple.layers, but only {depth} layers")
    return layers


def _block(source: TensorReader, layer: int) -> Block:
    return Block(
        HyperConnection.read(source, "hc_attn"),
        _attention(source) if is_attention(source, layer) else DeltaNet.read(source, silu_gate=False),
        HyperConnection.read(source, "hc_ffn"),
        read_feed_forward(source),
        NgramInjection.read(source) if layer in _ple_layers(source) else None,
    )


def read_model(source: TensorReader) -> Model:
    final = HyperConnection.read(source, "output_hc", writes=False)
    model = assemble(source, _block, final, Embedding(streams=source.size("hyper_connection.count")))
    ngrams = NgramTable.read(source, vocabulary=model.tokens.shape[0]) if _ple_layers(source) else None
    return dataclasses.replace(model, ngrams=ngrams)


def read_mtp(source: TensorReader, layer: int, model: Model) -> Mtp:
    d = source.size("embedding_length")
    if source.has("nextn.hc_head_norm"):
        connection = HyperConnection.read(source, "nextn.hc_head", writes=False)
    else:  # some sidecars give it the main model's name
        connection = HyperConnection.read(source.block(None), "output_hc", writes=False)
    return Mtp(
        token_norm=Norm.read(source, "nextn.enorm", d),
        hidden_norm=Norm.read(source, "nextn.hnorm", source.size("hyper_connection.count"), d),
        join=Linear.read(source, "nextn.eh_proj", d, 2 * d),
        block=_block(source, layer),
        connection=connection,
    )
