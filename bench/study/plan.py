"""A study's plan, and the matrix of engine starts and requests that it stands for."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import yaml
from pydantic import AfterValidator, BeforeValidator, PlainValidator

from bench.workloads import WORKLOADS
from strata_jax import Config, StrataError
from strata_jax.api.options import Options
from strata_jax.base.errors import unknown
from strata_jax.base.files import read_text, user_path
from strata_jax.base.settings import Choice, Item, Some, between, by_field, key, key_name, validated
from strata_jax.config import MAX_YAML_BYTES, YAML_ERRORS

FILE_KEYS = ("model", "mtp", "expert_profile")
MIN_REPETITIONS = 3  # with two, the ranges of equal arms would miss each other one time in three
_SHIPPED = Path(__file__).parents[1] / "plans"
_MAX_REQUESTS = 10_000
_WARM_UP = "warm-up"
_ARM_NAME = re.compile(r"[\w.+-]{1,40}")


class Start(NamedTuple):
    arm: str
    repetition: int


class Prompt(NamedTuple):
    workload: str
    length: int

    def __str__(self) -> str:
        return f"{self.workload}/{self.length}"

    @property
    def is_warm_up(self) -> bool:
        return self.workload == _WARM_UP

    @property
    def warm_up(self) -> "Prompt":
        """The request that runs before those of this length."""
        return Prompt(_WARM_UP, self.length)


def _keys(value: Any) -> dict[str, Any]:
    if not isinstance(value or {}, Mapping):
        raise ValueError("a mapping of keys to values")
    return {key_name(name): item for name, item in (value or {}).items()}


def _named(arms: Any) -> Any:
    if not isinstance(arms, Mapping) or not arms or not all(map(_ARM_NAME.fullmatch, arms)):
        raise ValueError("a mapping from names (letters, digits and _.+-) to config keys")
    return arms


_Line = Annotated[str, PlainValidator(lambda value: " ".join(str(value).split()))]
_Keys = Annotated[dict[str, Any], PlainValidator(_keys)]
_Arms = Annotated[dict[str, _Keys], BeforeValidator(_named)]
_Distinct = Annotated[Some[Item], AfterValidator(lambda items: tuple(dict.fromkeys(items)))]
_Workload = Choice[Literal[*WORKLOADS]]  # type: ignore[valid-type]
_Length = Annotated[int, between(1, 1 << 20)]


@validated
class Plan:
    title: _Line = key("Study", "the report's heading")
    keys: _Keys = key(None, "config keys of every arm")
    arms: _Arms = key(None, "each arm's own keys, and `python`; the first is the baseline")
    options: _Keys = key(None, "sampling options of every request")
    workloads: _Distinct[_Workload] = key("prose", "kinds of prompt")
    lengths: _Distinct[_Length] = key(512, "of the prompts, in tokens")
    max_tokens: _Length = key(256, "generated in each request")
    repetitions: Annotated[int, between(1, 1000)] = key(MIN_REPETITIONS, "starts of each arm")
    page_cache: Choice[Literal["warm", "cold", "as_found"]] = key("warm", "before each start")

    def __post_init__(self) -> None:
        if (count := len(self.starts) * len(self.prompts)) > _MAX_REQUESTS:
            raise StrataError(f"the plan has {count} requests, and the limit is {_MAX_REQUESTS}")

    def check(self) -> None:
        """Find now what would fail every request of an arm. Another build may have other keys."""
        Options().replace(**self.options)
        for name, keys in self.arms.items():
            if "python" in keys:
                continue
            try:
                context = Config().replace(**self.keys).replace(**keys).context
            except StrataError as error:
                raise StrataError(f"arm {name}: {error}") from None
            if max(self.lengths) + self.max_tokens > context:
                raise StrataError(f"arm {name}: the longest request does not fit a context of {context}")

    @property
    def baseline(self) -> str:
        return next(iter(self.arms))

    @property
    def starts(self) -> list[Start]:
        """The engine starts in order. Every other repetition takes the arms in reverse, since machines drift."""
        orders = list(self.arms), list(reversed(self.arms))
        return [Start(arm, i) for i in range(self.repetitions) for arm in orders[i % 2]]

    @property
    def prompts(self) -> list[Prompt]:
        """The requests of one start. Each has a prompt of its own."""
        return [Prompt(workload, n) for n in self.lengths for workload in (_WARM_UP, *self.workloads)]

    @property
    def measured(self) -> list[Prompt]:
        return [prompt for prompt in self.prompts if not prompt.is_warm_up]

    def files(self) -> list[tuple[str, str]]:
        """Each key that names a file, with that name."""
        configs = (self.keys, *self.arms.values())
        return list(dict.fromkeys((key, keys[key]) for keys in configs for key in FILE_KEYS if keys.get(key)))


class _Loader(yaml.BaseLoader):
    """A YAML loader whose values stay text, for the fields to read, and whose keys cannot repeat."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len({key_name(name) for name in mapping}) < len(node.value):
            raise yaml.YAMLError(f"a key is given twice in the mapping at line {node.start_mark.line + 1}")
        return mapping


def _find(source: str) -> Path:
    if (path := user_path(source)).exists() or len(path.parts) > 1:
        return path
    shipped = {file.stem: file for file in sorted(_SHIPPED.glob("*.yaml"))}
    if path.stem.lower() not in shipped:
        raise unknown("plan", source, shipped)
    return shipped[path.stem.lower()]


def read_plan(source: str, *, scaled: bool, overrides: Mapping[str, Any]) -> Plan:
    """Read a plan. Its `config` is folded into `keys`, so that a record needs no other file."""
    text = read_text(_find(source), MAX_YAML_BYTES)
    try:
        given = _keys(yaml.load(text, _Loader))
        smaller = _keys(given.pop("scaled", None))
        layers = [_keys(given.get("keys")), _keys(smaller.get("keys") if scaled else None), overrides]
    except YAML_ERRORS as error:
        raise StrataError(f"{source} is not a plan: {' '.join(str(error).split())[:200]}") from None
    if scaled and not smaller:
        raise StrataError(f"{source} has no `scaled` section")
    if scaled:
        given |= smaller
    config = Config.read(str(given.pop("config"))) if "config" in given else Config()
    for keys in layers:
        config = config.replace(**keys)
    defaults = Config().to_dict() | {"model": None}
    changed = {name: value for name, value in config.to_dict().items() if value != defaults[name]}
    plan = Plan(**by_field(Plan, given | {"keys": changed}, "plan key"))
    plan.check()
    return plan
