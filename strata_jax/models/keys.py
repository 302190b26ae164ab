"""Reading a model's settings by name, with their types and ranges checked."""

import copy
import hashlib
import json
from typing import Any, Self

import numpy as np

from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief
from strata_jax.weights.model_file import ModelFile

_REQUIRED: Any = object()
_LARGEST_COUNT = (1 << 32) - 1
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class KeyReader:
    """A view of a file's keys for the whole model or, after `block`, for one layer."""

    def __init__(self, file: ModelFile, *, obeys_yarn_truncate: bool = True) -> None:
        self.file, self.architecture = file, str(file.metadata.get("general.architecture"))
        self.layer: int | None = None
        self.obeys_yarn_truncate = obeys_yarn_truncate
        self.preferred = ""  # see `preferring`

    def block(self, layer: int | None) -> Self:
        view = copy.copy(self)
        view.layer = layer
        return view

    def preferring(self, suffix: str) -> Self:
        """A view in which a key with this suffix, if there is one, stands for the plain key."""
        view = copy.copy(self)
        view.preferred = suffix
        return view

    def digest(self) -> str:
        """Equal for files that are read with the same settings. It covers all of the architecture's keys."""
        prefix = f"{self.architecture}."
        keys = {key: value for key, value in self.file.metadata.items() if key.startswith(prefix)}
        if not self.obeys_yarn_truncate:
            keys.pop(f"{prefix}rope.scaling.yarn_truncate", None)
        text = json.dumps(keys, sort_keys=True, default=np.ndarray.tolist)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def error(self, problem: str) -> StrataError:
        return StrataError(f"{self.file.path} {problem}")

    def setting(self, key: str, default: Any = _REQUIRED) -> Any:
        full, metadata = f"{self.architecture}.{key}", self.file.metadata
        value = metadata.get(full + self.preferred, metadata.get(full, default))
        if value is _REQUIRED:
            raise self.error(f"lacks the key {full}")
        return value

    def _for_layer(self, key: str, default: Any) -> Any:
        """The file may give a value for each layer."""
        value, layer = self.setting(key, default), self.layer or 0
        return value[layer] if isinstance(value, list) and layer < len(value) else value

    def _misfit(self, key: str, value: object, expected: str) -> StrataError:
        return self.error(f"has {self.architecture}.{key} = {brief(value)}, which is not {expected}")

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        value = self._for_layer(key, default)
        if type(value) not in (int, float) or not 0 <= value <= _LARGEST_FLOAT:
            raise self._misfit(key, value, "a usable number")
        return value

    def count(self, key: str, default: Any = _REQUIRED, *, least: int = 0, most: int = _LARGEST_COUNT) -> int:
        value = self._for_layer(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self._misfit(key, value, f"an integer from {least} to {most:,}")
        return value

    def size(self, key: str, default: Any = _REQUIRED, *, most: int = _LARGEST_COUNT) -> int:
        return self.count(key, default, least=1, most=most)

    def flag(self, key: str, default: Any = _REQUIRED) -> bool:
        value = self._for_layer(key, default)
        if type(value) not in (bool, int) or value not in (0, 1):
            raise self._misfit(key, value, "true or false")
        return bool(value)

    def integers(self, key: str, default: Any = _REQUIRED) -> list[int]:
        """A list of integers from 0 up, for the whole model. A bare integer is a list of one."""
        value = self.setting(key, default)
        items = value.tolist() if isinstance(value, np.ndarray) else value
        items = items if isinstance(items, list) else [items]
        if not all(type(item) is int and item >= 0 for item in items):
            raise self._misfit(key, value, "a list of integers from 0 up")
        return items
