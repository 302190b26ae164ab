"""The JSON files beside safetensors, read with their types checked and every key accounted for."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from strata_jax.base.errors import StrataError
from strata_jax.base.files import read_text
from strata_jax.base.stored import Items

T = TypeVar("T")
Parsed = TypeVar("Parsed", bound="JsonObject")

LARGEST_SIZE = 2**31
Dimension = Annotated[int, Field(ge=1, le=LARGEST_SIZE)]
Positive = Annotated[float, Field(ge=1e-30, le=1e30)]  # GGUF stores it as F32, and takes 0 to mean 1

_EMPTY: tuple[Any, ...] = ([], {}, "")
_OBJECT = pydantic.TypeAdapter(dict[str, Any])


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


Several = Annotated[Items[T], BeforeValidator(_as_list)]  # null, one, or a list


class JsonObject(pydantic.BaseModel):
    """A JSON object. Its fields are the keys that an import applies."""

    # Validators are built on first use, since most runs import no safetensors.
    model_config = pydantic.ConfigDict(strict=True, extra="allow", frozen=True, defer_build=True)

    def check_other_keys(
        self, path: Path, *, only: Mapping[str, Any], harmless: Collection[str]
    ) -> list[str]:
        """Refuse a key of `only` that has another value, unless it is empty. Returns a notice of unknown keys."""
        others = {key: value for key, value in (self.model_extra or {}).items() if value is not None}
        for key, plain in only.items():
            if key in others and others[key] not in (plain, *_EMPTY):
                raise unsupported(path, f"{key} {others[key]!r:.80}")
        unknown = [
            key
            for key, value in others.items()
            if value not in _EMPTY and key not in only and key not in harmless and not key.startswith("_")
        ]
        return [f"these keys of {path} are not applied: {', '.join(unknown)}"] if unknown else []


def unsupported(path: Path, what: str) -> StrataError:
    return StrataError(f"cannot import {path}: {what} is not supported")


def read_object(path: Path) -> dict[str, Any]:
    try:
        return _OBJECT.validate_json(read_text(path))
    except pydantic.ValidationError as failure:
        cause = failure.errors()[0].get("ctx", {}).get("error", "it holds no object")
        raise StrataError(f"{path} is not valid JSON: {cause}") from None


def is_there(path: Path) -> bool:
    """A broken link counts, and so is an error to read, since the file that it stood for may have mattered."""
    return path.exists() or path.is_symlink()


def read_optional(path: Path) -> dict[str, Any]:
    return read_object(path) if is_there(path) else {}


def parse(kind: type[Parsed], keys: Any, path: Path) -> Parsed:
    try:
        return kind.model_validate(keys)
    except pydantic.ValidationError as failure:
        first = failure.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise StrataError(f"cannot import {path}: its keys lack {key!r}") from None
        raise StrataError(f"cannot import {path}: {key} is {first['input']!r:.80} ({first['msg']})") from None
