"""Which tokens each sequence's drafts score, with the rows for those that are its own."""

from typing import NamedTuple

import jax
import numpy as np

from strata_jax.decoding.drafters import Lead
from strata_jax.decoding.stage import Stage
from strata_jax.models.layers import Linear
from strata_jax.placement.devices import sharding
from strata_jax.placement.shortlist import Ids, Shortlist

_NONE = np.zeros(0, np.int32)


class Scored(NamedTuple):
    ids: Ids  # of each logit
    context: Linear | None  # on the device: the rows that come after the common ones
    rare: Ids = _NONE  # the sequence's tokens that they were chosen from


class ScoredTokens:
    """Rows are gathered and uploaded only when a sequence has gained or lost a token."""

    def __init__(self, shortlist: Shortlist | None, vocabulary: int, stage: Stage) -> None:
        self._shortlist, self._stage = shortlist, stage
        self._by_slot: dict[int, Scored] = {}
        self.common = Scored(np.arange(vocabulary), None)  # for a sequence with no other tokens
        if shortlist:
            self.common = Scored(shortlist.ids(_NONE), self._upload(shortlist.context(_NONE)))

    def _upload(self, rows: Linear) -> Linear:
        placed: Linear = jax.device_put(self._stage.kernels.arrange(rows), sharding([self._stage.device]))
        return placed

    def of(self, lead: Lead) -> Scored:
        if not self._shortlist:
            return self.common
        rare, held = self._shortlist.rare(lead.tokens), self._by_slot.get(lead.slot, self.common)
        if not np.array_equal(rare, held.rare):
            own = self._shortlist.context_ids(rare)
            if not np.array_equal(own, self._shortlist.context_ids(held.rare)):
                held = Scored(self._shortlist.ids(own), self._upload(self._shortlist.context(own)))
            held = held._replace(rare=rare)
            self._by_slot[lead.slot] = held
        return held
