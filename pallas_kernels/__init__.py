"""Decoders for GGUF blocks and the Pallas (Triton) kernels built on them. Internal to strata-jax."""
