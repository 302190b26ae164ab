"""Programs for a card that are kept for the next start, which then neither traces nor lowers them."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import serialize_executable

from pallas_kernels.backend import nvrtc
from strata_jax.base import jax_settings
from strata_jax.base.card_cache import CardCache, card_key
from strata_jax.decoding.flat import Flat


def _is_flat(node: Any) -> bool:
    return isinstance(node, Flat)


def _devices(operands: Sequence[Any]) -> tuple[Any, ...]:
    """Those of the first array that is on any. The others are there too, or on the host."""
    arrays = (x for operand in operands for x in (operand.leaves if _is_flat(operand) else [operand]))
    where = next(x.sharding for x in arrays if isinstance(x, jax.Array))
    return tuple(where.mesh.devices.flat if isinstance(where, jax.NamedSharding) else where.device_set)


class KeptProgram:
    """Like `jax.jit(function)`, but a program that an earlier process compiled is loaded, and not traced."""

    def __init__(self, cache: CardCache, function: Callable[..., Any], **options: Any) -> None:
        self._cache, self._identity = cache, (function, options)
        self._jitted = jax.jit(function, **options)
        self._compiled: dict[Any, jax.stages.Compiled] = {}

    def __call__(self, *args: Any) -> Any:
        operands, structure = jax.tree.flatten(args, is_leaf=_is_flat)
        forms = tuple(x.form if _is_flat(x) else (x.shape, x.dtype) for x in operands)
        signature = structure, forms, _devices(operands)
        compiled = self._compiled.get(signature)
        if compiled is None:
            compiled = self._compiled[signature] = self._find(args, *signature)
        return compiled(*args)

    def _find(self, args: Any, structure: Any, forms: Any, devices: Sequence[Any]) -> jax.stages.Compiled:
        ids = [device.id for device in devices]
        key = card_key(devices[0], "program", ids, self._identity, structure, forms, nvrtc.version())
        # Keeping only saves time, so a JAX that cannot do it compiles. No JAX can store a callback into Python.
        if stored := self._cache.get(key):
            with contextlib.suppress(Exception):
                executable, results = pickle.loads(stored)
                trees = jax.tree.structure((args, {})), results
                return serialize_executable.deserialize_and_load(
                    executable, *trees, devices[0].client, devices
                )
        with jax_settings.not_in_jaxs_cache():
            compiled = self._jitted.lower(*args).compile()
        with contextlib.suppress(Exception):
            executable, _, results = serialize_executable.serialize(compiled)
            self._cache.put(key, pickle.dumps((executable, results)))
        return compiled
