"""Decoders for GGUF blocks, the Pallas kernels built on them, and their back end. Internal to strata-jax."""
