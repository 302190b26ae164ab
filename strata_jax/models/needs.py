"""Gathering what a model asks of its kernels."""

import jax

from strata_jax.base.config import Config
from strata_jax.models.model import Model
from strata_jax.models.state import Capacity
from strata_jax.ops.kernels import Needs
from strata_jax.ops.quantized import is_quantized
from strata_jax.ops.specs import SamplerSpec


def needs_of(model: Model, config: Config, capacity: Capacity) -> Needs:
    """The capacity counts, since a pool can be too large for a GPU's kernels."""
    leaves = jax.tree.leaves((model.blocks, model.head, model.mtp), is_leaf=is_quantized)
    specs = [spec for block in model.all_blocks for spec in block.specs(capacity)] + [SamplerSpec()]
    return Needs(weights=list(filter(is_quantized, leaves)), kv=config.kv, specs=list(dict.fromkeys(specs)))
