"""Names that have moved, until their importers follow."""

from strata_jax.models.params import Params
from strata_jax.runtime.build import engine_params, open_model

__all__ = ["Params", "engine_params", "open_model"]
