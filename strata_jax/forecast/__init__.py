"""Will a model run here, and how fast? Answered from its headers, for `strata-jax plan`."""
