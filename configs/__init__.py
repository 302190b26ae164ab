"""The configurations that ship with strata-jax, as `strata_jax.configs`."""
