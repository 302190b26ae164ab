"""Decoders for GGUF blocks, the Pallas kernels built on them, and their back end. Internal to strata-jax."""

# Of a chunk, whose blocks' scores exist at one time. It is here since the memory plan imports no kernel.
SCORED_ROWS = 2048
WIDE_WINDOW = 64  # rows: for more sequences, with kernels that give both widths of window the same bits
