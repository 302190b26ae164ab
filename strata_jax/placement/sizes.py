"""How much device memory a model's pieces take, from their shapes alone."""

import functools
import math
from typing import Any, NamedTuple

import jax

from strata_jax.models.block import Block
from strata_jax.models.model import Model
from strata_jax.models.state import Capacity, nodes_of
from strata_jax.models.sublayers import FLOAT
from strata_jax.ops import linear
from strata_jax.ops.linear import GLU
from strata_jax.ops.quantized import is_quantized
from strata_jax.ops.rows import WINDOW

_RESIDUAL_COPIES = 6  # that can be alive at once
_MATRIX_COPIES = 3  # of a slab, while XLA dequantizes it
_LEAST_MATRIX_SHARE = 4  # the matrices outside the sublayers have at most this part of the residual's square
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
    sublayers = block.mixer.scratch(capacity, rows), block.ffn.scratch(rows)  # one runs at a time
    matrix = max(FLOAT * (width * width // _LEAST_MATRIX_SHARE), *(each.matrix for each in sublayers))
    needed = max(each.activations for each in sublayers) + _RESIDUAL_COPIES * FLOAT * rows * width
    needed += _MATRIX_COPIES * min(matrix, FLOAT * linear.SLAB)
    return needed + min(needed, _WORKSPACE)


def _stack(block: Block) -> GLU | None:
    return block.ffn.experts.resident if block.ffn.experts else None


def expert_sizes(block: Block) -> tuple[int, int]:
    """How many there are, and the bytes of one."""
    if (stack := _stack(block)) is None:
        return 0, 0
    count = stack.gate.shape[0]
    return count, nbytes(stack) // count


@functools.lru_cache(maxsize=64)
def _state_bytes(structure: Any, shapes: tuple[tuple[int, ...], ...], capacity: Capacity) -> tuple[int, int]:
    """In pages and in slots. It takes a block without its weights, so that layers of one kind are traced once."""
    block = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes])
    state = jax.eval_shape(lambda: block.new_state(capacity))
    page = jax.eval_shape(lambda nodes, at: [node.read_page(at) for node in nodes], nodes_of(state)[0], 0)
    in_pages = capacity.pages * nbytes(page)
    return in_pages, nbytes(state) - in_pages


def layer_sizes(block: Block, capacity: Capacity, rows: int, width: int) -> LayerSizes:
    leaves, structure = jax.tree.flatten(block, is_leaf=is_quantized)
    kv, recurrent = _state_bytes(structure, tuple(leaf.shape for leaf in leaves), capacity)
    experts, expert = expert_sizes(block)
    scratch = _scratch(block, capacity, max(rows, WINDOW), width)
    # Scales and biases stay for every expert, as well as going with those that have slots.
    dense = nbytes(block) - nbytes(list(_stack(block) or ()))
    return LayerSizes(dense, kv, recurrent, scratch, experts, expert, block.ffn.used)


def active_bytes(block: Block) -> int:
    """The weights that one token reads."""
    experts, expert = expert_sizes(block)
    return nbytes(block) - (experts - block.ffn.used) * expert
