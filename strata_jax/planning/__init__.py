"""Whether a model fits, on which devices, and how fast it could run: all from its headers."""
