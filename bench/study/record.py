"""A study's folder, as `docs/benchmarks.md` lists it."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.study.machine import sha256
from bench.study.plan import Plan
from strata_jax import StrataError
from strata_jax.base.files import read_text, staged, write_text

_HEADER = {"format": "strata-jax study", "version": 1}
HASHES = "artifact-hashes.json"  # written last, so it marks a record as finished
Json = dict[str, Any]


class Record:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        if not (self.folder / "manifest.json").is_file():
            raise StrataError(f"{folder} is not a study's record: it has no manifest.json")
        with self.reading():
            self.manifest: Json = self.read("manifest.json")
            if self.manifest["version"] != _HEADER["version"]:
                raise StrataError(
                    f"{folder} is a record of version {self.manifest['version']}; upgrade strata-jax to read it"
                )
            self.plan = Plan(**self.manifest["plan"])
            self.prompts: dict[str, list[int]] = self.read("prompts.json")

    @classmethod
    def create(cls, folder: Path, manifest: Json, prompts: dict[str, list[int]]) -> "Record":
        with staged(folder) as partial:
            (partial / "starts").mkdir(parents=True)
            (partial / "manifest.json").write_text(json.dumps(_HEADER | manifest, indent=1) + "\n")
            (partial / "prompts.json").write_text(json.dumps(prompts, separators=(",", ":")) + "\n")
        return cls(folder)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except StrataError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise StrataError(f"{self.folder} is damaged: {type(error).__name__} {error}") from None

    @property
    def finished(self) -> bool:
        return (self.folder / HASHES).exists()

    def read(self, name: str) -> Any:
        return json.loads(read_text(self.folder / name))

    def write(self, name: str, value: Any, indent: int | None = None) -> None:
        write_text(self.folder / name, json.dumps(value, indent=indent) + "\n")

    def starts(self) -> list[Json]:
        with self.reading():
            return [
                self.read(f"starts/{file.name}") for file in sorted(self.folder.glob("starts/[0-9]*.json"))
            ]

    def hashes(self) -> dict[str, str]:
        files = {file.relative_to(self.folder).as_posix(): file for file in sorted(self.folder.rglob("*"))}
        return {name: sha256(file) for name, file in files.items() if file.is_file() and name != HASHES}
