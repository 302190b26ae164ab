"""Deciding what runs next. Nothing here imports JAX, starts a thread or reads a clock."""
