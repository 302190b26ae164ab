"""`Config`, the one configuration that YAML files, flags and the keywords of `load` share."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field

from strata_jax.base import settings
from strata_jax.base.errors import StrataError, unknown
from strata_jax.base.files import Pathlike, read_text, user_path
from strata_jax.base.settings import Auto, Boolean, Choice, Maybe, PathText, Size, between, key, such_that

_DEFAULT_MODEL = "hf://ibm-granite/granite-3.1-1b-a400m-instruct"
MAX_YAML_BYTES = 1 << 20  # parsing that much can take seconds
# PyYAML lets the last three through, as from an escape past Unicode's range.
YAML_ERRORS = (yaml.YAMLError, RecursionError, ValueError, OverflowError)
_MAX_DEVICES = 64
MAX_LAYERS = 9999
MAX_TOKENS = 1 << 24  # F32 holds every position up to here


def _rises(layers: tuple[int, ...]) -> bool:
    return all(a < b for a, b in itertools.pairwise(layers))


def _proposes(value: Any) -> bool:
    return callable(getattr(value, "propose", None))


_DeviceCount = Annotated[int, between(1, _MAX_DEVICES)]
_DeviceIds = Annotated[
    settings.Some[Annotated[int, between(0, _MAX_DEVICES - 1)]],
    such_that(lambda ids: len(ids) <= _MAX_DEVICES, f"a list of up to {_MAX_DEVICES} ids"),
]
_Sizes = settings.OneOrList[Size, settings.Some[Size]]
_Card = Annotated[
    str, BeforeValidator(settings.word), such_that(re.compile(r"[\w .@/-]{1,64}").fullmatch, "a card's name")
]
_Cards = Annotated[
    settings.Some[_Card],
    such_that(lambda names: len(names) <= _MAX_DEVICES, f"a list of up to {_MAX_DEVICES} cards"),
]
_Split = Annotated[
    settings.Listed[Annotated[int, between(1, MAX_LAYERS)]],
    such_that(_rises, "a list of layers that rises, such as 19,37"),
]
_Budget = (
    Auto | Annotated[settings.SizeOrZero, settings.off_as(0), settings.expecting(f"0, or {settings.SIZE}")]
)
# It has no `off`, which would read as no limit and mean no RAM.
_ExpertRam = (
    Choice[Literal["auto", "all"]]
    | Annotated[settings.SizeOrZero, settings.expecting(f"0, or {settings.SIZE}")]
)
_Threads = Auto | Annotated[int, between(1, 1024)]
_Draft = Annotated[
    Annotated[Any, such_that(_proposes, "a drafter")]
    | Annotated[Choice[Literal["auto", "mtp", "suffix", "none"]], settings.off_as("none")],
    Field(union_mode="left_to_right"),
    settings.expecting("auto, mtp, suffix or none"),
]
_Adapt = Annotated[Choice[Literal["auto", "off", "sync", "async"]], settings.off_as("off")]


@settings.validated
class Config:
    """An engine's settings, which the manual explains. Values may also be given as text, as in a file."""

    model: PathText = key(_DEFAULT_MODEL, "a file, a folder, org/repo[:Q4_K_M], or a huggingface.co link")
    mtp: Maybe[PathText] = key(None, "a GGUF with the MTP block, or its folder or repository")
    mtp_norm: Choice[Literal["stream", "joint"]] = key(
        "stream", "how MTP norms a residual of several streams"
    )
    yarn_truncate: Choice[Literal["always", "file"]] = key(
        "file", "whether YaRN's ramp is rounded: as the file says, or always"
    )
    platform: Choice[Literal["auto", "gpu", "cpu"]] = key("auto", "auto, gpu or cpu")
    devices: Auto | settings.OneOrList[_DeviceCount, _DeviceIds] = key(
        "auto", "a count, or ids in stage order"
    )
    expert_shards: _DeviceCount = key(1, "devices in each stage")
    device_memory: Auto | _Sizes = key("auto", "a size such as 7GiB, or one per device")
    cards: Maybe[_Cards] = None  # only `plan` reads it, and has its own flag
    split: Auto | _Split = key("auto", "the first layer of each later stage")
    split_of: Maybe[Annotated[int, between(2, MAX_LAYERS)]] = key(None, "the depth that split is for")
    kv: Choice[Literal["int8", "f16", "f32"]] = key("int8", "int8, f16 or f32")
    kv_resident: Choice[Literal["auto", "all"]] | Annotated[int, between(1, MAX_TOKENS)] = key(
        "auto", "positions of a sparse layer's KV on its GPU: auto, all or a count"
    )
    context: Annotated[int, between(2, MAX_TOKENS)] = key(8192, "most tokens of prompt and answer")
    prefill_chunk: Annotated[int, between(1, 32768)] = key(512, "prompt tokens in one pass")
    slots: Auto | Annotated[int, between(1, 256)] = key(
        "auto", "sequences that run at once; more wait their turn"
    )
    prefix_cache: _Budget = key("auto", "RAM for state that later requests reuse: auto, 0 or a size")
    draft: _Draft = key("auto", "auto, mtp, suffix or none")
    draft_vocabulary: Choice[Literal["auto", "all"]] | Annotated[int, between(1, MAX_TOKENS)] = key(
        "auto", "common tokens that an MTP draft scores: auto, all or a count"
    )
    spec: Annotated[int, between(1, 8)] = key(4, "most rows in a verify window")
    spec_min_p: Annotated[float, between(0, 1)] = key(0.5, "MTP's confidence floor")
    pipeline: Boolean = key(True, "front stages start the next window on a guess")
    guess: Choice[Literal["auto", "always", "never", "wrong"]] = key("auto", "auto, always, never or wrong")
    expert_cache: Choice[Literal["auto", "all"]] | Annotated[int, between(0, 1 << 24)] = key(
        "auto", "experts resident on the devices"
    )
    expert_profile: Maybe[PathText] = key(None, "picks the experts that start resident")
    expert_ram: _ExpertRam = key(
        "auto", "RAM for the CPU's experts, the rest being on disk: auto, all or a size"
    )
    adapt: _Adapt = key("auto", "swap experts while running: auto, off, sync or async")
    cpu_workers: _Threads = key("auto", "threads in the pool that all stages share")
    stage_workers: _Threads = key("auto", "most threads for one stage")
    repack: _Budget = key("auto", "RAM for faster copies of the CPU's weights: auto, 0 or a size")
    kernels: Choice[Literal["auto", "pallas", "ptx", "native", "xla"]] = key(
        "auto", "auto, pallas, ptx, native or xla"
    )
    strict: Boolean = key(False, "fail where the run would differ from what was asked")

    def __post_init__(self) -> None:
        count, shards = device_count(self, default=0), self.expert_shards
        if count and count % shards:
            raise StrataError(f"expert_shards ({shards}) must divide the number of devices ({count})")
        # Two stages could start their collectives in a different order on two cards, and wait for ever.
        if shards > 1 and isinstance(self.devices, tuple) and len(set(self.devices)) < len(self.devices):
            raise StrataError("with expert_shards above 1, devices must be a list of different ids")
        if self.split != "auto":
            split, depth, stages = list(self.split), self.split_of, len(self.split) + 1
            if count and count != stages * shards:
                raise StrataError(f"split {split} makes {stages} stages, but devices makes {count // shards}")
            if split and depth and split[-1] >= depth:
                raise StrataError(f"split {split} must lie within 1 to {depth - 1}, as split_of is {depth}")
        if isinstance(self.device_memory, tuple) and len(self.device_memory) != count:
            raise StrataError(f"device_memory has {len(self.device_memory)} sizes for {count} devices")

    @classmethod
    def read(cls, source: Pathlike) -> Self:
        """Read a YAML file, or one of the shipped files by name, such as `p4x3.yaml`."""
        keys = _read_yaml(source)
        try:
            return cls().replace(**keys)
        except StrataError as error:
            raise StrataError(f"{source}: {error}") from None

    def replace(self, /, **keys: Any) -> Self:
        """Return a copy with these keys changed. A layout that they contradict gives way to them."""
        asked = settings.by_field(self, keys, "config key")
        if "split" in asked:
            asked.setdefault("split_of", None)

        def resetting(*layout: str) -> Any:
            changes: dict[str, Any] = dict.fromkeys(layout, "auto")
            return dataclasses.replace(self, **changes | asked)

        for layout in ([], ["split"], ["devices"]):
            with contextlib.suppress(StrataError):
                return resetting(*layout)
        return resetting("split", "devices")

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that bear on a run, as JSON holds them. A drafter object appears as its class's name."""
        keys = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del keys["cards"]
        keys["draft"] = self.draft if isinstance(self.draft, str) else type(self.draft).__name__
        return {name: list(value) if isinstance(value, tuple) else value for name, value in keys.items()}


