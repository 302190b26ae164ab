"""Reading a model's settings and tensors by name, with their types, ranges and shapes checked."""

import copy
import hashlib
import json
import math
from typing import Any, Self

import numpy as np

from strata_jax.base.errors import StrataError, brief
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.reference.linear import Affine
from strata_jax.weights.model_file import ModelFile

_REQUIRED: Any = object()
_LARGEST_COUNT = (1 << 32) - 1
_LARGEST_FLOAT = float(np.finfo(np.float32).max)

# A merged tensor stacks its parts along the output axis, so each part is a slice of whole rows.
_MERGED = {
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
_NOT_WEIGHTS = (".bias", ".scale")
_FOR_FP8_INPUTS = ("input_scale", "k_scale", "v_scale")  # we make none, so these cannot change the output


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
        """Return a view in which a key with this suffix, if there is one, stands for the plain key."""
        view = copy.copy(self)
        view.preferred = suffix
        return view

    def digest(self) -> str:
        """Hash all of the architecture's keys, so that files read with the same settings are equal."""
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
        """Read a key for this layer, since the file may give a value for each."""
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
        """Read a list of integers from 0 up, for the whole model. A bare integer is a list of one."""
        value = self.setting(key, default)
        items = value.tolist() if isinstance(value, np.ndarray) else value
        items = items if isinstance(items, list) else [items]
        if not all(type(item) is int and item >= 0 for item in items):
            raise self._misfit(key, value, "a list of integers from 0 up")
        return items


def _matched(actual: tuple[int, ...], wanted: tuple[int | None, ...]) -> tuple[int, ...] | None:
    """Fill in the open sizes of `wanted`, if `actual` differs from it by no more than axes of length 1."""
    if len(actual) != len(wanted) or None not in wanted:
        actual = tuple(size for size in actual if size != 1)
        if len(actual) != len(wanted) - wanted.count(1):
            return None
        rest = iter(actual)
        actual = tuple(1 if size == 1 else next(rest) for size in wanted)
    return actual if all(a in (None, b) for a, b in zip(wanted, actual, strict=True)) else None


class TensorReader(KeyReader):
    """A file's keys and its tensors. All the views of it track together which tensors were used."""

    def __init__(self, file: ModelFile, *, obeys_yarn_truncate: bool = True) -> None:
        super().__init__(file, obeys_yarn_truncate=obeys_yarn_truncate)
        self._unused = set(file.tensors)

    def _full(self, name: str) -> str:
        suffix = "" if name == "ssm_a" or name.endswith(_NOT_WEIGHTS) else ".weight"
        return f"{name}{suffix}" if self.layer is None else f"blk.{self.layer}.{name}{suffix}"

    def _merged(self, name: str) -> str | None:
        found = (merged for merged, parts in _MERGED.items() if name in parts)
        return next((merged for merged in found if self._full(merged) in self.file.tensors), None)

    def has(self, name: str) -> bool:
        return self._full(name) in self.file.tensors or self._merged(name) is not None

    def matrix(self, name: str, *shape: int | None) -> QuantizedArray:
        """Return the tensor, still on the host and unread. None stands for any size."""
        full = self._full(name)
        if full not in self.file.tensors:
            raise self.error(f"lacks the tensor {full}")
        tensor = self.file.tensors[full]
        matched = _matched(tensor.shape, shape)
        if matched is None or matched[-1] % tensor.format.block_size:
            raise self.error(f"has {full} of shape {tensor.shape}, where its settings call for {shape}")
        self._unused.discard(full)
        if matched == tensor.shape:
            return tensor
        return tensor.replace(data=tensor.data.reshape(*matched[:-1], -1))

    def _holder(self, heights: dict[str, int]) -> str | None:
        """Name the merged tensor that has just these parts, if the file has it."""
        merged = self._merged(next(iter(heights)))
        return merged if merged and _MERGED[merged] == tuple(heights) else None

    def matrices(self, heights: dict[str, int], width: int, *lead: int) -> list[QuantizedArray]:
        """Return matrices that take the same input, which the file may hold apart or merged."""
        merged = self._holder(heights)
        if not merged:
            return [self.matrix(name, *lead, height, width) for name, height in heights.items()]
        whole = self.matrix(merged, *lead, sum(heights.values()), width)
        ends = np.cumsum(list(heights.values()))
        return [whole[..., end - height : end, :] for end, height in zip(ends, heights.values(), strict=True)]

    def affine(self, name: str, height: int, *lead: int) -> Affine:
        """Read a matrix's scale, as NVFP4 and FP8 files have, and its bias."""
        stem = self._full(name).removesuffix(".weight")
        self._unused -= {f"{stem}.{ending}" for ending in _FOR_FP8_INPUTS}
        scale, bias = f"{name}.scale", f"{name}.bias"
        return Affine(
            self.floats(scale, math.prod(lead)).reshape(lead) if self.has(scale) else None,
            self.floats(bias, *lead, height) if self.has(bias) else None,
        )

    def affines(self, heights: dict[str, int], *lead: int) -> list[Affine]:
        """Read the scales and biases that go with `matrices`."""
        apart = [self.affine(name, height, *lead) for name, height in heights.items()]
        merged = self._holder(heights)
        if not merged:
            return apart
        scale, bias = self.affine(merged, sum(heights.values()), *lead)
        if scale is None and bias is None:
            return apart
        if any(values is not None for affine in apart for values in affine):
            raise self.error(f"has scales or biases both for {self._full(merged)} and for its parts")
        if bias is None:
            return [Affine(scale)] * len(heights)
        ends = np.cumsum(list(heights.values()))[:-1]
        return [Affine(scale, np.ascontiguousarray(part)) for part in np.split(bias, ends, axis=-1)]

    def floats(self, name: str, *shape: int) -> np.ndarray:
        """Read a small tensor as F32."""
        tensor = self.matrix(name, *shape)
        if tensor.format.name not in ("F32", "F16", "BF16"):
            raise self.error(f"stores {self._full(name)} as {tensor.format.name}, where floats are expected")
        if tensor.format.name == "BF16":
            return (tensor.data.astype(np.uint32) << 16).view(np.float32)
        stored = np.float32 if tensor.format.name == "F32" else np.float16
        return np.array(tensor.data.view(stored), np.float32)

    def ignore(self, prefix: str) -> int:
        """Accept tensors that the model has no use for, and that cannot change its output. Returns how many."""
        start = self._full(prefix).removesuffix(".weight")
        ignored = {name for name in self._unused if name.startswith(start)}
        self._unused -= ignored
        return len(ignored)

    def finish(self) -> None:
        """Refuse the file if a tensor went unused: to ignore one would give wrong output silently."""
        if self._unused:
            raise self.error(
                f"has the tensor {min(self._unused)}, which {self.architecture} here does not use"
            )
