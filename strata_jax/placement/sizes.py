"""How much device memory a model's pieces take, from their shapes alone."""

import math
from typing import Any, NamedTuple

import jax

from strata_jax.models.attention import Attention
from strata_jax.models.block import Block
from strata_jax.models.feed_forward import MixtureOfExperts
from strata_jax.models.model import Model
from strata_jax.models.state import Capacity, nodes_of
from strata_jax.ops import attention, linear
from strata_jax.ops.quantized import is_quantized
from strata_jax.ops.rows import WINDOW

_FLOAT = 4
_WORKSPACE = 32 << 20  # the most that XLA gives to cuBLAS


class LayerSizes(NamedTuple):
    dense: int  # every weight but the routed experts
    kv: int  # all that lies in pages
    recurrent: int  # all that lies in slots
    scratch: int
    experts: int
    expert: int  # bytes of one
    used: int


def nbytes(tree: Any) -> int:
    """Matrices count as they lie on a card, where a few rows may be added to fill a panel."""

    def size(leaf: Any) -> int:
        return (
            4 * math.prod(leaf.planes_shape)
            if is_quantized(leaf)
            else math.prod(leaf.shape) * leaf.dtype.itemsize
        )

    return sum(map(size, jax.tree.leaves(tree, is_leaf=is_quantized)))


def residual_width(model: Model) -> int:
    return model.tokens.shape[1] * (model.embedding.streams or 1)


def _scratch(block: Block, capacity: Capacity, rows: int, width: int) -> int:
    """A bound on a layer's temporaries, for Pallas and XLA alike. A test holds it to XLA's own figure."""
    mixer, ffn = block.mixer, block.ffn
    if isinstance(mixer, Attention):
        queries, keys = mixer.output.shape[1], mixer.qkv[1].shape[0]
        heads = queries // mixer.width
        floats = rows * (8 * queries + 3 * heads * attention.SPAN)
        if mixer.indexer:
            batch = min(rows, attention.BATCH)
            floats += batch * (4 * attention.SPAN * keys + 16 * capacity.context)
            floats += WINDOW * capacity.context // mixer.indexer.block * mixer.indexer.projections[1].shape[0]
    else:
        floats = 8 * rows * mixer.intake.taps.shape[1]
    if isinstance(ffn, MixtureOfExperts) and ffn.experts.resident:
        experts, hidden, d = ffn.experts.resident.gate.shape
        slots = rows * ffn.used
        members = math.prod(linear.group_shape(slots, experts))
        ffn_floats = members * (2 * d + 2 * hidden) + 2 * slots * (d + experts)
        largest = ffn.used * hidden * d
    else:
        assert not isinstance(ffn, MixtureOfExperts)
        ffn_floats, largest = 4 * rows * ffn.network.gate.shape[0], math.prod(ffn.network.gate.shape)
    largest = max(
        largest, *(math.prod(w.shape) for w in [mixer.output, *getattr(mixer, "qkv", [])]), width * width // 4
    )
    needed = _FLOAT * (max(floats, ffn_floats) + 6 * rows * width + 3 * min(largest, linear.SLAB))
    return needed + min(needed, _WORKSPACE)


def layer_sizes(block: Block, capacity: Capacity, rows: int, width: int) -> LayerSizes:
    state = jax.eval_shape(lambda: block.new_state(capacity))
    page = jax.eval_shape(lambda nodes, at: [node.read_page(at) for node in nodes], nodes_of(state)[0], 0)
    kv = capacity.pages * nbytes(page)
    experts = expert = used = 0
    if isinstance(block.ffn, MixtureOfExperts) and (stack := block.ffn.experts.resident):
        experts, used = stack.gate.shape[0], block.ffn.used
        expert = nbytes(stack) // experts
    scratch = _scratch(block, capacity, max(rows, WINDOW), width)
    return LayerSizes(
        nbytes(block) - experts * expert, kv, nbytes(state) - kv, scratch, experts, expert, used
    )


def active_bytes(block: Block) -> int:
    """The weights that one token reads."""
    if isinstance(block.ffn, MixtureOfExperts) and (stack := block.ffn.experts.resident):
        return nbytes(block) - nbytes(stack) + nbytes(stack) * block.ffn.used // stack.gate.shape[0]
    return nbytes(block)