def device_count(config: Config, default: int = 1) -> int:
    """Return how many devices the config asks for or implies, or `default` if it leaves that to the machine."""
    if config.devices != "auto":
        return len(config.devices) if isinstance(config.devices, tuple) else config.devices
    if config.split != "auto":
        return (len(config.split) + 1) * config.expert_shards
    return len(config.device_memory) if isinstance(config.device_memory, tuple) else default


def as_config(config: Config | Mapping[str, Any] | Pathlike | None) -> Config:
    if config is None:
        return Config()
    if isinstance(config, Config):
        return config
    if isinstance(config, Mapping):
        return Config().replace(**config)
    return Config.read(config)


def shipped_files() -> dict[str, Path]:
    package = Path(__file__).parent  # in a checkout, they lie beside it
    files = list(package.glob("configs/*.yaml")) or package.parent.glob("configs/*.yaml")
    return {file.name: file for file in sorted(files)}


def _text_of(source: Pathlike) -> str:
    """Read a config's text. A shipped one is named alone or as `configs/NAME`, and a user's file comes first."""
    path = user_path(source)
    may_be_shipped = len(path.parts) <= 1 or path.parent.name == "configs"
    if path.exists() or not may_be_shipped:
        return read_text(path, MAX_YAML_BYTES)
    shipped = shipped_files()
    if (name := f"{path.name.lower().removesuffix('.yaml')}.yaml") not in shipped:
        raise unknown("config file", str(source), shipped)
    return shipped[name].read_text()


def _read_yaml(source: Pathlike) -> dict[str, Any]:
    text = _text_of(source)
    try:
        # Nodes, not values: YAML would read `off` as false and `010` as 8, and let a key repeat.
        root = yaml.compose(text, yaml.BaseLoader)
    except YAML_ERRORS as error:
        raise StrataError(f"{source} is not valid YAML: {' '.join(str(error).split())[:200]}") from None
    if root is None or root.value == "":
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StrataError(f"{source} must hold lines of the form `key: value`")
    keys: dict[str, Any] = {}
    for label, value in root.value:
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        where = f"{source}, line {label.start_mark.line + 1}"
        if not all(isinstance(node, yaml.ScalarNode) for node in [label, *items]):
            raise StrataError(f"{where}: a key takes one value or a flat list")
        if (name := settings.key_name(label.value)) in keys:
            raise StrataError(f"{where}: {name} is given twice")
        keys[name] = [item.value for item in items] if isinstance(value, yaml.SequenceNode) else value.value
    return keys
