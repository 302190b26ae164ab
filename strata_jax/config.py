"""The one configuration that YAML files, flags and the keywords of `load` share."""

from strata_jax.base.config import Config

__all__ = ["Config"]
