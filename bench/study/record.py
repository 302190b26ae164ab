"""A study's folder: reading and writing it, and checking it against its own raw data."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from bench.harness import Json
from bench.study import figures
from bench.study.inputs import sha256
from bench.study.plan import Plan
from strata_jax import StrataError
from strata_jax.base import stored
from strata_jax.base.files import Pathlike, user_path
from strata_jax.base.settings import by_field
from strata_jax.base.writing import is_temporary, staged, write_text

_FORMAT = stored.StoredFormat("study", version=2)
HASHES = "artifact-hashes.json"  # written last, so it marks a record as finished


class _File(stored.StoredModel):
    name: str
    bytes: stored.Count
    sha256: str


class _Manifest(stored.StoredModel):
    date: str
    plan: Json
    files: stored.Items[_File]
    hardware: Json
    draft_heads: stored.Items[str] = pydantic.Field([])  # the SHA-256 of each file given as `mtp`


class _Prompts(stored.StoredModel):
    prompts: dict[str, stored.Items[stored.Count]]


class Record:
    def __init__(self, folder: Pathlike) -> None:
        self.folder = user_path(folder)
        if not (file := self.folder / "manifest.json").is_file():
            raise StrataError(f"{folder} is not a study's record: it has no manifest.json")
        self.manifest = _FORMAT.read_json(file)
        stored.checked(file, _Manifest, self.manifest)
        try:
            self.plan = Plan(**by_field(Plan, self.manifest["plan"], "plan key"))
        except StrataError as error:
            raise stored.damaged(file, str(error)) from None
        file = self.folder / "prompts.json"
        self.prompts = stored.checked(file, _Prompts, {"prompts": stored.read_json(file)}).prompts
        if missing := [str(prompt) for prompt in self.plan.prompts if str(prompt) not in self.prompts]:
            raise stored.damaged(file, f"it lacks {missing[0]}")

    @classmethod
    def create(cls, folder: Path, manifest: Json, prompts: dict[str, list[int]]) -> "Record":
        with staged(folder) as partial:
            (partial / "starts").mkdir(parents=True)
            (partial / "manifest.json").write_text(_FORMAT.dumps(manifest, indent=1))
            (partial / "prompts.json").write_text(json.dumps(prompts, separators=(",", ":")) + "\n")
        return cls(folder)

    @property
    def finished(self) -> bool:
        return (self.folder / HASHES).exists()

    @property
    def draft_heads(self) -> list[str]:
        return list(self.manifest.get("draft_heads", []))

    def read(self, name: str) -> Any:
        return stored.read_json(self.folder / name)

    def write(self, name: str, value: Any, indent: int | None = None) -> None:
        write_text(self.folder / name, json.dumps(value, indent=indent) + "\n")

    def starts(self) -> list[Json]:
        return [stored.read_json(file) for file in sorted(self.folder.glob("starts/[0-9]*.json"))]

    def figures(self) -> Json:
        """The figures of the newest version, computed from the raw requests."""
        return figures.compute(self.plan, self.starts())

    def hashes(self) -> dict[str, str]:
        files = {file.relative_to(self.folder).as_posix(): file for file in sorted(self.folder.rglob("*"))}
        return {
            name: sha256(file)
            for name, file in files.items()
            if file.is_file() and name != HASHES and not any(map(is_temporary, name.split("/")))
        }

    def finish(self) -> None:
        """Write the hashes. Versions differ only in their figures, so a resumed record becomes the newest."""
        if self.manifest["version"] < _FORMAT.version:
            self.manifest["version"] = _FORMAT.version
            self.write("manifest.json", self.manifest, indent=1)
        self.write(HASHES, self.hashes(), indent=1)

    def verify(self) -> None:
        """Raise unless every file has its hash, every request is there, and the figures follow from them."""
        if not self.finished:
            raise StrataError(f"{self.folder} is unfinished: it has no {HASHES}")
        try:
            problem = next(self._problems(), None)
        except StrataError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise stored.damaged(self.folder, f"{type(error).__name__} {error}") from None
        if problem:
            raise StrataError(f"{self.folder} does not verify: {problem}")

    def _problems(self) -> Iterator[str]:
        stated, actual = self.read(HASHES), self.hashes()
        yield from (f"{name} is missing" for name in stated if name not in actual)
        yield from (f"{name} is not listed" for name in actual if name not in stated)
        yield from (f"{name} has changed" for name in actual if stated[name] != actual[name])
        starts = self.starts()
        for start in self.plan.starts:
            own = [entry for entry in starts if entry["repetition"] == start.repetition]
            for prompt in self.plan.prompts:
                count = len(figures.requests_of(own, start.arm, prompt))
                if count == 0 or (count > 1 and not prompt.is_warm_up):  # each new process warms up again
                    yield f"{start.arm} has {count} requests for {prompt} in repetition {start.repetition}"
        compute = figures.compute_version_1 if self.manifest["version"] == 1 else figures.compute
        if compute(self.plan, starts) != self.read("figures.json"):
            yield "figures.json does not follow from the requests"
