"""The folder beside the output in which an unfinished fit keeps its data and its optimizer's state.

Each file is written whole, and the manifest after what it counts, so a kill loses only the latest work.
"""

import contextlib
import enum
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple, Self, TypeVar

import jax
import numpy as np
import pydantic
import safetensors
import safetensors.numpy
from jaxtyping import Float16, Int

from strata_jax.base import notices, writing
from strata_jax.base.errors import StrataError
from strata_jax.base.files import reading
from strata_jax.base.stored import Count, StoredFormat, StoredModel, damaged
from strata_jax.models import draft_head
from strata_jax.models.model import Model

SAVE_EVERY_S = 60.0


class StepClock:
    """Times one phase of a fit, shows its progress, and says when to save."""

    def __init__(self, label: str, spent_s: float, advance: Callable[[float], None]) -> None:
        self._label, self._advance, self._shown = label, advance, 0.0
        self._saved = time.monotonic()
        self._began = self._saved - spent_s

    @property
    def seconds(self) -> float:
        """The time spent so far, including that of earlier runs."""
        return time.monotonic() - self._began

    def reach(self, share: float, detail: str) -> bool:
        """Show the share that is done, and return whether it is time to save."""
        self._advance(share - self._shown)
        self._shown = share
        if time.monotonic() - self._saved < SAVE_EVERY_S:
            return False
        self._saved = time.monotonic()
        if not notices.is_watched():  # a log gets no bar
            notices.say(f"{self._label}: {min(share, 1):.0%}, {detail}")
        return True


@contextlib.contextmanager
def paced(label: str, spent_s: float) -> Iterator[StepClock]:
    with notices.progress(label, 1.0) as advance:
        yield StepClock(label, spent_s, advance)


class Role(enum.IntEnum):
    """Where a recorded row's token came from. The numbers are stored."""

    FIRST = 0  # the row before it is another sequence's, so it cannot be predicted
    PROMPT = 1
    GENERATED = 2


class Recording(NamedTuple):
    """Tokens with the model's final hidden rows, which the output matrix reads. Sequences lie end to end."""

    tokens: Int[np.ndarray, "*B T"]
    hidden: Float16[np.ndarray, "*B T d"]
    roles: Int[np.ndarray, "*B T"]

    @classmethod
    def joined(cls, recordings: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*recordings, strict=True)))

    @property
    def length(self) -> int:
        return self.tokens.shape[-1]

    def take(self, index: Int[np.ndarray, "*B T"] | slice) -> Self:
        return type(self)(*(array[index] for array in self))

    def ranked_tokens(self) -> Int[np.ndarray, " n"]:
        """Return the tokens that occur, the commonest first."""
        tokens, counts = np.unique(self.tokens, return_counts=True)
        return tokens[np.argsort(-counts, kind="stable")]


Tree = TypeVar("Tree")

FORMAT = StoredFormat("draft fit", 1)
_MANIFEST, _STATE = "fit.json", "state.safetensors"
_ROWS = re.compile(r"rows-\d{5}\.safetensors")


class FitManifest(StoredModel):
    model: str
    material: str
    settings: str | None = None  # the model's; earlier releases wrote none
    parts: Count = 0  # files of rows; the first has those that are held out
    items: Count = 0  # training prompts or passages that they cover
    seconds: Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)] = 0.0  # spent on them

    def difference(self, new: "FitManifest") -> str | None:
        """Say why the rows that were recorded are not those that the new fit would record."""
        if self.model != new.model:
            return "another model"
        if self.settings not in (None, new.settings):
            return "this model with other settings, such as its rope scaling"
        return "other prompts or text" if self.material != new.material else None


