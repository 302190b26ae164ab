"""A running engine's weights as `Params`, without a copy of any matrix."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from strata_jax.decoding.stage import Stage
from strata_jax.models.block import Block
from strata_jax.models.model import Model
from strata_jax.ops.kernels import Tree
from strata_jax.ops.quantized import QuantizedArray, is_quantized
from strata_jax.training.matrices import HostArray
from strata_jax.training.params import Params, Weights, params_of

Sharding = jax.sharding.Sharding

_MOST_WORDS = 1 << 31  # that a 32-bit index reaches


def _left_on_host(tree: Tree, where: Sharding) -> Tree:
    def one(leaf: Any) -> Any:
        return HostArray.of(leaf) if is_quantized(leaf) else jax.device_put(leaf, where)

    return jax.tree.map(one, tree, is_leaf=is_quantized)


def _readable(placed: Tree, host: Tree, where: Sharding) -> Tree:
    """XLA cannot follow the native kernels' addresses, so it gets the mapped bytes themselves."""

    def one(leaf: Any, original: QuantizedArray) -> Any:
        if not (is_quantized(leaf) and leaf.span):
            return leaf
        mapped = original.in_place()
        if mapped.data.size < _MOST_WORDS:
            return jax.device_put(mapped, where)
        return HostArray.of(original)

    leaves, structure = jax.tree.flatten(placed, is_leaf=is_quantized)
    return jax.tree.unflatten(structure, map(one, leaves, jax.tree.leaves(host, is_leaf=is_quantized)))


def _block(placed: Block, host: Block, where: Sharding) -> Block:
    """If any expert is offloaded, all are read from the host: the slots change as the engine runs."""
    experts = placed.ffn.experts
    if experts and experts.slots is not None:
        whole: Any = _left_on_host(host.ffn.experts, where)
        placed = placed.replace(ffn=placed.ffn.with_experts(whole))
    return _readable(placed, host, where)


def placed_params(model: Model, stages: Sequence[Stage]) -> Params:
    """`stages` are this process's. The layers of other hosts are read from the file, for its first stage's devices."""
    home = stages[0].sharding
    placed = {
        layer: _block(block, model.blocks[layer], stage.sharding)
        for stage in stages
        for layer, block in zip(stage.layers, stage.part.blocks, strict=True)
    }
    last, ngrams = stages[-1], model.ngrams
    own_head = last.part.head
    head = _readable(own_head, model.head, last.sharding) if own_head else _left_on_host(model.head, home)
    return params_of(
        Weights(
            embedding=HostArray.of(model.tokens),
            ngram_embedding=HostArray.of(ngrams.table) if ngrams else None,
            layers=tuple(placed.get(i) or _left_on_host(block, home) for i, block in enumerate(model.blocks)),
            head=head,
            embed=model.embedding,
            ngram_rows=functools.partial(ngrams.rows, start=0) if ngrams else None,
        )
    )
