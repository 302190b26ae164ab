"""A name for all that decides what tracing a function gives, which is the same in every process.

With the source fixed, that is the function's code, what it closes over, and its operands' structure and shapes. So a
compiled kernel or program can be found without tracing it. Globals count as source.
"""

import dataclasses
import functools
import hashlib
import types
from pathlib import PurePath
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

_PLAIN = (
    types.NoneType,
    types.EllipsisType,
    slice,
    bool,
    int,
    float,
    str,
    bytes,
    range,
    np.generic,
    np.dtype,
    PurePath,
)


def _content(x: Any) -> Any:
    """Describe a value's parts. An unknown type is an error, so that nothing is left out in silence."""
    match x:
        case tuple() | list():
            return list(map(_describe, x))
        case dict():
            return _content(list(x.items()))
        case frozenset():
            return sorted(map(repr, map(_describe, x)))
        case type():
            return x.__module__, x.__qualname__
        case np.ndarray():
            return x.shape, x.dtype, x.tobytes()
        case jax.ShapeDtypeStruct() | jax.core.Tracer():
            return x.shape, x.dtype
        case PyTreeDef():
            return _content([x.node_data(), x.children()])
        case jax.sharding.Mesh():
            return x.axis_names, x.device_ids.tolist()
        case types.FunctionType():
            cells = [cell.cell_contents for cell in x.__closure__ or ()]
            return _content([x.__module__, x.__code__, cells, x.__defaults__, x.__kwdefaults__])
        case types.CodeType():
            return _content([x.co_qualname, x.co_code, x.co_names, x.co_consts])
        case types.MethodType():
            return _content([x.__func__, x.__self__])
        case functools.partial():
            return _content([x.func, x.args, x.keywords])
        case _ if dataclasses.is_dataclass(x):
            return _content([getattr(x, field.name) for field in dataclasses.fields(x)])
    raise TypeError(f"a {type(x).__qualname__} has no fingerprint")


def _describe(x: Any) -> Any:
    if isinstance(x, _PLAIN):
        return x
    # Each JAX has tracers of several classes, and which one is met depends on the caller.
    kind = jax.core.Tracer if isinstance(x, jax.core.Tracer) else type(x)
    return kind.__module__, kind.__qualname__, _content(x)


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(repr(_describe(parts)).encode()).hexdigest()
