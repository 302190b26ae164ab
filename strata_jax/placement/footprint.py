"""The bytes that a run of layers takes on a device."""

import functools
import math
from collections.abc import Sequence

import jax

from strata_jax.base.config import Config
from strata_jax.models.model import Model
from strata_jax.models.state import Capacity
from strata_jax.models.sublayers import FLOAT
from strata_jax.ops.experts import FETCH_ROWS
from strata_jax.ops.rows import WINDOW
from strata_jax.placement import shortlist
from strata_jax.placement.sizes import LayerSizes, layer_sizes, nbytes, residual_width

_LOGIT_ROWS = 3 * WINDOW  # two windows, and the penalties' counts for each sequence of one
_SAMPLER_ROWS = 2 * WINDOW  # its copy of a window's, padded to a power of two
_NO_LAYER = LayerSizes(dense=0, kv=0, recurrent=0, scratch=0, experts=0, expert=0, used=0)


class Footprint:
    """A `span` is a stage's layers, and `held` the number of resident experts in each."""

    def __init__(self, model: Model, config: Config, stages: int, one_slot: Capacity) -> None:
        rows, width = config.prefill_chunk, residual_width(model)
        self.layers = [layer_sizes(block, one_slot, rows, width) for block in model.blocks]
        self._config, self._pages = config, one_slot.pages
        self._handovers = (stages + 2) * FLOAT * max(rows, WINDOW) * width
        self._head = nbytes(model.head)
        self._logit_row = FLOAT * model.tokens.shape[0]
        # Reserved even with drafts off, or turning them on would move the resident experts.
        self._drafter = _NO_LAYER
        self._context_rows = 0  # bytes of one sequence's part of the shortlist
        if mtp := model.mtp:
            if count := shortlist.common_count(config, model):
                common, context = shortlist.shapes(model, count)
                mtp, self._context_rows = mtp.replace(output=common), nbytes(context)
            own = layer_sizes(mtp.block, one_slot, rows, width)
            state = nbytes(jax.eval_shape(functools.partial(mtp.new_state, one_slot)))
            self._drafter = own._replace(dense=nbytes(mtp), recurrent=state - own.kv)

    @property
    def page_bytes(self) -> int:
        """In all the stages together, as is `slot_bytes`."""
        return self._page_bytes([*self.layers, self._drafter])

    @property
    def slot_bytes(self) -> int:
        return sum(layer.recurrent for layer in [*self.layers, self._drafter])

    def layers_of(self, span: range) -> list[LayerSizes]:
        return self.layers[span.start : span.stop]

    def fixed(self, span: range, capacity: Capacity) -> dict[str, int]:
        """By kind, before any expert is placed."""
        layers = self.layers_of(span)
        sizes = {
            "dense": sum(layer.dense for layer in layers),
            **self._state_bytes(layers, capacity),
            "scratch": max(layer.scratch for layer in layers),
            "buffers": self._handovers,
            "drafter": 0,
        }
        if span.stop == len(self.layers):
            sizes["dense"] += self._head
            sizes["scratch"] = max(sizes["scratch"], self._drafter.scratch, _SAMPLER_ROWS * self._logit_row)
            sizes["buffers"] += _LOGIT_ROWS * self._logit_row
            sizes["drafter"] = self._drafter_bytes(capacity)
        return sizes

    def with_experts(self, span: range, capacity: Capacity, held: Sequence[int]) -> dict[str, int]:
        sizes, shards = self.fixed(span, capacity), self._config.expert_shards
        sizes["scratch"] += self.fetch_bytes(span, held)
        sizes["experts"] = sum(
            math.ceil(count / shards) * layer.expert
            for layer, count in zip(self.layers_of(span), held, strict=True)
        )
        return sizes

    def fetch_bytes(self, span: range, held: Sequence[int]) -> int:
        """Scratch slots for the layer whose missed experts take the most room."""
        if self._config.prefill_chunk < FETCH_ROWS:
            return 0
        pairs = zip(self.layers_of(span), held, strict=True)
        return max((layer.experts - count) * layer.expert for layer, count in pairs)

    def _page_bytes(self, layers: Sequence[LayerSizes]) -> int:
        return sum(layer.kv for layer in layers) // self._pages

    def _state_bytes(self, layers: Sequence[LayerSizes], capacity: Capacity) -> dict[str, int]:
        return {
            "kv": capacity.pages * self._page_bytes(layers),
            "recurrent": capacity.slots * sum(layer.recurrent for layer in layers),
        }

    def _drafter_bytes(self, capacity: Capacity) -> int:
        state = sum(self._state_bytes([self._drafter], capacity).values())
        shortlists = (capacity.slots + 1) * self._context_rows  # one is blank
        return self._drafter.dense + state + shortlists
