"""The bytes that a model's layers take on a device, from their shapes alone."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from pallas_kernels.backend.host import arrays_on_host
from pallas_kernels.quant.layouts import planes_shape
from strata_jax.config import Config
from strata_jax.kernels.experts import FETCH_ROWS
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import is_matrix
from strata_jax.kernels.reference import linear
from strata_jax.kernels.reference.linear import GLU
from strata_jax.models import draft_vocabulary
from strata_jax.models.layers.basic import FLOAT
from strata_jax.models.layers.block import Block
from strata_jax.models.model import Model
from strata_jax.models.state import Capacity, nodes_of

_RESIDUAL_COPIES = 6  # that can be alive at once
_MATRIX_COPIES = 3  # of a slab, while XLA dequantizes it
_LEAST_MATRIX_SHARE = 4  # the matrices outside the sublayers have at most this part of the residual's square
_WORKSPACE = 32 << 20  # the most that XLA gives to cuBLAS
SWAPS_IN_ROUND = 16  # at most. Their experts wait on the device together for their slots
_ROUND_BYTES = 32 << 20


class LayerSizes(NamedTuple):
    """One layer's bytes on a device by kind, and how many experts it has and uses."""

    dense: int  # every weight but the routed experts
    kv: int  # all that lies in pages
    recurrent: int  # all that lies in slots
    experts: int
    expert: int  # bytes of one
    used: int


def nbytes(tree: Any) -> int:
    """Count a tree's bytes as it lies on a card, where a matrix may gain a few rows to fill a panel."""

    def size(leaf: Any) -> int:
        if is_matrix(leaf):
            return 4 * math.prod((*leaf.shape[:-2], *planes_shape(leaf.format, *leaf.shape[-2:])))
        return math.prod(leaf.shape) * leaf.dtype.itemsize

    return sum(map(size, jax.tree.leaves(tree, is_leaf=is_matrix)))


def residual_width(model: Model) -> int:
    return model.tokens.shape[1] * (model.embedding.streams or 1)


