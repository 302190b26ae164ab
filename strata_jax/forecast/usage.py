"""A model's weights by how often decoding reads them, and by where a plan leaves them."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from strata_jax.base.config import Config
from strata_jax.models.model import Model
from strata_jax.placement.memory_plan import Plan
from strata_jax.placement.profile import counts_by_layer
from strata_jax.placement.sizes import expert_sizes, nbytes


class Usage(NamedTuple):
    """L layers, with up to E experts each."""

    dense: Int[np.ndarray, " L"]  # bytes that every token reads; the last layer's include the head
    expert: Int[np.ndarray, "L E"]  # bytes; 0 where a layer has no such expert
    chance: Float[np.ndarray, "L E"]  # that a token reads the expert
    tables: int  # bytes, of which a token reads only a few rows
    tied: int  # those of them that are also the head

    @classmethod
    def of(cls, model: Model, config: Config) -> Self:
        """Experts are taken to be chosen as in the profile, or evenly."""
        counts = counts_by_layer(model, config.expert_profile)
        expert, chance = np.zeros(counts.shape, np.int64), np.zeros(counts.shape)
        for layer in model.expert_layers:
            block = model.blocks[layer]
            count, size = expert_sizes(block)
            weights = counts[layer, :count] if counts[layer, :count].any() else np.ones(count)
            expert[layer, :count] = size
            chance[layer, :count] = block.ffn.used * weights / weights.sum()
        dense = np.array([nbytes(block) for block in model.blocks]) - expert.sum(axis=1)
        dense[-1] += nbytes(model.head)
        tables = [model.tokens, model.mtp_tokens, model.ngrams.table if model.ngrams else None]
        return cls(
            dense,
            expert,
            chance,
            tables=sum(table.nbytes for table in tables if table is not None),
            tied=model.tokens.nbytes if model.head.output.weight is model.tokens else 0,
        )

    def resident(self, plan: Plan) -> Bool[np.ndarray, "L E"]:
        held = np.zeros(self.expert.shape, bool)
        for stage in plan.stages:
            for layer, experts in zip(stage.layers, stage.resident, strict=True):
                held[layer, list(experts)] = True
        return held
