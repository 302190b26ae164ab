"""Changing JAX's settings as a host program would, and putting them back."""

import contextlib

import jax


@contextlib.contextmanager
def for_the_process(settings):
    before = jax.config.values
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        yield
    finally:
        for name in settings:
            jax.config.update(name, before[name])