class Workspace:
    """An unfinished fit's folder. The caller must hold the output's lock, which keeps other fits out."""

    def __init__(self, output: Path, model: Model, material: str) -> None:
        self.folder = output.with_name(f"{output.name}.fit")
        self._vocabulary, self._width = model.tokens.shape
        self.manifest = new = FitManifest(
            model=draft_head.identity(model), material=material, settings=model.settings_digest
        )
        if (self.folder / _MANIFEST).exists():
            self.manifest = FORMAT.read(self.folder / _MANIFEST, FitManifest)
        elif self.folder.exists() and not self._is_empty():
            raise StrataError(f"{self.folder} is in the way: a fit keeps its work there; move it")
        if other := self.manifest.difference(new):
            raise StrataError(f"{self.folder} holds a fit for {other}; remove it, or choose another output")
        if self.has_state and self.manifest.parts < 2:
            raise damaged(self.folder / _MANIFEST, "training has begun, but it counts no rows to train on")

    def _is_empty(self) -> bool:
        return self.folder.is_dir() and all(writing.is_temporary(path.name) for path in self.folder.iterdir())

    def _part(self, number: int) -> Path:
        return self.folder / f"rows-{number:05}.safetensors"

    def _write_manifest(self, manifest: FitManifest) -> None:
        writing.write_text(self.folder / _MANIFEST, FORMAT.dumps(manifest.model_dump()))
        self.manifest = manifest

    def add(self, recording: Recording, items: int, seconds: float) -> None:
        """Save one more file of rows. `items` and `seconds` are the totals so far."""
        parts = self.manifest.parts
        if not parts:
            self._write_manifest(self.manifest)  # which marks the folder as ours
        _write(self._part(parts), recording._asdict())
        self._write_manifest(
            self.manifest.model_copy(update={"parts": parts + 1, "items": items, "seconds": seconds})
        )

    def _recording(self, number: int) -> Recording:
        path = self._part(number)
        arrays = _read(path)
        length = max(1, arrays.get("tokens", np.zeros(0)).size)
        like = Recording(
            tokens=np.empty(length, np.int32),
            hidden=np.empty((length, self._width), np.float16),
            roles=np.empty(length, np.int8),
        )
        _check_like(path, arrays, like._asdict())
        recording = Recording(**arrays)
        is_token = (recording.tokens >= 0) & (recording.tokens < self._vocabulary)
        if not (is_token.all() and np.isin(recording.roles, list(Role)).all()):
            raise damaged(path, "it has a token or a role that does not exist")
        return recording

    def held_out(self) -> Recording:
        return self._recording(0)

    def training(self) -> list[Recording]:
        return [self._recording(number) for number in range(1, self.manifest.parts)]

    @property
    def has_state(self) -> bool:
        return (self.folder / _STATE).exists()

    def write_state(self, state: Tree) -> None:
        _write(self.folder / _STATE, _named(state))

    def read_state(self, like: Tree) -> Tree:
        arrays, wanted = _read(self.folder / _STATE), _named(like)
        _check_like(self.folder / _STATE, arrays, wanted)
        return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])

    def remove(self) -> None:
        """Delete only what a fit writes. The manifest first forgets it, so that a kill here leaves a fresh start."""
        (self.folder / _STATE).unlink(missing_ok=True)
        self._write_manifest(self.manifest.model_copy(update={"parts": 0, "items": 0, "seconds": 0.0}))
        for path in list(self.folder.iterdir()):
            if _ROWS.fullmatch(path.name):
                path.unlink()
        (self.folder / _MANIFEST).unlink()
        with contextlib.suppress(OSError):  # it holds the user's files too
            self.folder.rmdir()


def _named(tree: object) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(jax.device_get(tree))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf) for path, leaf in leaves}


def _write(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with writing.staged(path) as partial:
        partial.write_bytes(safetensors.numpy.save(arrays))


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        with reading(path):
            return safetensors.numpy.load(path.read_bytes())
    except (safetensors.SafetensorError, KeyError) as error:  # a KeyError names a type that NumPy lacks
        raise damaged(path, str(error)) from None


def _types(arrays: dict[str, np.ndarray]) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}


def _check_like(path: Path, arrays: dict[str, np.ndarray], like: dict[str, np.ndarray]) -> None:
    if _types(arrays) != _types(like):
        raise damaged(path, "its arrays are not those of this fit")
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise damaged(path, "it has numbers that are not finite")