def scratch_bytes(block: Block, capacity: Capacity, width: int) -> int:
    """Bound a layer's temporaries, for Pallas and XLA alike. A test holds it to XLA's own figure."""
    rows = max(capacity.chunk, capacity.window)
    sublayers = block.mixer.scratch(capacity, rows), block.ffn.scratch(rows)  # one runs at a time
    matrix = max(FLOAT * (width * width // _LEAST_MATRIX_SHARE), *(each.matrix for each in sublayers))
    needed = max(each.activations for each in sublayers) + _RESIDUAL_COPIES * FLOAT * rows * width
    needed += _MATRIX_COPIES * min(matrix, FLOAT * linear.SLAB)
    return needed + min(needed, _WORKSPACE)


def _stack(block: Block) -> GLU | None:
    return block.ffn.experts.resident if block.ffn.experts else None


def expert_sizes(block: Block) -> tuple[int, int]:
    """Return how many routed experts a layer has, and the bytes of one."""
    if (stack := _stack(block)) is None:
        return 0, 0
    count = stack.gate.shape[0]
    return count, nbytes(stack) // count


def swaps_in_round(expert_bytes: int, slots: int) -> int:
    """Count the swaps of a round in a stage, by its largest expert. Their room is a small part of the slots'."""
    return max(min(SWAPS_IN_ROUND, _ROUND_BYTES // expert_bytes, slots // SWAPS_IN_ROUND), 1)


class _StateSizes(NamedTuple):
    kv: int  # on the device
    recurrent: int
    host_kv: int = 0


@functools.lru_cache(maxsize=64)
def _sizes_of_kind(structure: Any, shapes: tuple[tuple[int, ...], ...], capacity: Capacity) -> _StateSizes:
    """Count a layer's state. It takes no weights, so layers of one kind are traced once."""
    block = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes])
    state = jax.eval_shape(lambda: block.new_state(capacity))
    if capacity.resident:
        recurrent = _sizes_of_kind(structure, shapes, dataclasses.replace(capacity, resident=None)).recurrent
        return _StateSizes(nbytes(state) - recurrent, recurrent, sum(x.nbytes for x in arrays_on_host(state)))
    nodes, _ = nodes_of(state)
    page = jax.eval_shape(lambda nodes, at: [node.read_page(at, Kernels()) for node in nodes], nodes, 0)
    in_pages = capacity.pages * nbytes(page)
    return _StateSizes(in_pages, nbytes(state) - in_pages)


def _state_sizes(block: Block, capacity: Capacity) -> _StateSizes:
    leaves, structure = jax.tree.flatten(block, is_leaf=is_matrix)
    return _sizes_of_kind(structure, tuple(leaf.shape for leaf in leaves), capacity)


def layer_sizes(block: Block, capacity: Capacity) -> LayerSizes:
    kv, recurrent, _ = _state_sizes(block, capacity)
    experts, expert = expert_sizes(block)
    # Scales and biases stay for every expert, as well as going with those that have slots.
    dense = nbytes(block) - nbytes(list(_stack(block) or ()))
    return LayerSizes(dense, kv, recurrent, experts, expert, block.ffn.used)


def active_bytes(block: Block) -> int:
    """Count the bytes of a layer's weights that one token reads."""
    experts, expert = expert_sizes(block)
    return nbytes(block) - (experts - block.ffn.used) * expert


_LOGIT_COPIES = 2  # of a window's logits, since two windows' can be alive
# For each row of each width of window, and each token: a penalty's count, and eight masks' bits.
_DRAW_BYTES = 5
_SAMPLER_COPIES = 2  # its own, padded to a power of two
_NO_LAYER = LayerSizes(dense=0, kv=0, recurrent=0, experts=0, expert=0, used=0)


class Footprint:
    """A model's bytes in any stage. A `span` is a stage's layers, and `held` the count of resident experts in each."""

    def __init__(self, model: Model, config: Config, stages: int, one_slot: Capacity) -> None:
        """`one_slot` keeps all its KV on the device."""
        self.layers = [layer_sizes(block, one_slot) for block in model.blocks]
        self._model, self._config, self._one_slot = model, config, one_slot
        self._handovers = (stages + 2) * FLOAT * residual_width(model)  # for each row
        self._head = nbytes(model.head)
        self._scratches: dict[tuple[int, int | None], list[int]] = {}  # by the widest window and `resident`
        self._hosted: dict[Capacity, list[_StateSizes]] = {}
        # Reserved even with drafts off, or turning them on would move the resident experts.
        self._drafter = _NO_LAYER
        self._context_rows = 0  # bytes of one sequence's part of the shortlist
        if mtp := model.mtp:
            if count := draft_vocabulary.common_count(config, model):
                common, context = draft_vocabulary.shapes(model, count)
                mtp, self._context_rows = mtp.replace(output=common), nbytes(context)
            own = layer_sizes(mtp.block, one_slot)
            state = nbytes(jax.eval_shape(functools.partial(mtp.new_state, one_slot)))
            self._drafter = own._replace(dense=nbytes(mtp), recurrent=state - own.kv)

    @property
    def page_bytes(self) -> int:
        """The bytes of a page in all the stages together. `slot_bytes` is the same for a slot."""
        return self._page_bytes([*self.layers, self._drafter])

    @property
    def slot_bytes(self) -> int:
        return sum(layer.recurrent for layer in [*self.layers, self._drafter])

    def layers_of(self, span: range) -> list[LayerSizes]:
        return self.layers[span.start : span.stop]

    def fixed(self, span: range, capacity: Capacity) -> dict[str, int]:
        """Return a stage's bytes by kind, before any expert is placed."""
        layers, scratch = self.layers_of(span), self._scratch(capacity)
        sizes = {
            "dense": sum(layer.dense for layer in layers),
            "kv": self._kv_bytes(span, capacity),
            "recurrent": capacity.slots * sum(layer.recurrent for layer in layers),
            "scratch": max(scratch[span.start : span.stop]),
            "buffers": self._handovers * max(capacity.chunk, capacity.window),
            "drafter": 0,
        }
        if span.stop == len(self.layers):
            logits = FLOAT * capacity.window * self._model.tokens.shape[0]
            sizes["dense"] += self._head
            sizes["scratch"] = max(sizes["scratch"], *scratch[span.stop :], _SAMPLER_COPIES * logits)
            sizes["buffers"] += (
                _LOGIT_COPIES * logits + _DRAW_BYTES * sum(capacity.windows) * self._model.tokens.shape[0]
            )
            sizes["drafter"] = self._drafter_bytes(capacity)
        sizes["scratch"] += self.staged_bytes(span, capacity)
        return sizes

    def host_kv_bytes(self, span: range, capacity: Capacity) -> int:
        """Return the pinned RAM of a stage. The last has the MTP block's too."""
        stop = None if span.stop == len(self.layers) else span.stop
        return sum(layer.host_kv for layer in self._on_host(capacity)[span.start : stop])

    def with_experts(self, span: range, capacity: Capacity, held: Sequence[int]) -> dict[str, int]:
        sizes, shards = self.fixed(span, capacity), self._config.expert_shards
        sizes["scratch"] += self.transit_bytes(span, capacity, held)
        sizes["experts"] = sum(
            math.ceil(count / shards) * layer.expert
            for layer, count in zip(self.layers_of(span), held, strict=True)
        )
        return sizes

    def transit_bytes(self, span: range, capacity: Capacity, held: Sequence[int]) -> int:
        """Size the further scratch for experts on their way in. Uploads, swaps and staged KV take turns in it."""
        needed = max(self._fetch_bytes(span, held), self._swap_bytes(span, held))
        return max(needed - self.staged_bytes(span, capacity), 0)

    def staged_bytes(self, span: range, capacity: Capacity) -> int:
        """Size one layer's KV for a whole context, which a chunk stages from the host."""
        largest = max((layer.host_kv for layer in self._on_host(capacity)[span.start : span.stop]), default=0)
        return largest * capacity.pages_per_sequence // capacity.pages

    def _on_host(self, capacity: Capacity) -> list[_StateSizes]:
        """The state of each layer, and then of any MTP block, if sparse layers keep their KV on the host."""
        if capacity.resident and capacity not in self._hosted:
            self._hosted[capacity] = [_state_sizes(block, capacity) for block in self._model.all_blocks]
        return self._hosted.get(capacity, [])

    def _fetch_bytes(self, span: range, held: Sequence[int]) -> int:
        """Size scratch slots for the layer whose missed experts take the most room."""
        if self._config.prefill_chunk < FETCH_ROWS:
            return 0
        pairs = zip(self.layers_of(span), held, strict=True)
        return max((layer.experts - count) * layer.expert for layer, count in pairs)

    def _swap_bytes(self, span: range, held: Sequence[int]) -> int:
        """Size a round of swaps, and the copy that reorders one. It is reserved even with `adapt: off`."""
        layers = self.layers_of(span)
        absent, largest = (
            sum(layer.experts for layer in layers) - sum(held),
            max(layer.expert for layer in layers),
        )
        return (min(swaps_in_round(largest, sum(held)), absent) + 1) * largest if absent and any(held) else 0

    def _scratch(self, capacity: Capacity) -> list[int]:
        """The scratch of each layer, and then of the MTP block if there is one."""
        if (key := (capacity.window, capacity.resident)) not in self._scratches:
            width, blocks = residual_width(self._model), self._model.all_blocks
            self._scratches[key] = [scratch_bytes(block, capacity, width) for block in blocks]
        return self._scratches[key]

    def _page_bytes(self, layers: Sequence[LayerSizes]) -> int:
        return sum(layer.kv for layer in layers) // self._one_slot.pages

    def _kv_bytes(self, span: range, capacity: Capacity) -> int:
        """Count what some layers' pages take of their device. The MTP block comes after the last layer."""
        if capacity.resident:
            return sum(layer.kv for layer in self._on_host(capacity)[span.start : span.stop])
        return capacity.pages * self._page_bytes([*self.layers, self._drafter][span.start : span.stop])

    def _drafter_bytes(self, capacity: Capacity) -> int:
        depth = len(self.layers)
        state = self._kv_bytes(range(depth, depth + 1), capacity) + capacity.slots * self._drafter.recurrent
        shortlists = (capacity.slots + 1) * self._context_rows  # one is blank
        return self._drafter.dense + state + shortlists
