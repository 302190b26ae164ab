"""`Config`, which every layer reads, and its YAML files."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import yaml

from strata_jax.base import settings as values
from strata_jax.base.errors import StrataError, unknown
from strata_jax.base.files import Pathlike, read_text

_DEFAULT_MODEL = "hf://ibm-granite/granite-3.1-1b-a400m-instruct"
_MAX_DEVICES = 64
_MAX_TOKENS = 1 << 24  # F32 holds every position up to here

_auto = values.choice("auto")
_threads = values.either(_auto, values.integer(1, 1024))
_drafters = values.choice("auto", "mtp", "suffix", "none")


def _devices(value: Any) -> int | tuple[int, ...]:
    if not values.is_list(value):
        return int(values.integer(1, _MAX_DEVICES)(value))
    ids: tuple[int, ...] = values.listed(values.integer(0, _MAX_DEVICES - 1))(value)
    if len(ids) > _MAX_DEVICES:
        raise ValueError(f"a list of up to {_MAX_DEVICES} ids")
    return ids


def _split(value: Any) -> tuple[int, ...]:
    layers: tuple[int, ...] = values.listed(values.integer(1, 9999), empty=True)(value)
    if any(a >= b for a, b in itertools.pairwise(layers)):
        raise ValueError("a list of layers that rises, such as 19,37")
    return layers


def _budget(value: Any) -> int:
    if re.fullmatch(r"0+(\.0*)?\s*([kmgt]i?)?b?|off|no|none|false", str(value).strip().lower()):
        return 0
    try:
        return values.size(value)
    except ValueError as expected:
        raise ValueError(f"0, or {expected}") from None


def _draft(value: Any) -> Any:
    return (
        value if callable(getattr(value, "propose", None)) else _drafters("none" if value is None else value)
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(values.Validated):
    """Values may also be given as text, as in a file. `docs/configuration.md` explains each key."""

    model: str = values.key(
        _DEFAULT_MODEL, values.path, "a GGUF shard, a checkpoint, safetensors, or hf://org/repo[/file]"
    )
    mtp: str | None = values.key(None, values.optional(values.path), "MTP weights kept apart from the model")
    mtp_norm: str = values.key(
        "stream", values.choice("stream", "joint"), "how MTP norms a residual of several streams"
    )
    platform: str = values.key("auto", values.choice("auto", "gpu", "cpu"), "auto, gpu or cpu")
    devices: Any = values.key("auto", values.either(_auto, _devices), "a count, or ids in stage order")
    expert_shards: int = values.key(1, values.integer(1, _MAX_DEVICES), "devices in each stage")
    device_memory: Any = values.key(
        "auto", values.either(_auto, values.sizes), "a size such as 7GiB, or one per device"
    )
    split: Any = values.key("auto", values.either(_auto, _split), "the first layer of each later stage")
    split_of: int | None = values.key(
        None, values.optional(values.integer(2, 9999)), "the depth that split is for"
    )
    kv: str = values.key("int8", values.choice("int8", "f16", "f32"), "int8, f16 or f32")
    context: int = values.key(8192, values.integer(2, _MAX_TOKENS), "most tokens of prompt and answer")
    prefill_chunk: int = values.key(512, values.integer(1, 32768), "prompt tokens in one pass")
    slots: Any = values.key(
        "auto",
        values.either(_auto, values.integer(1, 256)),
        "sequences that run at once; more wait their turn",
    )
    prefix_cache: Any = values.key(
        "auto", values.either(_auto, _budget), "RAM for state that later requests reuse: auto, 0 or a size"
    )
    draft: Any = values.key("auto", _draft, "auto, mtp, suffix or none")
    spec: int = values.key(4, values.integer(1, 8), "most rows in a verify window")
    spec_min_p: float = values.key(0.5, values.number(0, 1), "MTP's confidence floor")
    pipeline: bool = values.key(True, values.boolean, "front stages start the next window on a guess")
    guess: str = values.key(
        "auto", values.choice("auto", "always", "never", "wrong"), "auto, always, never or wrong"
    )
    expert_cache: Any = values.key(
        "auto",
        values.either(values.choice("auto", "all"), values.integer(0, 1 << 24)),
        "experts resident on the devices",
    )
    expert_profile: str | None = values.key(
        None, values.optional(values.path), "picks the experts that start resident"
    )
    adapt: str = values.key(
        "off", values.choice("off", "sync", "async"), "swap experts while running: off, sync or async"
    )
    cpu_workers: Any = values.key("auto", _threads, "threads in the pool that all stages share")
    stage_workers: Any = values.key("auto", _threads, "most threads for one stage")
    repack: Any = values.key(
        "auto", values.either(_auto, _budget), "RAM for faster copies of the CPU's weights: auto, 0 or a size"
    )
    kernels: str = values.key(
        "auto", values.choice("auto", "pallas", "ptx", "native", "xla"), "auto, pallas, ptx, native or xla"
    )
    strict: bool = values.key(False, values.boolean, "fail where the run would differ from what was asked")

    def __post_init__(self) -> None:
        super().__post_init__()
        count, shards = self._device_count, self.expert_shards
        if count and count % shards:
            raise StrataError(f"expert_shards ({shards}) must divide the number of devices ({count})")
        # Two stages could start their collectives in a different order on two cards, and wait for ever.
        if shards > 1 and isinstance(self.devices, tuple) and len(set(self.devices)) < len(self.devices):
            raise StrataError("with expert_shards above 1, devices must be a list of different ids")
        if self.split != "auto" and count and count != (len(self.split) + 1) * shards:
            raise StrataError(
                f"split {list(self.split)} makes {len(self.split) + 1} stages, but devices makes {count // shards}"
            )
        if self.split != "auto" and self.split_of and self.split and self.split[-1] >= self.split_of:
            raise StrataError(
                f"split {list(self.split)} must lie within 1 to {self.split_of - 1}, as split_of is {self.split_of}"
            )
        if count and isinstance(self.device_memory, tuple) and len(self.device_memory) != count:
            raise StrataError(f"device_memory has {len(self.device_memory)} sizes for {count} devices")

    @property
    def _device_count(self) -> int | None:
        if self.devices != "auto":
            return len(self.devices) if isinstance(self.devices, tuple) else int(self.devices)
        if self.split != "auto":
            return (len(self.split) + 1) * self.expert_shards
        return len(self.device_memory) if isinstance(self.device_memory, tuple) else None

    @classmethod
    def read(cls, source: Pathlike) -> Self:
        """From a YAML file, or from one of the shipped files by name, such as `p4x3.yaml`."""
        keys = _read_yaml(os.fspath(source))
        try:
            return cls().replace(**keys)
        except StrataError as error:
            raise StrataError(f"{source}: {error}") from None

    def replace(self, **keys: Any) -> Self:
        """A copy with these keys changed. A layout that they contradict gives way to them."""
        asked = self._parse(keys)
        if "split" in asked:
            asked.setdefault("split_of", None)

        def dropping(*layout: str) -> Any:
            changes: dict[str, Any] = dict.fromkeys(layout, "auto")
            return dataclasses.replace(self, **changes | asked)

        for layout in ([], ["split"], ["devices"]):
            with contextlib.suppress(StrataError):
                return dropping(*layout)
        return dropping("split", "devices")

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as JSON holds them. A drafter object appears as the name of its class."""
        keys = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        keys["draft"] = self.draft if isinstance(self.draft, str) else type(self.draft).__name__
        return {name: list(value) if isinstance(value, tuple) else value for name, value in keys.items()}


