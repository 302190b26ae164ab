"""A table of a model's weights, with one line for those that are alike in several layers."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from strata_jax.base.quoting import brief
from strata_jax.base.sizes import format_size
from strata_jax.ops.quantized import is_quantized
from strata_jax.training.matrices import HostArray

_LAYER = re.compile(r"(?<=^layers\.)\d+")


class _Look(NamedTuple):
    kind: str
    nbytes: int = 0
    place: str = ""


def _place(array: Any) -> str:
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
        return ""
    devices = ", ".join(sorted(map(str, array.devices())))
    return devices if array.is_fully_replicated else f"split over {devices}"


def _look(value: Any) -> _Look:
    array = value.data if is_quantized(value) else value
    if not hasattr(array, "dtype"):  # `jax.tree.map` can put anything in a tree
        return _Look(brief(value))
    if not is_quantized(value):
        return _Look(f"{value.dtype}{list(value.shape)}", value.size * value.dtype.itemsize, _place(value))
    place = "host" if isinstance(value, HostArray) else _place(array)
    return _Look(f"{value.storage}{list(value.shape)}", value.nbytes, place)


def _ranges(numbers: Sequence[int]) -> str:
    """Such as `0-2,5`."""
    groups = itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def lines(arrays: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """A name, a type and shape, the bytes of all that the line stands for, a place, and the layers."""
    alike: dict[str, dict[_Look, list[int]]] = {}
    for name, value in arrays.items():
        layers = alike.setdefault(_LAYER.sub("*", name), {}).setdefault(_look(value), [])
        layers += map(int, _LAYER.findall(name))
    table: list[tuple[str, ...]] = []
    for name in sorted(alike, key=lambda name: name.startswith("head.")):
        for look, layers in alike[name].items():
            size = format_size(look.nbytes * max(1, len(layers)))
            table.append((name, look.kind, size, look.place, _ranges(layers)))
    return [("name", "array", "size", "on", "layers"), *table]


def text(arrays: Mapping[str, Any]) -> str:
    table = lines(arrays)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)
