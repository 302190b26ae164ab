"""Reading a model's settings and tensors by name, with their shapes checked."""

import copy
from typing import Any, Self

import numpy as np

from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.weights.model_file import ModelFile

# A merged tensor stacks its parts along the output axis, so each part is a slice of whole rows.
_MERGED = {
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
_REQUIRED: Any = object()
_LARGEST_COUNT = (1 << 32) - 1
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Source:
    """A view of a file for the whole model or, after `block`, for one layer. It tracks what was used."""

    def __init__(self, file: ModelFile) -> None:
        self.file, self.architecture = file, str(file.metadata.get("general.architecture"))
        self.layer: int | None = None
        self._unused = set(file.tensors)

    def block(self, layer: int | None) -> Self:
        view = copy.copy(self)
        view.layer = layer
        return view

    def error(self, problem: str) -> StrataError:
        return StrataError(f"{self.file.path} {problem}")

    def setting(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.file.metadata.get(f"{self.architecture}.{key}", default)
        if value is _REQUIRED:
            raise self.error(f"lacks the key {self.architecture}.{key}")
        return value

    def _for_layer(self, key: str, default: Any) -> Any:
        """The file may give a value for each layer."""
        value = self.setting(key, default)
        return value[self.layer or 0] if isinstance(value, list) and (self.layer or 0) < len(value) else value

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

    def flag(self, key: str) -> bool:
        value = self._for_layer(key, _REQUIRED)
        if type(value) not in (bool, int) or value not in (0, 1):
            raise self._misfit(key, value, "true or false")
        return bool(value)

    def integers(self, key: str, default: Any = _REQUIRED) -> list[int]:
        """A list for the whole model, of which one alone may stand bare. None is negative."""
        value = self.setting(key, default)
        items = value.tolist() if isinstance(value, np.ndarray) else value
        items = items if isinstance(items, list) else [items]
        if not all(type(item) is int and item >= 0 for item in items):
            raise self._misfit(key, value, "a list of integers from 0 up")
        return items

    def _full(self, name: str) -> str:
        suffix = "" if name == "ssm_a" or name.endswith(".bias") else ".weight"
        return f"{name}{suffix}" if self.layer is None else f"blk.{self.layer}.{name}{suffix}"

    def _merged(self, name: str) -> str | None:
        found = (merged for merged, parts in _MERGED.items() if name in parts)
        return next((merged for merged in found if self._full(merged) in self.file.tensors), None)

    def has(self, name: str) -> bool:
        return self._full(name) in self.file.tensors or self._merged(name) is not None

    def matrix(self, name: str, *shape: int | None) -> QuantizedArray:
        """The tensor, still on the host and unread. None stands for any size."""
        full = self._full(name)
        if full not in self.file.tensors:
            raise self.error(f"lacks the tensor {full}")
        tensor = self.file.tensors[full]
        if len(tensor.shape) != len(shape) or any(
            a not in (None, b) for a, b in zip(shape, tensor.shape, strict=True)
        ):
            raise self.error(f"has {full} of shape {tensor.shape}, where its settings call for {shape}")
        self._unused.discard(full)
        return tensor

    def matrices(self, heights: dict[str, int], width: int, *lead: int) -> list[QuantizedArray]:
        """Matrices on one input, which the file may hold apart or merged."""
        merged = self._merged(next(iter(heights)))
        if merged is None or _MERGED[merged] != tuple(heights):
            return [self.matrix(name, *lead, height, width) for name, height in heights.items()]
        whole, ends = (
            self.matrix(merged, *lead, sum(heights.values()), width),
            np.cumsum(list(heights.values())),
        )
        return [whole[..., end - height : end, :] for end, height in zip(ends, heights.values(), strict=True)]

    def floats(self, name: str, *shape: int) -> np.ndarray:
        """A small tensor, read as F32."""
        tensor = self.matrix(name, *shape)
        if tensor.format.name not in ("F32", "F16", "BF16"):
            raise self.error(f"stores {self._full(name)} as {tensor.format.name}, where floats are expected")
        if tensor.format.name == "BF16":
            return (tensor.data.astype(np.uint32) << 16).view(np.float32)
        return np.array(
            tensor.data.view(np.float32 if tensor.format.name == "F32" else np.float16), np.float32
        )

    def ignore(self, prefix: str) -> None:
        """Accept tensors that the model has no use for, and that cannot change its output."""
        start = self._full(prefix).removesuffix(".weight")
        self._unused -= {name for name in self._unused if name.startswith(start)}

    def finish(self) -> None:
        """To ignore a tensor would give wrong output silently."""
        if self._unused:
            raise self.error(
                f"has the tensor {min(self._unused)}, which {self.architecture} here does not use"
            )