def as_config(config: Config | Mapping[str, Any] | Pathlike | None) -> Config:
    if isinstance(config, Config):
        return config
    return (
        Config().replace(**config or {})
        if config is None or isinstance(config, Mapping)
        else Config.read(config)
    )


def _read_yaml(source: str) -> dict[str, Any]:
    path = Path(source).expanduser()
    if path.exists() or len(path.parts) > 1 and path.parent.name != "configs":  # noqa: RUF021
        text = read_text(path)
    else:
        package = Path(__file__).parents[1]  # in a checkout, they lie beside it
        files = list(package.glob("configs/*.yaml")) or package.parent.glob("configs/*.yaml")
        shipped = {file.name: file for file in files}
        if (name := f"{path.name.lower().removesuffix('.yaml')}.yaml") not in shipped:
            raise unknown("config file", source, sorted(shipped))
        text = shipped[name].read_text()
    try:
        # Nodes, not values: YAML would read `off` as false and `010` as 8, and let a key repeat.
        root = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise StrataError(f"{source} is not valid YAML: {' '.join(str(error).split())[:200]}") from None
    if root is None or root.value == "":
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StrataError(f"{source} must hold lines of the form `key: value`")
    keys: dict[str, Any] = {}
    for key, value in root.value:
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        where = f"{source}, line {key.start_mark.line + 1}"
        if not all(isinstance(node, yaml.ScalarNode) for node in [key, *items]):
            raise StrataError(f"{where}: a key takes one value or a flat list")
        if (name := values.key_name(key.value)) in keys:
            raise StrataError(f"{where}: {name} is given twice")
        keys[name] = [item.value for item in items] if isinstance(value, yaml.SequenceNode) else value.value
    return keys
