"""Checks the shapes in the kernels' annotations, for a while.

jaxtyping's import hook would do so for the life of the process, and so in every tier that a worker runs.
"""

import collections.abc
import contextlib
import functools
import importlib
import inspect
import operator
import pkgutil
import types
import typing

import jaxtyping
import pytest
from beartype import beartype

import pallas_kernels
import strata_jax.kernels


def _modules():
    for package in (strata_jax.kernels, pallas_kernels):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not found.name.rpartition(".")[2].startswith("_"):  # a native library is no Python module
                yield importlib.import_module(found.name)


def _is_array(annotation):
    return isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)


def _has_shape(annotation):
    return _is_array(annotation) or any(map(_has_shape, typing.get_args(annotation)))


def _shapes_only(annotation):
    """Keeps dtypes and shapes. NumPy's arrays may stand for JAX's, and all else is left to mypy."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if _is_array(annotation):
        return annotation.dtype[typing.Any, annotation.dim_str]
    if not _has_shape(annotation) or origin is collections.abc.Callable:
        return ... if annotation is ... else typing.Any
    if origin in (typing.Union, types.UnionType):  # one `Any` among them would let everything pass
        return functools.reduce(operator.or_, [_shapes_only(x) if _has_shape(x) else x for x in parts])
    return origin[*map(_shapes_only, parts)]


def _states_shapes(name, member):
    """Constructors are left out, since JAX builds pytrees round placeholders."""
    if name == "__init__" or not callable(member) or isinstance(member, type | staticmethod):
        return False
    function = inspect.unwrap(member)
    return inspect.isfunction(function) and any(map(_has_shape, function.__annotations__.values()))


@functools.cache
def _checking(function):
    @functools.wraps(function, updated=())
    def call(*args, **keys):
        return function(*args, **keys)

    signature = inspect.signature(function)
    call.__signature__ = signature.replace(
        parameters=[x.replace(annotation=_shapes_only(x.annotation)) for x in signature.parameters.values()],
        return_annotation=_shapes_only(signature.return_annotation),
    )
    return jaxtyping.jaxtyped(call, typechecker=beartype)


@contextlib.contextmanager
def checked():
    """Within it, a function or method of the kernels that states a shape raises if it is given or returns another."""
    with pytest.MonkeyPatch.context() as patch:
        for module in _modules():
            classes = [
                x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__
            ]
            for owner in [module, *classes]:
                for name, member in list(vars(owner).items()):
                    if _states_shapes(name, member):
                        patch.setattr(owner, name, _checking(member))
        yield
